//! What the sensors of PCI devices, NIC firmware and RDMA ports report.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Summary;
use crate::{inventory::pci::PciDevice, sensor::Sensor};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum HardwareFact {
    /// Every PCI function on the bus.
    Topology(Vec<Arc<PciDevice>>),
}

impl HardwareFact {
    pub(super) fn summary(&self) -> Summary {
        match self {
            Self::Topology(devices) => {
                Summary::reading(Sensor::Topology, format!("{} PCI functions", devices.len()))
            }
        }
    }
}
