//! The node's tasks: those that hang in the kernel, and services that keep starting.

pub(super) mod detectors;
mod facts;
#[cfg(test)]
mod tests;

use node_health_api::conditions::KERNEL_PROBLEM;

pub use self::facts::*;
use crate::model::Sensor;

pub const SENSOR: &Sensor = &Sensor {
    name: "tasks",
    conditions: &[KERNEL_PROBLEM],
    required: false,
};

pub(super) const SENSORS: &[&Sensor] = &[SENSOR];
