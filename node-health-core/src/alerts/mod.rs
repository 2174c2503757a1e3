//! Alerts: what kinds there are, what a detector finds, and what users are shown.

mod board;
mod kind;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

pub(crate) use self::board::{Board, Circumstances};
pub use self::kind::{AlertKind, Limit, Threshold};
use crate::{ids::Target, text::words};

pub type AlertId = SmolStr;

/// While this alert stands on a link, the Node is spared that link's every change.
pub const LINK_FLAPPING: &str = crate::detectors::link_flapping::ID;

words! {
    Severity {
        Warning = "warning",
        Critical = "critical",
    }
}

words! {
    /// What is likely to cure a fault.
    Action {
        None = "none",
        Reboot = "reboot",
        Repair = "repair",
    }
}

words! {
    ConditionType {
        NetworkLinkProblem = "NetworkLinkProblem",
        PcieProblem = "PCIeProblem",
        PodSandboxProblem = "PodSandboxProblem",
        OperatorAlert = "OperatorAlert",
        RebootRecommended = "RebootRecommended",
    }
}

/// A detector's word on one subject, before silence and redundancy are weighed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub severity: Severity,
    pub action: Action,
    /// What happened and what to try. It goes to the API server, so it holds no secret.
    pub message: String,
    /// The name of the known failure that matched.
    pub signature: Option<SmolStr>,
    /// The fault may be over, but nothing has shown so: a warning, and the condition is `Unknown`.
    pub doubtful: bool,
    /// In place of the kind's own.
    pub tenant_message: Option<String>,
}

impl Finding {
    pub fn new(severity: Severity, action: Action, message: String) -> Self {
        Self {
            severity,
            action,
            message,
            signature: None,
            doubtful: false,
            tenant_message: None,
        }
    }
}

words! {
    /// Why a critical fault is only a warning for the node.
    Softened {
        Redundant = "redundant",
        Silenced = "silenced",
        Doubtful = "doubtful",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Alert {
    pub id: AlertId,
    pub target: Target,
    pub severity: Severity,
    pub action: Action,
    pub since: Timestamp,
    pub message: String,
    pub condition: ConditionType,
    pub classifications: Vec<SmolStr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant_message: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<SmolStr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub softened: Option<Softened>,
}

impl Alert {
    pub fn is_critical(&self) -> bool {
        self.severity == Severity::Critical
    }

    /// Sorts critical alerts first, then the oldest. The first gives a condition its reason.
    pub fn rank(&self) -> impl Ord + use<> {
        (std::cmp::Reverse(self.severity), self.since)
    }

    pub fn is_doubtful(&self) -> bool {
        self.softened == Some(Softened::Doubtful)
    }

    /// Whether the target, if it is a device, is unhealthy by this alert.
    pub fn withdraws_device(&self) -> bool {
        self.is_critical()
            || matches!(
                self.softened,
                Some(Softened::Redundant | Softened::Silenced)
            )
    }

    /// The conditions that this alert makes `True`.
    pub fn conditions(&self) -> impl Iterator<Item = ConditionType> {
        let reboot = (self.action == Action::Reboot).then_some(ConditionType::RebootRecommended);
        let critical = self.is_critical();
        [self.condition]
            .into_iter()
            .chain(reboot)
            .filter(move |_| critical)
    }

    /// Such as `LinkDown on eth0`.
    pub fn title(&self) -> String {
        match self.target.as_str() {
            "" => self.id.to_string(),
            target => format!("{} on {target}", self.id),
        }
    }
}
