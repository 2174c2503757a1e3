//! The annotation `fleet`, in which the controller tells an agent what the other nodes show.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    Target, string_enum,
    summary::{self, Unreadable},
    text,
};

/// The annotation's name, after the prefix.
pub const ANNOTATION: &str = "fleet";

/// A new field needs no new version, since readers skip the fields that they do not know.
pub const VERSION: u32 = 1;

/// The reason of a condition that the controller has made `Unknown`.
pub const AGENT_SILENT: &str = "AgentSilent";

/// An agent writes a heartbeat at least every 40 min.
pub const HEARTBEAT_OVERDUE: Duration = Duration::from_mins(45);

/// A request for heartbeats ends this long after `at`, in case the controller is gone.
pub const HEARTBEAT_REQUEST_LIFETIME: Duration = Duration::from_hours(24);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fleet {
    pub version: u32,
    /// When it was written, by the controller's clock.
    pub at: Timestamp,
    /// After this `paths` is stale, and the agent judges alone. The controller renews it before.
    pub until: Timestamp,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<Answer>,
    /// The agent's pod is absent or not Ready. If the agent runs, it is to show so this often.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat_millis: Option<u32>,
}

/// What the fleet says of the failures on one sandbox path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub target: Target,
    pub signature: SmolStr,
    /// The time from the node's summary, so that the answer cannot apply to a later failure.
    pub since: Timestamp,
    pub word: Word,
    /// How many nodes fail with this signature, this one included.
    pub nodes: u32,
}

string_enum! {
    Word {
        /// Other nodes fail alike, so the fault is not this node's.
        Shared = "shared",
        /// Other nodes start pods, so the fault is this node's.
        Local = "local",
    }
}

impl Fleet {
    pub fn parse(text: &str) -> Result<Self, Unreadable> {
        summary::parse_versioned(text, VERSION)
    }

    pub fn encode(&self) -> String {
        summary::to_json(self)
    }

    /// How often the agent is asked to write a heartbeat, if it is.
    pub fn heartbeat(&self, now: Timestamp) -> Option<Duration> {
        let ends = self.at.checked_add(HEARTBEAT_REQUEST_LIFETIME).ok()?;
        let millis = self.heartbeat_millis.filter(|_| now < ends)?;
        Some(Duration::from_millis(millis.into()))
    }

    /// How long it is valid in all.
    pub fn lifetime(&self) -> Duration {
        let lifetime = self.until.duration_since(self.at);
        lifetime.try_into().unwrap_or_default()
    }

    /// How long it is still valid. A clock that is behind cannot make that more than its lifetime.
    pub fn time_left(&self, now: Timestamp) -> Duration {
        let left = self.until.duration_since(now).try_into();
        self.lifetime().min(left.unwrap_or_default())
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [target, signature] = [&self.target, &self.signature].map(|it| text::clean(it, 128));
        write!(f, "{} on {target} ({signature}): ", self.word)?;
        match self.word {
            Word::Shared => write!(f, "{} nodes fail alike", self.nodes),
            Word::Local => f.write_str("other nodes start pods"),
        }
    }
}
