//! What the storage and nvme sensors report.

use std::sync::Arc;

use node_health_api::{PciAddress, Target};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Layout, NVME_SENSOR, SENSOR};
use crate::model::{FactSummary, Request, SignalFact};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StorageFact {
    /// It is sent when it differs, and in answer to [`ReadLayout`].
    Layout(Arc<Layout>),
    /// Reads, writes or flushes have failed. `kind` is in the words of the kernel's log.
    IoErrors {
        disk: SmolStr,
        kind: SmolStr,
        count: u64,
    },
    /// From ext4's tracepoints.
    FilesystemErrors {
        device: SmolStr,
        is_shutdown: bool,
        count: u64,
    },
    /// Every NVMe controller on PCIe. It is sent when one differs.
    Controllers(Vec<Controller>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Controller {
    /// Such as `nvme0`.
    pub name: SmolStr,
    pub address: PciAddress,
    pub serial: SmolStr,
    /// As sysfs has it, such as `live`, `resetting` or `dead`.
    pub state: SmolStr,
    /// The bits of its SMART log. `None` if that could not be read.
    pub critical_warning: Option<u8>,
}

/// Has the sensor read the layout now, and send it even if it is unchanged.
#[derive(Clone, Debug, Default)]
pub struct ReadLayout;

impl Request for ReadLayout {}

/// The errors that tell of a failing disk or its link: each `blk_status_t`, and the log's words for
/// it. Others, such as an operation that the disk lacks, are answers of a healthy one.
pub const IO_ERRORS: [(u32, &str); 7] = [
    (2, "timeout"),
    (3, "critical space allocation"),
    (4, "recoverable transport"),
    (5, "critical target"),
    (7, "critical medium"),
    (8, "protection"),
    (10, "I/O"),
];

impl SignalFact for StorageFact {
    fn summary(&self) -> FactSummary {
        match self {
            Self::Layout(layout) => {
                let failed = layout.filesystems.iter().filter(|(_, it)| it.errors > 0);
                let failed = failed.map(|(name, it)| format!("{name} has {} errors", it.errors));
                FactSummary::list(SENSOR, layout.disks.len(), "disks", failed)
            }
            Self::IoErrors { disk, kind, count } => {
                FactSummary::event(SENSOR, true, format!("{kind} errors: {count}")).on(disk.clone())
            }
            Self::FilesystemErrors {
                device,
                is_shutdown,
                count,
            } => {
                let text = match is_shutdown {
                    true => "ext4 was shut down".into(),
                    false => format!("ext4 errors: {count}"),
                };
                FactSummary::event(SENSOR, true, text).on(device.clone())
            }
            Self::Controllers(all) => {
                let unusual = all
                    .iter()
                    .filter(|it| it.state != "live" || it.critical_warning > Some(0));
                FactSummary::list(
                    NVME_SENSOR,
                    all.len(),
                    "NVMe controllers",
                    unusual.map(describe),
                )
            }
        }
    }

    fn items(&self) -> usize {
        match self {
            Self::Layout(layout) => layout.disks.len() + 2 * layout.filesystems.len(),
            Self::Controllers(all) => all.len(),
            _ => 0,
        }
    }

    fn excerpt(&self, target: &str) -> Option<String> {
        match self {
            Self::Controllers(all) => all
                .iter()
                .find(|it| Target::from(it.address) == target)
                .map(describe),
            _ => None,
        }
    }
}

fn describe(controller: &Controller) -> String {
    let Controller { name, state, .. } = controller;
    match controller.critical_warning {
        Some(bits) => format!("{name} is {state}, with the critical warning {bits:#04x}"),
        None => format!("{name} is {state}"),
    }
}
