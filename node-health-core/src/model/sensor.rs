//! A sensor, as the engine knows it. The code that reads the kernel is in the agent.

use node_health_api::{ConditionType, SensorStatus};
use smol_str::SmolStr;

use super::IndexMap;

/// By name, and sorted by it.
pub(crate) type SensorStatuses = IndexMap<SmolStr, SensorStatus>;

#[derive(Debug, PartialEq, Eq)]
pub struct Sensor {
    pub name: &'static str,
    /// The conditions that are `Unknown`, not `False`, while this sensor has failed.
    pub conditions: &'static [&'static ConditionType],
    /// Whether they are `Unknown` also while it is unsupported or disabled.
    pub required: bool,
}
