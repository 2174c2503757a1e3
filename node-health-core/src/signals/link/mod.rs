//! Network links: their carrier, presence and speed.

mod config;
pub(super) mod detectors;
mod facts;
mod inventory;
#[cfg(test)]
mod tests;

use node_health_api::conditions::NETWORK_LINK_PROBLEM;

pub use self::detectors::{link_errors::RETRAINING, link_flapping::LINK_FLAPPING};
pub use self::{
    config::*,
    facts::*,
    inventory::{Link, LinkChange, Links, Presence},
};
pub(crate) use self::{
    detectors::{link_down::LINK_DOWN, link_errors::LINK_ERRORS},
    inventory::LinkContext,
};
use crate::model::Sensor;

pub const SENSOR: &Sensor = &Sensor {
    name: "link",
    conditions: &[NETWORK_LINK_PROBLEM],
    required: true,
};

/// Reports each change of carrier at once, where the kernel allows it. It only adds speed.
pub const CARRIER_SENSOR: &Sensor = &Sensor {
    name: "carrier",
    conditions: &[NETWORK_LINK_PROBLEM],
    required: false,
};

pub(super) const SENSORS: &[&Sensor] = &[SENSOR, CARRIER_SENSOR];
