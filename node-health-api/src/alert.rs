//! An alert, as users see it.

use std::{cmp::Reverse, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use crate::{
    Neighbor, Target,
    conditions::{OPERATOR_ALERT, REBOOT_RECOMMENDED},
    string_enum, text,
};

pub type AlertId = SmolStr;

string_enum! {
    Severity {
        Warning = "warning",
        Critical = "critical",
    }
}

string_enum! {
    /// What is likely to cure a fault, the mildest first.
    #[derive(Default)]
    Action {
        #[default]
        None = "none",
        /// A reset of the GPU, with the node still up.
        Reset = "reset",
        Reboot = "reboot",
        Repair = "repair",
    }
}

string_enum! {
    /// Why a critical fault is only a warning for the node.
    Softened {
        /// Its link is in a bond or a group, which has alerts of its own.
        Redundant = "redundant",
        /// It began during a silence.
        Silenced = "silenced",
        /// The fault may be over, but nothing has shown so. Its condition is `Unknown`.
        Doubtful = "doubtful",
        /// Other nodes fail in the same way, so the fault is not this node's.
        Shared = "shared",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Alert {
    pub id: AlertId,
    pub target: Target,
    pub severity: Severity,
    #[serde(deserialize_with = "text::known_or_default")]
    pub action: Action,
    pub since: Timestamp,
    pub message: SmolStr,
    pub condition: SmolStr,
    pub classifications: SmallVec<[SmolStr; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant_message: Option<SmolStr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<SmolStr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "text::known")]
    pub softened: Option<Softened>,
    /// The id of another alert, on this device or above it, that explains this one and has the advice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caused_by: Option<AlertId>,
    /// The switch port, for a fault that may lie there or in the cable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub neighbor: Option<Arc<Neighbor>>,
    /// One of the config's `rules` has raised it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub from_rule: bool,
    /// Its action is `reset`, and config says that a reboot takes the place of one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reboot_for_reset: bool,
}

impl Alert {
    pub fn is_critical(&self) -> bool {
        self.severity == Severity::Critical
    }

    pub fn is_doubtful(&self) -> bool {
        self.softened == Some(Softened::Doubtful)
    }

    /// The id cannot tell: a later release may give a built-in alert an id that an operator uses.
    pub fn is_from_operator(&self) -> bool {
        self.condition == OPERATOR_ALERT.name && !self.from_rule
    }

    pub fn is_built_in(&self) -> bool {
        !self.from_rule && !self.is_from_operator()
    }

    pub fn advises_reboot(&self) -> bool {
        self.action == Action::Reboot || self.reboot_for_reset
    }

    /// Sorts critical alerts first, then the oldest. The first gives a condition its reason.
    pub fn rank(&self) -> impl Ord + use<> {
        (Reverse(self.severity), self.since)
    }

    /// Whether this alert makes its target unhealthy, if the target is a device.
    pub fn withdraws_device(&self) -> bool {
        use Softened::{Redundant, Silenced};
        self.is_critical() || matches!(self.softened, Some(Redundant | Silenced))
    }

    /// Whether this alert makes the condition of this name `True`.
    pub fn makes_true(&self, condition: &str) -> bool {
        let reboot = self.advises_reboot() && condition == REBOOT_RECOMMENDED.name;
        self.is_critical() && (self.condition == condition || reboot)
    }

    /// Such as `LinkDown on eth0`.
    pub fn title(&self) -> String {
        match self.target.as_str() {
            "" => self.id.to_string(),
            target => format!("{} on {target}", self.id),
        }
    }
}

/// An alert in the history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Occurrence {
    pub id: AlertId,
    pub target: Target,
    /// The worst that it has had.
    pub severity: Severity,
    #[serde(deserialize_with = "text::known_or_default")]
    pub action: Action,
    pub since: Timestamp,
    /// `None` while it stands.
    pub until: Option<Timestamp>,
}
