//! Everything that the engine is told. A recording is a list of these.

use std::sync::Arc;

use jiff::Timestamp;
use node_health_api::{SensorState, fleet::Fleet};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Config;
use crate::model::{ClearRequest, Command, FactSummary, Moment, Sensor, SignalFact};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    /// For a kernel event, the kernel's own timestamp. So times may run a little out of order.
    pub at: Moment,
    #[serde(deserialize_with = "super::stored_fact::deserialize")]
    pub fact: Fact,
}

macro_rules! define_fact {
    ($($signal:ident: $(#[$tag:meta])? $variant:ident($fact:ident) $(, $(#[$section_tag:meta])? $key:ident: $section:ty)?;)+) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
        pub enum Fact {
            /// The first fact of each run of the agent. A new boot id means a reboot.
            Started {
                boot_id: SmolStr,
                /// Another one means that the state folder was copied to another machine.
                #[serde(default, skip_serializing_if = "Option::is_none")]
                machine_id: Option<SmolStr>,
                config: Arc<Config>,
            },
            /// The agent was kept from running past a deadline. Its sensors have yet to catch up.
            Paused,
            /// The agent has been told to stop, as in an orderly shutdown of the node.
            Stopping,
            /// Time has passed, and nothing else has happened.
            Tick,
            Config(Arc<Config>),
            Node(NodeView),
            Command(Command),
            /// A sensor's state. It reports that it works only after it has sent a first reading.
            Sensor { sensor: SmolStr, state: SensorState, detail: String },
            /// The kernel dropped events. The sensor sends a new reading next.
            Lost { sensor: SmolStr, count: u64 },
            $($(#[$tag])? $variant(super::$signal::$fact),)+
        }

        impl Fact {
            /// `None` for the facts of the agent itself.
            pub fn of_signal(&self) -> Option<&dyn SignalFact> {
                match self {
                    $(Self::$variant(fact) => Some(fact),)+
                    _ => None,
                }
            }
        }

        $(impl From<super::$signal::$fact> for Fact {
            fn from(fact: super::$signal::$fact) -> Self {
                Self::$variant(fact)
            }
        })+
    };
}
with_signals!(define_fact);

/// What the engine needs of the agent's own Node object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeView {
    /// `None` if there is no cluster, or the Node has no Ready condition.
    pub ready: Option<bool>,
    pub silence_until: Option<Timestamp>,
    /// The controller's word. It may be stale.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<Arc<Fleet>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clear: Option<ClearRequest>,
}

impl NodeView {
    /// What the fleet says of the sandbox paths, on one line. `None` if it says nothing.
    pub fn fleet_says(&self) -> Option<String> {
        let answers = self.fleet.iter().flat_map(|fleet| &fleet.paths);
        let answers: Vec<_> = answers.map(ToString::to_string).collect();
        (!answers.is_empty()).then(|| format!("the fleet says {}", answers.join(", and ")))
    }
}

impl Fact {
    /// Whether this fact says that `sensor` has stopped, or that config switches it off.
    pub fn stops(&self, sensor: &Sensor) -> bool {
        match self {
            Self::Sensor {
                sensor: name,
                state,
                ..
            } => name == sensor.name && !state.works(),
            Self::Config(config) | Self::Started { config, .. } => !config.runs(sensor),
            _ => false,
        }
    }

    pub fn summary(&self) -> FactSummary {
        let agent = |text: &str| FactSummary::reading("agent", text);
        match self {
            Self::Started { .. } => agent("the agent started"),
            Self::Stopping => agent("the agent was told to stop"),
            Self::Tick => agent("a deadline passed"),
            Self::Paused => agent("the agent was paused"),
            Self::Config(_) => agent("the config changed"),
            Self::Node(node) => {
                let ready = match node.ready {
                    Some(true) => "the Node is Ready",
                    Some(false) => "the Node is not Ready",
                    None => "the Node's readiness is not known",
                };
                match node.fleet_says() {
                    Some(word) => agent(&format!("{ready}; {word}")),
                    None => agent(ready),
                }
            }
            Self::Command(command) => agent(&format!("an operator asked: {command}")),
            Self::Sensor {
                sensor,
                state,
                detail,
            } => FactSummary::reading(sensor, format!("the sensor is {state}: {detail}")),
            Self::Lost { sensor, count } => FactSummary {
                failure: true,
                is_event: true,
                ..FactSummary::reading(sensor, format!("LOST {count} events in the kernel"))
            },
            _ => self
                .of_signal()
                .map(SignalFact::summary)
                .unwrap_or_default(),
        }
    }
}
