//! The node's status, which every output works from. As JSON, it is `status -o json`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{Alert, AlertId, Device, Severity, device_id, string_enum};

/// It shows faults in every mode. An output that causes action must check `mode`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub state: NodeState,
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub silenced_until: Option<Timestamp>,
    pub conditions: Vec<Condition>,
    /// Critical first, then oldest first.
    pub alerts: Vec<Alert>,
    /// In order of id.
    pub devices: Vec<Device>,
    pub sensors: Vec<SensorStatus>,
    /// For each bound, how many items were dropped at it since the agent started.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub overflows: BTreeMap<SmolStr, u64>,
    /// The agent's own problems by topic, such as a bad config. The engine leaves it empty.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub warnings: BTreeMap<String, String>,
}

impl Status {
    /// By name, in any letter case.
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        let mut conditions = self.conditions.iter();
        conditions.find(|condition| condition.name.eq_ignore_ascii_case(name))
    }

    /// By id, in any spelling, or by interface name.
    pub fn device(&self, name: &str) -> Option<&Device> {
        let (id, devices) = (device_id(name), || self.devices.iter());
        let by_id = devices().find(|device| device.id == id);
        by_id.or_else(|| devices().find(|device| device.has_interface(&id)))
    }

    pub fn sensor_works(&self, name: &str) -> bool {
        let mut sensors = self.sensors.iter();
        sensors.any(|sensor| sensor.name == name && sensor.state.works())
    }
}

string_enum! {
    NodeState {
        Healthy = "healthy",
        Degraded = "degraded",
        Unknown = "unknown",
        Unhealthy = "unhealthy",
    }
}

string_enum! {
    Mode {
        Active = "active",
        /// The agent detects as usual, but reports no fault to anything that would act on it.
        ObserveOnly = "observeOnly",
        Disabled = "disabled",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub name: SmolStr,
    pub status: ConditionStatus,
    pub reason: SmolStr,
    pub message: SmolStr,
    pub last_transition_time: Timestamp,
}

string_enum! {
    ConditionStatus {
        True = "True",
        False = "False",
        Unknown = "Unknown",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SensorStatus {
    pub name: SmolStr,
    pub state: SensorState,
    /// How the sensor works; or why it does not, and the fix.
    pub detail: SmolStr,
    /// Events that the kernel had to drop since the agent started.
    pub lost: u64,
    /// The name of a bound that keeps some of what it reports from being judged.
    #[serde(rename = "overBound", default, skip_serializing_if = "Option::is_none")]
    pub over_bound: Option<SmolStr>,
}

string_enum! {
    SensorState {
        Active = "active",
        /// It works, on a fallback.
        Degraded = "degraded",
        Failed = "failed",
        /// This platform has no such signal.
        Unsupported = "unsupported",
        Disabled = "disabled",
    }
}

impl SensorState {
    /// Whether the sensor would report a fault.
    pub const fn works(self) -> bool {
        matches!(self, Self::Active | Self::Degraded)
    }
}

/// The part of the status that a tenant may know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TenantView {
    pub state: NodeState,
    /// One for each id, critical first.
    pub alerts: Vec<TenantAlert>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TenantAlert {
    pub id: AlertId,
    pub message: String,
    pub severity: Severity,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Action, DeviceKind};

    #[test]
    fn the_status_of_a_newer_agent_is_readable() {
        let time = "2030-01-01T00:00:00Z";
        let status: Status = serde_json::from_value(json!({
            "state": "unhealthy", "mode": "active", "laterField": 1,
            "conditions": [{"type": "FanProblem", "status": "True", "reason": "FanStopped",
                "message": "", "lastTransitionTime": time}],
            "alerts": [{"id": "FanStopped", "target": "fan0", "severity": "critical",
                "action": "oil", "softened": "later", "since": time, "message": "",
                "condition": "FanProblem", "classifications": []}],
            "devices": [{"id": "fan0", "kind": "fan", "interfaces": [], "health": "unhealthy",
                "offered": false, "link": "later"}],
            "sensors": [{"name": "fan", "state": "active", "detail": "", "lost": 0}],
        }))
        .unwrap();
        assert_eq!(status.condition("fanproblem").unwrap().reason, "FanStopped");
        assert!(status.alerts[0].makes_true("FanProblem") && status.sensor_works("fan"));
        assert_eq!(status.alerts[0].action, Action::None);
        assert_eq!(status.devices[0].kind, DeviceKind::Other);
    }
}
