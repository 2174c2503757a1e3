//! `node-health doctor --suggest`.

use std::{io::Write, path::Path};

use anyhow::bail;
use node_health_api::{
    SensorState,
    terminal::{self, Format},
};
use node_health_core::signals::{
    Config,
    link::{self, Speed},
    rdma, topology,
};
use serde_json::{Value, json};

use crate::{agent, sensors::support::pci, sysfs};

/// The order of an entry's keys.
const KEYS: [&str; 10] = [
    "name",
    "driver",
    "vendor",
    "device",
    "minUp",
    "minActive",
    "count",
    "speed",
    "rate",
    "width",
];

/// Prints a config. `config` says which links are watched.
pub fn run(config: Config, format: Format) -> anyhow::Result<()> {
    let runtime = agent::runtime()?;
    let engine = runtime.block_on(async {
        let hub = agent::start_alone(
            Config {
                enabled: true,
                ..config
            },
            None,
        )
        .await?;
        hub.snapshots().await;
        anyhow::Ok(hub.visit(|hub| hub.engine.clone()).await)
    })?;
    runtime.shutdown_background();
    let status = engine.status();
    for sensor in status
        .sensors
        .iter()
        .filter(|it| it.state == SensorState::Failed)
    {
        if [link::SENSOR, rdma::SENSOR, topology::SENSOR]
            .iter()
            .any(|it| it.name == sensor.name)
        {
            bail!(
                "cannot describe this machine, since the {} sensor has failed: {}",
                sensor.name,
                sensor.detail
            );
        }
    }
    // A fault of this node would become the shape of its pool.
    for alert in &status.alerts {
        eprintln!("warning: this node has {}", alert.title());
    }
    for port in engine.waiting_rdma_ports() {
        eprintln!("warning: {} has a signal, but is not Active", port.title());
    }
    for (target, why) in engine.pending(engine.now().boot) {
        eprintln!("warning: {target}: {why}");
    }

    let sys = Path::new("/sys");
    let speed = |name: &str| {
        let megabits = sysfs::try_read(sys.join("class/net").join(name).join("speed"));
        megabits.filter(|it| (1..u32::MAX).contains(it)).map(Speed)
    };
    let width = |address| sysfs::try_read(pci::folder(sys, address).join("current_link_width"));
    let sections = [
        ("links", json!(engine.suggest_links(speed))),
        ("rdma", json!(engine.suggest_rdma())),
        ("pcie", json!(engine.suggest_pcie(width))),
    ];
    let sections = sections.map(|(name, mut entries)| {
        let all = entries.as_array_mut().into_iter().flatten();
        all.filter_map(Value::as_object_mut)
            .for_each(|it| it.retain(|_, value| !value.is_null()));
        (name, entries)
    });
    let out = &mut terminal::out();
    if format == Format::Json {
        let config = sections.map(|(name, entries)| (name, json!({"expected": entries})));
        return Ok(writeln!(out, "{:#}", Value::from_iter(config))?);
    }
    writeln!(
        out,
        "# This machine as it is now. Remove what may rightly come and go."
    )?;
    for (name, entries) in sections {
        let lines: Vec<_> = entries.as_array().into_iter().flatten().map(line).collect();
        let list = if lines.is_empty() {
            " []".into()
        } else {
            lines.concat()
        };
        writeln!(out, "{name}:\n  expected:{list}")?;
    }
    Ok(())
}

/// The values are written as JSON, which is YAML too, so that no name or id reads as a number.
fn line(entry: &Value) -> String {
    let fields = KEYS
        .iter()
        .filter_map(|key| Some(format!("{key}: {}", entry.get(key)?)));
    format!("\n    - {{{}}}", fields.collect::<Vec<_>>().join(", "))
}
