//! The switch port at the other end of each link. It raises no alert, and only adds to others.

pub(super) mod detectors;
mod facts;
pub mod frame;
#[cfg(test)]
mod tests;

pub use self::facts::*;
use crate::model::Sensor;

pub const SENSOR: &Sensor = &Sensor {
    name: "lldp",
    conditions: &[],
    required: false,
};

pub(super) const SENSORS: &[&Sensor] = &[SENSOR];
