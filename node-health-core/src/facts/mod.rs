//! Everything that the engine is told. A recording is a list of these.

pub mod hardware;
pub mod link;
pub mod sandbox;

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use self::{hardware::HardwareFact, link::LinkFact, sandbox::SandboxFact};
use crate::{
    config::Config,
    operator::Command,
    sensor::{Sensor, SensorState},
    time::Moment,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    /// For a kernel event, the kernel's own timestamp. So times may run a little out of order.
    pub at: Moment,
    pub fact: Fact,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Fact {
    /// The first fact of each run of the agent. A new boot id means a reboot.
    Started {
        boot_id: SmolStr,
        config: Arc<Config>,
    },
    /// Only that time has passed.
    Tick,
    Config(Arc<Config>),
    Node(NodeView),
    Command(Command),
    /// A sensor says that it sees only after it has sent the present state.
    Sensor {
        sensor: Sensor,
        state: SensorState,
        detail: String,
    },
    /// The kernel dropped events. The sensor sends the present state next.
    Lost {
        sensor: Sensor,
        count: u64,
    },
    Link(LinkFact),
    Sandbox(SandboxFact),
    Hardware(HardwareFact),
}

/// What matters to us in our own Node object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeView {
    /// `None` if there is no cluster, or it has not said.
    pub ready: Option<bool>,
    pub silence_until: Option<Timestamp>,
}

/// A fact in one line, for `events` and `explain`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// The sensor's name, or `agent`.
    pub kind: &'static str,
    /// An interface name or a PCI address.
    pub device: Option<SmolStr>,
    /// As `namespace/name`.
    pub pod: Option<String>,
    pub text: String,
    pub failure: bool,
    /// True of something that happened, and false of a reading or of the agent's own affairs.
    pub is_event: bool,
}

impl Summary {
    pub fn event(sensor: Sensor, failure: bool, text: String) -> Self {
        Self {
            kind: sensor.as_str(),
            device: None,
            pod: None,
            text,
            failure,
            is_event: true,
        }
    }

    pub fn reading(sensor: Sensor, text: String) -> Self {
        Self {
            is_event: false,
            ..Self::event(sensor, false, text)
        }
    }

    pub fn on(self, device: impl Into<SmolStr>) -> Self {
        Self {
            device: Some(device.into()),
            ..self
        }
    }

    fn agent(text: impl Into<String>) -> Self {
        Self {
            kind: "agent",
            ..Self::reading(Sensor::Link, text.into())
        }
    }
}

impl Fact {
    pub fn summary(&self) -> Summary {
        match self {
            Self::Started { .. } => Summary::agent("the agent started"),
            Self::Tick => Summary::agent("a deadline passed"),
            Self::Config(_) => Summary::agent("the config changed"),
            Self::Node(node) => Summary::agent(match node.ready {
                Some(true) => "the Node is Ready",
                Some(false) => "the Node is not Ready",
                None => "the Node's readiness is not known",
            }),
            Self::Command(command) => Summary::agent(format!("an operator asked: {command}")),
            Self::Sensor {
                sensor,
                state,
                detail,
            } => Summary::reading(*sensor, format!("the sensor is {state}: {detail}")),
            Self::Lost { sensor, count } => {
                Summary::event(*sensor, true, format!("LOST {count} events in the kernel"))
            }
            Self::Link(fact) => fact.summary(),
            Self::Sandbox(fact) => fact.summary(),
            Self::Hardware(fact) => fact.summary(),
        }
    }
}
