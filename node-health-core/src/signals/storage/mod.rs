//! Disks and filesystems: I/O errors, ext4 and XFS giving up, and the health of NVMe drives.

pub(super) mod detectors;
mod facts;
mod layout;
mod report;
#[cfg(test)]
mod tests;

use node_health_api::conditions::STORAGE_PROBLEM;

pub use self::{facts::*, layout::*, report::*};
use crate::model::Sensor;

pub const SENSOR: &Sensor = &Sensor {
    name: "storage",
    conditions: &[STORAGE_PROBLEM],
    required: false,
};

/// It is a sensor of its own, since a drive that hangs can block a read of its health for minutes.
pub const NVME_SENSOR: &Sensor = &Sensor {
    name: "nvme",
    ..*SENSOR
};

pub(super) const SENSORS: &[&Sensor] = &[SENSOR, NVME_SENSOR];

/// The signature of `DiskFailing` for a temperature alone, which explains no other alert.
pub const TOO_HOT: &str = "temperature";
