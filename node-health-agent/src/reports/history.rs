//! The last alerts.

use std::io::Write;

use node_health_api::{
    Occurrence,
    terminal::{Format, Table, age, between, or_dash, verdict},
};

pub fn print(out: &mut impl Write, alerts: &[Occurrence], format: Format) -> anyhow::Result<()> {
    if format == Format::Json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(alerts)?)?);
    }
    match alerts.len() {
        0 => writeln!(out, "This node has had no alert.")?,
        1 => writeln!(out, "This node has had 1 alert.")?,
        count => writeln!(out, "The last {count} alerts of this node, oldest first.")?,
    }
    let mut table = Table::new(["SINCE", "ALERT", "TARGET", "SEVERITY", "ACTION", "LASTED"]);
    for alert in alerts {
        table.row([
            &format!("{:.0}", alert.since),
            &alert.id,
            or_dash(&alert.target),
            &verdict(alert.severity),
            alert.action.as_str(),
            &lasted(alert),
        ]);
    }
    Ok(table.print(out)?)
}

pub(super) fn lasted(alert: &Occurrence) -> String {
    match alert.until {
        Some(until) => between(alert.since, until),
        None => format!("{} so far", age(alert.since)),
    }
}
