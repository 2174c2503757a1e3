//! A node's faults as plain text for the data centre, with what identifies each part.

use std::{
    io::{self, Write},
    path::Path,
    sync::Arc,
    time::Duration,
};

use node_health_api::{Alert, Occurrence, PciDevice, Status, Target, terminal::age};
use node_health_core::{engine::Engine, signals::link::Link};
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use super::{
    hardware::{self, Field},
    history::lasted,
};
use crate::hub::Handle;

/// How many earlier occurrences of a fault are listed. The rest are counted.
const MAX_EARLIER: usize = 5;

/// A failing device may not answer. The ticket then goes without its serial number and firmware.
const READ_LIMIT: Duration = Duration::from_secs(5);

/// A read that hangs keeps its thread, so no other is started meanwhile.
static READER: Semaphore = Semaphore::const_new(1);

/// A target with its alerts, and what the engine knows of it.
#[derive(Clone)]
struct Part {
    target: Target,
    alerts: Vec<Alert>,
    pci: Option<Arc<PciDevice>>,
    links: Vec<Link>,
}

pub async fn print(out: &mut impl Write, node: &str, hub: &Handle) -> io::Result<()> {
    let (parts, history) = hub
        .visit(|hub| (parts(&hub.engine), hub.engine.history()))
        .await;
    let unread = || {
        (
            vec![(
                "Note",
                "a device does not answer, so no serial number or firmware was read".into(),
            )],
            Vec::new(),
        )
    };
    let (machine, read) = read_hardware(parts.clone()).await.unwrap_or_else(unread);
    print_fields(out, &[vec![("Node", node.into())], machine].concat())?;
    if parts.is_empty() {
        writeln!(out, "\nNo alert stands.")?;
    }
    for (index, part) in parts.iter().enumerate() {
        let faults = part.alerts.iter().flat_map(|alert| fault(alert, &history));
        let read = read.get(index).cloned().unwrap_or_default();
        writeln!(out)?;
        print_fields(out, &faults.chain(part.fields(read)).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn print_fields(out: &mut impl Write, fields: &[Field]) -> io::Result<()> {
    fields
        .iter()
        .try_for_each(|(name, value)| writeln!(out, "{:<16}{value}", format!("{name}:")))
}

/// The part with the worst alert comes first.
fn parts(engine: &Engine) -> Vec<Part> {
    let Status {
        alerts, devices, ..
    } = engine.status();
    let mut parts: Vec<Part> = Vec::new();
    for alert in alerts {
        match parts.iter_mut().find(|part| part.target == alert.target) {
            Some(part) => part.alerts.push(alert),
            None => parts.push(Part {
                target: alert.target.clone(),
                pci: devices
                    .iter()
                    .find(|it| it.id == alert.target)
                    .and_then(|it| it.pci.clone()),
                links: engine.links_of(&alert.target),
                alerts: vec![alert],
            }),
        }
    }
    parts
}

/// The fields of the machine, and those of each part.
async fn read_hardware(parts: Vec<Part>) -> Option<(Vec<Field>, Vec<Vec<Field>>)> {
    let permit = READER.try_acquire().ok()?;
    let read = spawn_blocking(move || {
        let (_permit, root) = (permit, Path::new("/"));
        let of_part = |part: &Part| hardware::device(root, part.target.parse().ok(), &part.links);
        (hardware::machine(root), parts.iter().map(of_part).collect())
    });
    timeout(READ_LIMIT, read).await.ok()?.ok()
}

fn fault(alert: &Alert, history: &[Occurrence]) -> Vec<Field> {
    let Alert {
        severity,
        action,
        since,
        ..
    } = alert;
    let signature = alert
        .signature
        .as_ref()
        .map(|it| format!(", {it}"))
        .unwrap_or_default();
    let is_earlier =
        |it: &&Occurrence| it.until.is_some() && (&it.id, &it.target) == (&alert.id, &alert.target);
    let earlier: Vec<_> = history.iter().rev().filter(is_earlier).collect();
    let shown = earlier
        .iter()
        .take(MAX_EARLIER)
        .map(|it| format!("{:.0} for {}", it.since, lasted(it)));
    let shown = shown.collect::<Vec<_>>().join(", ");
    vec![
        (
            "Fault",
            format!(
                "{} ({severity}{signature}; action: {action})",
                alert.title()
            ),
        ),
        ("Detail", alert.message.to_string()),
        ("Since", format!("{since:.0} ({} ago)", age(*since))),
        (
            "Earlier",
            match earlier.len() {
                0 => "none on record".into(),
                1 => format!("once: {shown}"),
                count => format!("{count} times, latest first: {shown}"),
            },
        ),
    ]
}

impl Part {
    /// `read` is what the device itself has just told.
    fn fields(&self, read: Vec<Field>) -> Vec<Field> {
        let mut fields = Vec::new();
        let is_pci = self.target.parse::<node_health_api::PciAddress>().is_ok();
        fields.extend(is_pci.then(|| ("PCI address", self.target.to_string())));
        if let Some(pci) = &self.pci {
            fields.push(("Device", pci.title()));
            fields.extend(pci.slot.as_ref().map(|slot| ("Slot", slot.to_string())));
        }
        for link in &self.links {
            fields.push(("Interface", link.name.to_string()));
            fields.extend(
                link.identity
                    .mac
                    .as_ref()
                    .map(|mac| ("MAC", mac.to_string())),
            );
            let neighbor = link.neighbor.as_ref().map(ToString::to_string);
            fields.push((
                "Switch",
                neighbor.unwrap_or("not known: no LLDP was heard".into()),
            ));
        }
        fields.extend(read);
        // So that nobody takes a missing line for an oversight.
        for name in ["Slot", "Serial number", "Firmware"] {
            if is_pci && fields.iter().all(|field| field.0 != name) {
                fields.push((name, "not known".into()));
            }
        }
        fields
    }
}
