//! The sensors, as the engine knows them.

use serde::{Deserialize, Serialize};

use crate::{alerts::ConditionType, text::words};

words! {
    Sensor {
        Link = "link",
        /// Each carrier edge as it happens, where the kernel allows it. Only ever an improvement.
        Carrier = "carrier",
        Transmit = "transmit",
        Devlink = "devlink",
        Rdma = "rdma",
        Sandbox = "sandbox",
        Pcie = "pcie",
        Topology = "topology",
    }
}

impl Sensor {
    /// The condition that cannot be `False` while this sensor has failed.
    pub const fn condition(self) -> ConditionType {
        match self {
            Self::Link | Self::Carrier | Self::Transmit | Self::Devlink | Self::Rdma => {
                ConditionType::NetworkLinkProblem
            }
            Self::Sandbox => ConditionType::PodSandboxProblem,
            Self::Pcie | Self::Topology => ConditionType::PcieProblem,
        }
    }

    /// Without a lead sensor, nothing can be said of its condition.
    pub const fn leads(self) -> bool {
        matches!(self, Self::Link | Self::Sandbox | Self::Pcie)
    }
}

words! {
    SensorState {
        Active = "active",
        /// It still sees, on a fallback.
        Degraded = "degraded",
        Failed = "failed",
        /// This platform has no such signal.
        Unsupported = "unsupported",
        Disabled = "disabled",
    }
}

impl SensorState {
    pub const fn sees(self) -> bool {
        matches!(self, Self::Active | Self::Degraded)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SensorStatus {
    pub name: Sensor,
    pub state: SensorState,
    /// How it works; or why it does not, and the fix.
    pub detail: String,
    /// Events that the kernel had to drop since the agent started.
    pub lost: u64,
}
