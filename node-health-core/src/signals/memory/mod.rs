//! Errors of memory and processors: EDAC's counters, machine checks, and the firmware's reports.

pub(super) mod detectors;
mod facts;
mod report;
#[cfg(test)]
mod tests;

use node_health_api::conditions::MEMORY_PROBLEM;

pub use self::{facts::*, report::*};
use crate::model::Sensor;

pub const SENSOR: &Sensor = &Sensor {
    name: "memory",
    conditions: &[MEMORY_PROBLEM],
    required: false,
};

pub(super) const SENSORS: &[&Sensor] = &[SENSOR];
