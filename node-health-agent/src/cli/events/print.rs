//! One line for each event, and for each gap among them.

use std::io::Write;

use jiff::Timestamp;
use node_health_api::{
    terminal::{BAD, Format, json_line, paint, stamped},
    text,
};
use node_health_core::{model::FactSummary, signals::Observation};
use serde_json::json;

pub fn event(
    out: &mut impl Write,
    format: Format,
    observation: &Observation,
    summary: &FactSummary,
) -> anyhow::Result<()> {
    let (time, kind) = (observation.at.wall, &summary.kind);
    if format == Format::Json {
        let line = json!({
            "time": time, "kind": kind, "device": summary.device, "pod": summary.pod,
            "failure": summary.failure, "text": summary.text, "fact": observation.fact,
        });
        return json_line(out, &line);
    }
    let subject = summary.pod.as_deref().or(summary.device.as_deref());
    let subject = text::clean(subject.unwrap_or("-"), 320);
    let mut text = text::clean(&summary.text, 4096);
    if summary.failure {
        text = paint(BAD, text);
    }
    let line = format!("{kind:<8}  {subject:<15}  {text}");
    Ok(writeln!(out, "{}", stamped(time, &line))?)
}

pub fn gap(
    out: &mut impl Write,
    format: Format,
    time: Timestamp,
    text: &str,
) -> anyhow::Result<()> {
    if format == Format::Json {
        let line = json!({"time": time, "kind": "lost", "failure": true, "text": text});
        return json_line(out, &line);
    }
    Ok(writeln!(out, "{}", stamped(time, &paint(BAD, text)))?)
}
