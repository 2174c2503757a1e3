//! What the memory sensor reports.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::SENSOR;
use crate::model::{FactSummary, Request, SignalFact};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MemoryFact {
    /// EDAC's totals, by the DIMM's label. Those that a controller could not place are under its own
    /// name, such as `mc0`. It is sent when one differs.
    Dimms(BTreeMap<SmolStr, DimmCounts>),
    MachineCheck {
        check: MachineCheck,
        count: u64,
    },
    /// The kernel has taken a page out of use after an uncorrected error.
    PageLost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DimmCounts {
    pub corrected: u64,
    pub uncorrected: u64,
}

/// A record of x86's machine check architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineCheck {
    pub bank: u8,
    /// The log does not give it on the same line.
    pub socket: Option<u8>,
    /// `MCi_STATUS`. The bits that only AMD defines are clear on other processors.
    pub status: u64,
    /// The upper half of AMD's `MCA_IPID`; otherwise zero.
    pub bank_type: u32,
}

impl MachineCheck {
    pub(super) const UNCORRECTED: u64 = 1 << 61;
    pub(super) const DEFERRED: u64 = 1 << 44;
    pub(super) const POISON: u64 = 1 << 43;
    /// The hardware id of AMD's memory controller.
    pub(super) const AMD_MEMORY_BANK: u32 = 0x96;

    pub fn is_corrected(&self) -> bool {
        self.status & (Self::UNCORRECTED | Self::DEFERRED) == 0
    }

    /// Whether the error is in main memory, whichever unit has met it.
    pub fn is_of_memory(&self) -> bool {
        // With the bit that only says that reports are being filtered.
        let (code, extended) = (self.status & 0xefff, self.status >> 16 & 0x3f);
        let by_controller = code & 0xef80 == 0x80
            || self.bank_type & 0xfff == Self::AMD_MEMORY_BANK && extended == 0
            || self.bank == 4 && extended == 8 && code & 0xe800 == 0x800;
        // A load or an instruction fetch has met data that was marked as bad.
        let consumed = matches!(code, 0x134 | 0x150) || self.status & Self::POISON != 0;
        by_controller || consumed && !self.is_corrected()
    }

    /// Such as `bank 5 of socket 1`.
    pub fn place(&self) -> String {
        let socket = self.socket.map(|it| format!(" of socket {it}"));
        format!("bank {}{}", self.bank, socket.unwrap_or_default())
    }
}

/// Has the sensor read EDAC's counters now.
#[derive(Clone, Debug, Default)]
pub struct ReadDimms;

impl Request for ReadDimms {}

fn describe(label: &str, counts: &DimmCounts) -> String {
    let DimmCounts {
        corrected,
        uncorrected,
    } = counts;
    format!("{label} has had {corrected} corrected and {uncorrected} uncorrected errors")
}

impl SignalFact for MemoryFact {
    fn summary(&self) -> FactSummary {
        match self {
            Self::Dimms(dimms) => {
                let erring = dimms.iter().filter(|it| *it.1 != DimmCounts::default());
                let is_event = erring.clone().next().is_some();
                let lines = erring.map(|(label, counts)| describe(label, counts));
                FactSummary {
                    is_event,
                    failure: is_event,
                    ..FactSummary::list(SENSOR, dimms.len(), "memory counters", lines)
                }
            }
            Self::MachineCheck { check, count } => {
                let (place, status) = (check.place(), check.status);
                let text = format!("machine checks in {place}: {count}, status {status:#x}");
                FactSummary::event(SENSOR, true, text)
            }
            Self::PageLost => {
                FactSummary::event(SENSOR, true, "a page was lost to a memory error".into())
            }
        }
    }

    fn items(&self) -> usize {
        match self {
            Self::Dimms(dimms) => dimms.len() / 4,
            _ => 0,
        }
    }

    fn excerpt(&self, target: &str) -> Option<String> {
        let Self::Dimms(dimms) = self else {
            return None;
        };
        Some(describe(target, dimms.get(target)?))
    }
}
