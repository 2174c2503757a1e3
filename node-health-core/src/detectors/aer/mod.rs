//! The three AER alerts, and the ledger that feeds them errors from while the agent was away.

mod corrected;
mod fatal;
mod ledger;
mod uncorrectable;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::{corrected::Corrected, fatal::Fatal, ledger::Ledger, uncorrectable::Uncorrectable};
pub(super) use self::{corrected::STORM, fatal::FATAL, uncorrectable::UNCORRECTABLE};
use super::{Context, Detector, Pending};
use crate::{
    alerts::{AlertKind, Severity},
    config::Config,
    facts::{
        Fact,
        hardware::{AerErrors, AerSeverity, HardwareFact},
    },
    ids::{PciAddress, Subject},
    inventory::{
        Inventory,
        pci::{Pci, Stake},
    },
    step::Request,
    time::{BootTime, Span},
};

/// Devices that each of the alerts follows. The largest nodes have about a thousand functions.
const MAX_DEVICES: usize = 4096;
const BOUND: &str = "devices with AER errors";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Aer {
    ledger: Ledger,
    fatal: Fatal,
    uncorrectable: Uncorrectable,
    corrected: Corrected,
}

impl Aer {
    /// The errors fell at some time in the last `age`.
    fn judge(&mut self, errors: &AerErrors, age: Span, cx: &mut Context<'_>) {
        cx.about(&errors.address.into());
        match errors.severity {
            AerSeverity::Fatal => self.fatal.add(errors, cx),
            AerSeverity::NonFatal => self.uncorrectable.add(errors, age, cx),
            AerSeverity::Corrected => self.corrected.add(errors, age, cx),
        }
    }

    fn on_topology(&mut self, cx: &mut Context<'_>) {
        for (device, _) in cx.inventory.pci.vanished() {
            self.ledger.forget(device.address);
            // A VF that is made anew is another device.
            if device.physical_function.is_some() {
                for kind in Self::KINDS {
                    self.end(kind.id, device.address, cx);
                }
            }
        }
        self.fatal.regrade(cx);
        self.uncorrectable.regrade(cx);
    }

    fn end(&mut self, id: &str, address: PciAddress, cx: &mut Context<'_>) {
        match id {
            fatal::ID => self.fatal.end(address, cx),
            uncorrectable::ID => self.uncorrectable.end(address, cx),
            corrected::ID => self.corrected.end(address, cx),
            _ => {}
        }
    }
}

impl Detector for Aer {
    const KINDS: &[&AlertKind] = &[&FATAL, &UNCORRECTABLE, &STORM];

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        self.ledger.keep_time(fact, cx);
        let Fact::Hardware(fact) = fact else { return };
        match fact {
            HardwareFact::Aer(errors) => {
                self.ledger.hear(errors, cx);
                self.judge(errors, Span::default(), cx);
                if errors.severity != AerSeverity::Corrected {
                    cx.save();
                }
                // The probe sums storms, so this comes at most once a second for each device.
                cx.request(Request::Topology);
            }
            HardwareFact::AerTotals(totals) => {
                let (missed, age) = self.ledger.reconcile(totals, cx);
                missed.iter().for_each(|errors| self.judge(errors, age, cx));
                cx.save();
            }
            HardwareFact::Topology(_) => self.on_topology(cx),
            _ => {}
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        self.on_release(&subject.part, subject, cx);
    }

    fn on_release(&mut self, id: &str, subject: &Subject, cx: &mut Context<'_>) {
        if let Ok(address) = subject.target.parse() {
            self.end(id, address, cx);
        }
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let corrected = self.corrected.pending(now, config);
        corrected
            .chain(self.uncorrectable.pending(now, config))
            .collect()
    }
}

/// The record for `key`, made if need be. `None` at the bound, which is then reported.
fn admit<'a, K: Ord, V: Default>(
    records: &'a mut BTreeMap<K, V>,
    key: K,
    cx: &mut Context<'_>,
) -> Option<&'a mut V> {
    if records.len() >= MAX_DEVICES && !records.contains_key(&key) {
        cx.overflow(BOUND);
        return None;
    }
    Some(records.entry(key).or_default())
}

/// The key of one alert's timer for a device.
fn timer(id: &'static str, address: PciAddress) -> Subject {
    Subject::part(address, id)
}

/// What depended on a device when its error came. `None` until the device is known.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Exposure(Option<Stake>);

impl Exposure {
    fn on_error(&mut self, address: PciAddress, pci: &Pci) {
        self.0 = self.0.max(pci.stake(address));
    }

    /// Pulling a drive is an error on its port, which the drive's successor must not inherit. A
    /// GPU that is gone makes its error no less grave.
    fn on_topology(&mut self, address: PciAddress, pci: &Pci) {
        let now = pci.stake(address);
        self.0 = match self.0 {
            None => now,
            Some(Stake::Drive) => now.or(Some(Stake::Nothing)),
            known => known,
        };
    }

    /// Of a fault that is as bad as it gets. With no topology at all, any device may be a GPU.
    fn severity(self, pci: &Pci) -> Severity {
        match self.0 {
            Some(Stake::Drive | Stake::Essential) => Severity::Critical,
            None if pci.devices().next().is_none() => Severity::Critical,
            Some(Stake::Nothing) | None => Severity::Warning,
        }
    }
}
