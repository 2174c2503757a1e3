//! The kernel log. It has no detector of its own: those of other signals read its lines.

mod facts;

use node_health_api::conditions::{GPU_PROBLEM, KERNEL_PROBLEM, MEMORY_PROBLEM, STORAGE_PROBLEM};

pub use self::facts::*;
use crate::model::Sensor;

/// `KernelProblem` requires it, and so do a GPU and a rule for the kernel log. See `engine/blind.rs`.
pub const SENSOR: &Sensor = &Sensor {
    name: "kmsg",
    conditions: &[GPU_PROBLEM, KERNEL_PROBLEM, STORAGE_PROBLEM, MEMORY_PROBLEM],
    required: false,
};

pub(super) const SENSORS: &[&Sensor] = &[SENSOR];

pub(super) mod detectors {
    crate::signals::detector::detectors! {}
}
