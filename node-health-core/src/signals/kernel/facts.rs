//! What the kernel sensor reports.

use jiff::Timestamp;
use node_health_api::string_enum;
use serde::{Deserialize, Serialize};

use super::SENSOR;
use crate::model::{FactSummary, Request, SignalFact};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum KernelFact {
    /// It is sent when it differs from the last.
    Counters(KernelCounters),
    RcuStall,
    /// The newest panic that pstore has kept.
    Panic {
        time: Timestamp,
        reason: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KernelCounters {
    /// The tables that this kernel has.
    pub tables: Vec<TableReading>,
    /// `None` if the kernel would not say.
    pub clock_is_synchronized: Option<bool>,
    /// In this boot. A kernel that does not count them gives 1 for any number.
    pub oopses: u64,
}

string_enum! {
    Table {
        Conntrack = "conntrack",
        Ipv4Neighbours = "ipv4-neighbours",
        Ipv6Neighbours = "ipv6-neighbours",
        Pids = "pids",
        Files = "files",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TableReading {
    pub table: Table,
    /// Zero below [`Self::LEAST_PERCENT`], so that the readings of a calm node are all alike.
    pub percent: u8,
    /// It has no room left now.
    pub is_full: bool,
    /// How often it has had no room, where the kernel counts that.
    pub overflows: u64,
}

impl TableReading {
    pub const LEAST_PERCENT: u8 = 50;
}

/// Has the sensor read its counters now.
#[derive(Clone, Debug, Default)]
pub struct ReadCounters;

impl Request for ReadCounters {}

impl SignalFact for KernelFact {
    fn summary(&self) -> FactSummary {
        match self {
            Self::Counters(counters) => {
                let busy = counters.tables.iter().filter(|it| it.percent > 0);
                let tables = busy.map(|it| {
                    let (table, percent, overflows) = (it.table, it.percent, it.overflows);
                    format!("{table} at {percent}%, with {overflows} overflows")
                });
                let clock = (counters.clock_is_synchronized == Some(false))
                    .then(|| "the clock is not synchronised".to_owned());
                let oopses = (counters.oopses > 0).then(|| format!("{} oopses", counters.oopses));
                let unusual = tables.chain(clock).chain(oopses);
                FactSummary::list(SENSOR, counters.tables.len(), "kernel tables", unusual)
            }
            Self::RcuStall => FactSummary::event(SENSOR, true, "RCU has stalled".into()),
            Self::Panic { time, reason } => {
                let text = format!("pstore has a panic of {time:.0}: {reason}");
                FactSummary::reading(SENSOR.name, text)
            }
        }
    }
}
