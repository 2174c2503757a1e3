//! `TransmitHang`: a watched link has carrier, but a queue of it has stopped sending.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Context, Detector, Pending, window::Window};
use crate::{
    alerts::{Action, AlertKind, Finding, Severity, Threshold},
    config::Config,
    facts::{
        Fact,
        hardware::{HardwareFact, TransmitTimeout},
        link::LinkAddress,
    },
    ids::Subject,
    inventory::{Inventory, links::LinkChange},
    sensor::Sensor,
    time::{BootTime, Span},
};

/// Most drivers reset the queue at a timeout; by the third, that has not helped. Our own choice.
const TIMEOUTS: Threshold = Threshold::count(ID, "timeouts", 3);

const WINDOW: Threshold = Threshold::span(ID, "window", Span::mins(10));

const ID: &str = "TransmitHang";

static TRANSMIT_HANG: AlertKind = AlertKind {
    id: ID,
    sensor: Sensor::Transmit,
    thresholds: &[TIMEOUTS, WINDOW],
    fires: "when the kernel's transmit watchdog fires; critical from {timeouts} times in {window}",
    clears: "{window} without a timeout",
    advice: "Reload the driver or reboot. If it comes back, update the NIC's firmware, and see in \
             `ethtool -S` whether the switch floods the port with pause frames.",
    tenant_message: "A network interface of this node has stopped sending.",
    survives_reboot: false,
    covered_by_redundancy: true,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TransmitHang {
    /// Only watched links with a timeout in the window.
    #[serde(with = "crate::pairs")]
    links: BTreeMap<Subject, Window>,
}

/// The watched link that timed out, and its title.
fn find(timeout: &TransmitTimeout, inventory: &Inventory) -> Option<(Subject, String)> {
    let (subject, link) = match timeout.index {
        Some(index) => inventory.links.at(LinkAddress::here(index))?,
        None => {
            let mut ports = inventory.links.ports(&timeout.pci?.into());
            let lent = ports.find(|link| link.is_in_pod())?;
            let subject = Subject::part(timeout.pci?, lent.identity.port.clone());
            return Some((subject, lent.title()));
        }
    };
    Some((subject.clone(), link.title()))
}

impl Detector for TransmitHang {
    const KINDS: &[&AlertKind] = &[&TRANSMIT_HANG];

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        let Fact::Hardware(HardwareFact::TransmitTimeout(timeout)) = fact else {
            return;
        };
        let Some((subject, title)) = find(timeout, cx.inventory) else {
            return;
        };
        let (now, window, needed) = (
            cx.now.boot,
            cx.config.span(WINDOW),
            cx.config.count(TIMEOUTS),
        );
        let timeouts = self.links.entry(subject.clone()).or_default();
        let repeated = timeouts.add(timeout.count.into(), now, window) >= needed.into();
        cx.about(&subject.target);
        cx.wake_at(&subject, Some(now + window));
        cx.save();
        let finding = if repeated {
            let message = format!(
                "{title} has stopped sending: its transmit queues timed out {needed} times or more \
                 in {window}; reload the driver or reboot"
            );
            Finding::new(Severity::Critical, Action::Reboot, message)
        } else if cx.finding(&TRANSMIT_HANG, &subject).is_none() {
            let message = format!(
                "{title} stopped sending on queue {}; if it does so again, reload the driver or \
                 reboot",
                timeout.queue
            );
            Finding::new(Severity::Warning, Action::Reboot, message)
        } else {
            return;
        };
        cx.raise(&TRANSMIT_HANG, &subject, finding);
    }

    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {
        if change.phase.ends_alerts() {
            self.on_timer(&change.subject, cx);
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        if self.links.remove(subject).is_some() {
            cx.wake_at(subject, None);
            cx.clear(&TRANSMIT_HANG, subject);
        }
    }

    fn on_release(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        self.on_timer(subject, cx);
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let (window, needed) = (config.span(WINDOW), config.count(TIMEOUTS));
        let young = self.links.iter().filter_map(|(subject, timeouts)| {
            let sum = timeouts.sum(now, window);
            let why = format!("{sum} of the {needed} timeouts in {window} that make {ID} critical");
            (1..needed.into())
                .contains(&sum)
                .then(|| (subject.target.clone(), why))
        });
        young.collect()
    }
}
