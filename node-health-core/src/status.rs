//! The snapshot that every output works from. As JSON, it is `status -o json`.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    alerts::{Alert, ConditionType},
    config::Mode,
    ids::Target,
    inventory::{
        link::Phase,
        pci::{DeviceKind, PciDevice},
    },
    sensor::SensorStatus,
    text::words,
};

words! {
    NodeState {
        Healthy = "healthy",
        Degraded = "degraded",
        Unknown = "unknown",
        Unhealthy = "unhealthy",
    }
}

words! {
    Health {
        Healthy = "healthy",
        Unknown = "unknown",
        Unhealthy = "unhealthy",
    }
}

words! {
    ConditionStatus {
        True = "True",
        False = "False",
        Unknown = "Unknown",
    }
}

/// It tells the truth in every mode. Outputs that cause action must look at `mode`.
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
    /// How often each bound has kept something out since the agent started.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub overflows: BTreeMap<SmolStr, u64>,
    /// The agent's own troubles by topic, such as a bad config. The engine leaves it empty.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub warnings: BTreeMap<String, String>,
}

impl Status {
    pub fn condition(&self, kind: ConditionType) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.kind == kind)
    }

    /// By id, in any spelling, or by interface name.
    pub fn device(&self, name: &str) -> Option<&Device> {
        let id = crate::ids::device_id(name);
        let by_id = self.devices.iter().find(|device| device.id == id);
        by_id.or_else(|| {
            self.devices
                .iter()
                .find(|device| device.interfaces.contains(&id))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: ConditionType,
    pub status: ConditionStatus,
    pub reason: SmolStr,
    pub message: String,
    pub last_transition_time: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub id: Target,
    pub kind: DeviceKind,
    pub interfaces: Vec<SmolStr>,
    pub health: Health,
    /// What a device plugin should do: offer it unless it is unhealthy and the mode is active.
    pub offered: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<SmolStr>,
    /// The state of its watched link; of the worst, if it has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<Phase>,
    /// Carrier losses that were no routine work, since it has been watched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub carrier_losses: Option<u64>,
    /// An alert stands on the device itself, not just on its PF or a bridge.
    #[serde(skip)]
    pub at_fault: bool,
    #[serde(skip)]
    pub pci: Option<Arc<PciDevice>>,
}
