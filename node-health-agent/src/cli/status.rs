//! `node-health status`.

use std::io::{self, Write};

use node_health_api::{
    Mode, Status,
    terminal::{self, DOUBTFUL, Table, age, or_dash, paint, verdict},
};

use super::{
    client::{AgentArgs, TIMEOUT},
    nico,
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long, value_enum, default_value = "text")]
    output: Output,
    #[command(flatten)]
    agent: AgentArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
    /// A health report for NVIDIA's infra controller
    Nico,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let status = args.agent.status(TIMEOUT)?;
    let out = &mut terminal::out();
    match args.output {
        Output::Text => print(out, &status)?,
        Output::Json => writeln!(out, "{}", serde_json::to_string_pretty(&status)?)?,
        Output::Nico => writeln!(out, "{:#}", nico::report(&status))?,
    }
    Ok(())
}

/// What limits the agent at present, and its own problems.
fn notes(status: &Status) -> Vec<String> {
    let mut notes = Vec::new();
    match status.mode {
        Mode::Active => {}
        Mode::ObserveOnly => {
            notes.push("observeOnly is set: nothing that acts is told of a fault".into());
        }
        Mode::Disabled => notes.push("enabled is false: nothing is watched".into()),
    }
    let watches_links = status.devices.iter().any(|device| device.link.is_some());
    if !watches_links && status.mode != Mode::Disabled {
        notes.push("no link is watched; links.include adds virtual ones".into());
    }
    if let Some(until) = status.silenced_until {
        notes.push(format!("new alerts stay warnings until {until:.0}"));
    }
    for (bound, count) in &status.overflows {
        notes.push(format!("the bound on {bound} has kept out {count}"));
    }
    notes.extend(status.warnings.values().cloned());
    notes
}

fn print(out: &mut impl Write, status: &Status) -> io::Result<()> {
    writeln!(out, "The node is {}.", verdict(status.state))?;
    for note in notes(status) {
        writeln!(out, "{} {note}", paint(DOUBTFUL, "Note:"))?;
    }

    let mut table = Table::new(["ALERT", "TARGET", "SEVERITY", "FOR", "ACTION", "MESSAGE"]);
    for alert in &status.alerts {
        let softened = alert.softened.map(|why| format!(" ({why})"));
        table.row([
            &alert.id,
            or_dash(&alert.target),
            &(verdict(alert.severity) + &softened.unwrap_or_default()),
            &age(alert.since),
            alert.action.as_str(),
            &alert.message,
        ]);
    }
    table.print(out)?;

    let mut table = Table::new(["CONDITION", "STATUS", "FOR", "REASON"]);
    for condition in &status.conditions {
        let (status, age) = (
            verdict(condition.status),
            age(condition.last_transition_time),
        );
        table.row([&condition.name, &status, &age, &condition.reason]);
    }
    table.print(out)?;

    let mut table = Table::new([
        "DEVICE",
        "KIND",
        "HEALTH",
        "LINK",
        "INTERFACES",
        "DRIVER",
        "SWITCH",
    ]);
    for device in &status.devices {
        table.row([
            &device.id,
            device.kind.as_str(),
            &verdict(device.health),
            &verdict(device.link.map_or("-", |phase| phase.as_str())),
            or_dash(&device.interfaces.join(",")),
            or_dash(device.driver.as_deref().unwrap_or_default()),
            &device
                .neighbor
                .as_ref()
                .map_or("-".into(), ToString::to_string),
        ]);
    }
    table.print(out)?;

    let mut table = Table::new(["SENSOR", "STATE", "LOST", "DETAIL"]);
    for sensor in &status.sensors {
        let (state, lost) = (verdict(sensor.state), sensor.lost.to_string());
        table.row([&sensor.name, &state, &lost, &sensor.detail]);
    }
    table.print(out)
}
