//! `node-health doctor`.

use std::{io::Write, path::PathBuf, process::ExitCode};

use node_health_api::{
    SensorState, SensorStatus, Status,
    terminal::{self, Format, Table, verdict},
};
use node_health_core::{
    model::LinkPattern,
    signals::{Config, link},
};
use serde_json::json;

use super::run::ClusterArgs;
use crate::{agent, check::Check, config, kubernetes::access, sensors::requirements};

#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    /// Check this config too, and try the sensors with it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only print the `expected` entries that describe this machine, as a config
    #[arg(long)]
    suggest: bool,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// Exits 1 if a check finds a problem or a sensor fails.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.suggest {
        let config = args.config.as_deref().map(config::load).transpose()?;
        return super::suggest::run(config.unwrap_or_default(), args.output)
            .map(|()| ExitCode::SUCCESS);
    }
    let mut checks = Vec::new();
    let mut config = Config::default();
    match args.config.as_deref().map(config::load) {
        Some(Ok(loaded)) => {
            config = loaded;
            checks.push(Check::ok("config", "valid"));
        }
        Some(Err(error)) => {
            let detail = format!("{error:#}");
            checks.push(Check::problem("config", detail, "correct the file"));
        }
        None => {}
    }
    let cluster = args.cluster.cluster()?;
    let runtime = agent::runtime()?;
    let snapshot = runtime.block_on(async {
        let hub = agent::start_alone(config.clone(), cluster.as_ref()).await?;
        let snapshot = hub.snapshots().await.latest();
        checks.extend(unmatched_links(&config, &snapshot.status));
        checks.extend(unmet_entries(&snapshot.status));
        checks.extend(requirements::check_all());
        if let Some(cluster) = &cluster {
            checks.extend(access::check_all(cluster, &config).await);
        }
        anyhow::Ok(snapshot)
    })?;
    runtime.shutdown_background();

    let sensors = &snapshot.status.sensors;
    let is_failed = |sensor: &&SensorStatus| sensor.state == SensorState::Failed;
    let failed = sensors.iter().filter(is_failed).count();
    let problems = failed + checks.iter().filter(|check| check.is_problem()).count();
    let out = &mut terminal::out();
    match args.output {
        Format::Text => print(out, &checks, sensors, problems)?,
        Format::Json => {
            let sensors: Vec<_> = sensors.iter().map(sensor_json).collect();
            writeln!(out, "{:#}", json!({"checks": checks, "sensors": sensors}))?;
        }
    }
    Ok(ExitCode::from(u8::from(problems > 0)))
}

fn sensor_json(sensor: &SensorStatus) -> serde_json::Value {
    let hooks = requirements::hooks(&sensor.name);
    json!({"name": sensor.name, "state": sensor.state, "hooks": hooks, "detail": sensor.detail})
}

/// Warns of link patterns in the config that match nothing. Such a typo raises no alert, but
/// leaves a link unwatched or a group short of a member.
fn unmatched_links(config: &Config, status: &Status) -> Option<Check> {
    status.sensor_works(link::SENSOR.name).then_some(())?;
    let is_unmatched = |pattern: &&LinkPattern| {
        let mut links = status.devices.iter().filter(|device| device.link.is_some());
        !links.any(|link| {
            let (mut names, pci) = (link.interfaces.iter(), link.id.parse().ok());
            names.any(|name| pattern.matches(name, pci)) || pattern.is_one_of(&link.altnames)
        })
    };
    let unmatched = config.links.patterns().filter(is_unmatched);
    let names: Vec<_> = unmatched.map(ToString::to_string).collect();
    let detail = format!("no watched link matches {}", names.join(", "));
    let fix = "compare the config's names with `ip link`, and with links.exclude";
    (!names.is_empty()).then(|| Check::warning("links", detail, fix))
}

/// Warns of each `expected` entry for which this machine has too few devices, or none.
fn unmet_entries(status: &Status) -> impl Iterator<Item = Check> {
    status.alerts.iter().filter_map(|alert| {
        let (key, tool) = match alert.id.as_str() {
            "LinkMissing" => ("links.expected", "ip link"),
            "RdmaPortMissing" => ("rdma.expected", "rdma link"),
            "PCIeDeviceMissing" => ("pcie.expected", "lspci -n"),
            _ => return None,
        };
        let what = alert.message.split("; ").next().unwrap_or_default();
        let fix = format!("compare the entry with `{tool}`, or see `node-health doctor --suggest`");
        Some(Check::warning(
            key,
            format!("{what}, which raises {}", alert.id),
            fix,
        ))
    })
}

fn print(
    out: &mut impl Write,
    checks: &[Check],
    sensors: &[SensorStatus],
    problems: usize,
) -> std::io::Result<()> {
    match problems {
        0 => writeln!(out, "node-health can work here.")?,
        1 => writeln!(out, "Found 1 problem.")?,
        _ => writeln!(out, "Found {problems} problems.")?,
    }
    let mut table = Table::new(["CHECK", "STATUS", "DETAIL"]);
    for check in checks {
        table.row([&check.name, &verdict(check.status), &check.detail]);
        if let Some(fix) = &check.fix {
            table.row(["", "", &format!("fix: {fix}")]);
        }
    }
    table.print(out)?;

    let mut table = Table::new(["SENSOR", "STATE", "DETAIL"]);
    for sensor in sensors {
        table.row([&sensor.name, &verdict(sensor.state), &sensor.detail]);
        let hooks = requirements::hooks(&sensor.name).join(", ");
        table.row(["", "", &format!("hooks: {hooks}")]);
    }
    table.print(out)
}
