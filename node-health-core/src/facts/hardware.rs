//! What the sensors of PCI devices, transmit queues, NIC firmware and RDMA ports report.

mod aer;
mod counts;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::{SmolStr, format_smolstr};

pub use self::{
    aer::{AerClass, AerErrors, AerSeverity},
    counts::AerCounts,
};
use super::Summary;
use crate::{
    ids::{PciAddress, Subject, Target},
    inventory::pci::PciDevice,
    sensor::Sensor,
    text::words,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum HardwareFact {
    /// Every PCI function on the bus.
    Topology(Vec<Arc<PciDevice>>),
    /// Every function that was asked. It is sent when an answer differs from the last.
    PciAnswers(Vec<PciAnswer>),
    /// Errors that have just happened.
    Aer(AerErrors),
    /// The kernel's totals since boot, where they are not zero. It is sent after a start or a loss.
    AerTotals(Vec<AerErrors>),
    TransmitTimeout(TransmitTimeout),
    /// A devlink health reporter has had an error, or changed its state.
    Reporter(Reporter),
    /// Every reporter.
    Reporters(Vec<Reporter>),
    /// Every RDMA port. It is sent when one differs from the last time.
    RdmaPorts(Vec<RdmaPort>),
    RdmaCounters(RdmaPort, RdmaCounters),
}

/// What a PCI function's config space says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PciAnswer {
    pub address: PciAddress,
    pub state: PciState,
    /// Lanes in use.
    pub width: Option<u8>,
    /// Lanes that it and its port both support.
    pub possible_width: Option<u8>,
}

words! {
    PciState {
        Answers = "answers",
        /// Its config space reads all ones.
        Silent = "silent",
        /// It was not asked, since that could wake it.
        Asleep = "asleep",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransmitTimeout {
    pub name: SmolStr,
    /// `None` if the interface is in a pod.
    pub index: Option<u32>,
    pub pci: Option<PciAddress>,
    pub queue: u32,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reporter {
    /// The PCI function that it belongs to, or else its devlink handle.
    pub device: Target,
    /// As `devlink health` writes it, such as `pci/0000:84:00.0/65535`.
    pub handle: SmolStr,
    pub name: SmolStr,
    pub failing: bool,
    pub errors: u64,
    /// Without a way to recover, it stays failing until its driver is reloaded.
    pub recoverable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaPort {
    /// Its name under `/sys/class/infiniband`.
    pub device: SmolStr,
    pub number: u32,
    pub pci: Option<PciAddress>,
    /// RoCE or iWARP, not InfiniBand.
    pub ethernet: bool,
    /// The interface that an Ethernet port follows.
    pub interface: Option<SmolStr>,
    pub active: bool,
    /// The kernel's words for the logical and the physical state, such as `INIT` and `LinkUp`.
    pub state: SmolStr,
    pub physical: SmolStr,
}

impl RdmaPort {
    /// It holds no name where it can, since udev renames RDMA devices.
    pub fn subject(&self) -> Subject {
        let target = self.pci.map_or_else(|| self.device.clone(), Target::from);
        Subject::part(target, format_smolstr!("rdma{}", self.number))
    }

    /// Such as `mlx5_0 port 1 (0000:84:00.0)`.
    pub fn title(&self) -> String {
        let pci = self.pci.map(|pci| format!(" ({pci})")).unwrap_or_default();
        format!("{} port {}{pci}", self.device, self.number)
    }
}

words! {
    /// Each word is a file under the port's `counters`.
    RdmaCounter {
        Symbol = "symbol_error",
        Integrity = "local_link_integrity_errors",
        Overrun = "excessive_buffer_overrun_errors",
        Recovery = "link_error_recovery",
        Downed = "link_downed",
    }
}

impl RdmaCounter {
    /// InfiniBand's error counters stop there; they do not wrap.
    pub const fn maximum(self) -> u64 {
        match self {
            Self::Symbol => 0xffff,
            Self::Recovery | Self::Downed => 0xff,
            Self::Integrity | Self::Overrun => 0xf,
        }
    }
}

/// Those that could be read.
pub type RdmaCounters = std::collections::BTreeMap<RdmaCounter, u64>;

impl HardwareFact {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Topology(devices) => {
                Summary::reading(Sensor::Topology, format!("{} PCI functions", devices.len()))
            }
            Self::PciAnswers(answers) => {
                let odd = answers.iter().filter_map(|answer| match answer.state {
                    PciState::Silent => Some(format!("{} reads all ones", answer.address)),
                    _ => answer
                        .width
                        .filter(|width| Some(*width) < answer.possible_width)
                        .map(|width| format!("{} is at x{width}", answer.address)),
                });
                listing(Sensor::Topology, answers.len(), "PCI functions", odd)
            }
            Self::Aer(errors) => Summary::event(Sensor::Pcie, true, errors.to_string())
                .on(Target::from(errors.address)),
            Self::AerTotals(totals) => {
                let odd = totals.iter().map(|sum| format!("{}: {sum}", sum.address));
                listing(Sensor::Pcie, totals.len(), "AER counters above zero", odd)
            }
            Self::TransmitTimeout(timeout) => {
                let times = match timeout.count {
                    1 => String::new(),
                    count => format!(" {count} times"),
                };
                let place = timeout.index.map_or(", in a pod", |_| "");
                let text = format!("queue {} timed out{times}{place}", timeout.queue);
                Summary::event(Sensor::Transmit, true, text).on(timeout.name.clone())
            }
            Self::Reporter(reporter) => {
                let Reporter { name, errors, .. } = reporter;
                let state = if reporter.failing { "error" } else { "healthy" };
                let text = format!("reporter {name}: state {state}, errors {errors}");
                Summary::event(Sensor::Devlink, reporter.failing, text).on(reporter.device.clone())
            }
            Self::Reporters(reporters) => {
                let failing = reporters.iter().filter(|reporter| reporter.failing);
                let odd = failing.map(|one| format!("{} of {} is in error", one.name, one.handle));
                listing(Sensor::Devlink, reporters.len(), "health reporters", odd)
            }
            Self::RdmaPorts(ports) => {
                let odd = ports.iter().filter(|port| !port.active);
                let odd = odd.map(|port| format!("{} is {}", port.title(), port.state));
                Summary {
                    is_event: !ports.is_empty(),
                    ..listing(Sensor::Rdma, ports.len(), "RDMA ports", odd)
                }
            }
            Self::RdmaCounters(port, counters) => {
                let values = counters.iter().map(|(name, n)| format!(", {name} {n}"));
                let text = format!("port {}{}", port.number, values.collect::<String>());
                Summary::reading(Sensor::Rdma, text).on(port.device.clone())
            }
        }
    }
}

/// A reading of many things, which names the first few that stand out.
fn listing(sensor: Sensor, count: usize, what: &str, odd: impl Iterator<Item = String>) -> Summary {
    const MAX_NAMED: usize = 4;
    let mut odd = odd.map(|line| format!("; {line}"));
    let named: String = odd.by_ref().take(MAX_NAMED).collect();
    let rest = match odd.count() {
        0 => String::new(),
        more => format!("; and {more} more"),
    };
    Summary::reading(sensor, format!("read {count} {what}{named}{rest}"))
}
