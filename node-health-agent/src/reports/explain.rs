//! Why an alert fired, or why none has yet.

use std::io::{self, Write};

use anyhow::bail;
use node_health_api::{
    Softened, device_id,
    terminal::{BOLD, age, paint, stamped, verdict},
};
use node_health_core::signals::catalog;

use crate::recorder::explain::{Explanation, Report};

/// `alert` is an id or a target. Without it, all active alerts are shown.
pub fn print(out: &mut impl Write, report: &Report, alert: Option<&str>) -> anyhow::Result<()> {
    let wanted = alert.map(device_id);
    let chosen = |explanation: &&Explanation| match &wanted {
        Some(wanted) => {
            explanation.alert.id.eq_ignore_ascii_case(wanted) || explanation.alert.target == *wanted
        }
        None => explanation.cleared_at.is_none(),
    };
    let (shown, others): (Vec<_>, Vec<_>) = report.alerts.iter().partition(chosen);
    let is_pending = |name: &str| report.pending.iter().any(|(target, _)| target == name);
    match &wanted {
        _ if !shown.is_empty() => {}
        None => writeln!(out, "No alert stands.")?,
        Some(name)
            if catalog::kind(name).is_some() || report.rules.contains(name) || is_pending(name) =>
        {
            writeln!(out, "No alert for {name} stands, or has lately.")?;
        }
        Some(name) => {
            bail!("no alert has the id or target {name:?}; `node-health explain` shows all")
        }
    }
    for (index, explanation) in shown.iter().enumerate() {
        write!(out, "{}", if index == 0 { "" } else { "\n" })?;
        print_case(out, explanation)?;
    }
    if !report.pending.is_empty() {
        writeln!(out, "\n{}", paint(BOLD, "Not marked yet"))?;
        for (target, why) in &report.pending {
            writeln!(out, "  {target}: {why}")?;
        }
    }
    if wanted.is_none() && !others.is_empty() {
        let heading = paint(BOLD, "Cleared lately");
        writeln!(out, "\n{heading} (name one to see its case)")?;
        for cleared in others {
            let ago = cleared.cleared_at.map(age).unwrap_or_default();
            writeln!(out, "  {}, {ago} ago", cleared.alert.title())?;
        }
    }
    Ok(())
}

fn print_case(out: &mut impl Write, explanation: &Explanation) -> io::Result<()> {
    let (alert, since) = (&explanation.alert, explanation.alert.since);
    let (title, severity) = (paint(BOLD, alert.title()), verdict(alert.severity));
    let period = match explanation.cleared_at {
        None => format!("{severity} since {since:.0} ({} ago)", age(since)),
        Some(end) => format!("was {severity} from {since:.0}, and cleared at {end:.0}"),
    };
    writeln!(out, "{title}: {period}")?;
    writeln!(out, "  {}\n", alert.message)?;
    let softened = alert.softened.map(|why| match why {
        Softened::Redundant => {
            "only a warning for the node, since its bond or group is judged in its place"
        }
        Softened::Silenced => "only a warning for the node while the silence lasts",
        Softened::Shared => "only a warning while the fleet says that other nodes fail alike",
        Softened::Doubtful => "nothing has shown for a long time whether the fault is still there",
    });
    let recurs = explanation.recurrence;
    let recurs = recurs.map(|it| format!("raised {} times since {:.0}", it.count, it.first));
    let fields = [
        ("Recurs", recurs.as_deref()),
        ("Fires", Some(explanation.rule.as_str())),
        ("But", softened),
        ("Clears on", Some(&explanation.clears)),
        ("Try", explanation.advice.as_deref()),
    ];
    for (name, text) in fields {
        if let Some(text) = text {
            writeln!(out, "  {}  {text}", paint(BOLD, format!("{name:<9}")))?;
        }
    }
    if !explanation.timeline.is_empty() {
        writeln!(out, "\n  {}", paint(BOLD, "Timeline"))?;
        let entries = explanation.timeline.iter();
        let earlier = entries.clone().take_while(|entry| entry.time <= since);
        let mut lines: Vec<_> = entries.map(|one| stamped(one.time, &one.text)).collect();
        let raised = paint(BOLD, format!("{} raised", alert.id));
        lines.insert(earlier.count(), stamped(since, &raised));
        writeln!(out, "  {}", lines.join("\n  "))?;
    }
    Ok(())
}
