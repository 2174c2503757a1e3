//! The kernel itself: lockups, oopses, the OOM killer, full tables, the clock, and unclean reboots.

mod boots;
pub(super) mod detectors;
mod facts;
mod report;
#[cfg(test)]
mod tests;

use node_health_api::conditions::KERNEL_PROBLEM;

pub use self::{boots::Boots, facts::*, report::*};
use crate::model::Sensor;

pub const SENSOR: &Sensor = &Sensor {
    name: "kernel",
    conditions: &[KERNEL_PROBLEM],
    required: false,
};

pub(super) const SENSORS: &[&Sensor] = &[SENSOR];

pub(super) const TENANT_MESSAGE: &str = "The operating system of this node is at fault.";
