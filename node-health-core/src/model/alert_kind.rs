//! What a detector declares about each of its alerts, and what it reports.

use std::fmt;

use jiff::Timestamp;
use node_health_api::{Action, ConditionType, Severity, conditions::NETWORK_LINK_PROBLEM, text};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Sensor, Span};

/// The fixed description of a built-in alert.
#[derive(Debug)]
pub struct AlertKind {
    pub id: &'static str,
    /// The condition that is `True` while the alert is critical. It must be one of the sensor's.
    pub condition: &'static ConditionType,
    /// The alert is hidden while this sensor is disabled.
    pub sensor: &'static Sensor,
    pub thresholds: &'static [Threshold],
    /// When it fires, for `explain`. `{name}` is replaced by the value of that threshold.
    pub fires: &'static str,
    /// What clears it, written in the same way.
    pub clears: &'static str,
    /// What to try, at more length than the message.
    pub advice: &'static str,
    /// Shown to tenants while it is critical. It must name no device, address or pod.
    pub tenant_message: &'static str,
    /// Whether its findings are kept over a reboot, until the detector clears them.
    pub survives_reboot: bool,
    /// Whether the other members of a bond or group take over from a link with this fault.
    pub covered_by_redundancy: bool,
}

impl AlertKind {
    pub fn is_of_network(&self) -> bool {
        self.condition == NETWORK_LINK_PROBLEM
    }
}

/// A figure that config may override, as `detectors.<alert>.<name>`.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    pub alert: &'static str,
    pub name: &'static str,
    pub default: Limit,
}

impl Threshold {
    pub const fn count(alert: &'static str, name: &'static str, default: u32) -> Self {
        Self::new(alert, name, Limit::Count(default))
    }

    pub const fn span(alert: &'static str, name: &'static str, default: Span) -> Self {
        Self::new(alert, name, Limit::Span(default))
    }

    const fn new(alert: &'static str, name: &'static str, default: Limit) -> Self {
        Self {
            alert,
            name,
            default,
        }
    }
}

/// The value of a threshold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Limit {
    Count(u32),
    Span(Span),
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::Span(span) => span.fmt(f),
        }
    }
}

/// A fault of one subject, as a detector reports it. The engine applies silence, redundancy and
/// the config's switches to it, and makes the alert.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub severity: Severity,
    #[serde(deserialize_with = "text::known_or_default")]
    pub action: Action,
    /// What happened and what to try. It goes to the API server, so it must hold no secret. Each
    /// change of it is a write to the Node, so it should hold no running count or time.
    pub message: String,
    /// The name of the known failure that matched.
    pub signature: Option<SmolStr>,
    /// The fault may be over, but nothing has shown so. The alert is then only a warning, and its
    /// condition is `Unknown`.
    pub doubtful: bool,
    /// The fleet says that other nodes have the same fault. The alert is then only a warning.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// Only for an operator's alert. A built-in one has its kind's.
    pub tenant_message: Option<String>,
    /// When the fault happened, if that may be long before the agent learnt of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub began: Option<Timestamp>,
}

impl Finding {
    pub fn new(severity: Severity, action: Action, message: String) -> Self {
        Self {
            severity,
            action,
            message,
            signature: None,
            doubtful: false,
            shared: false,
            tenant_message: None,
            began: None,
        }
    }

    pub fn warning(action: Action, message: String) -> Self {
        Self::new(Severity::Warning, action, message)
    }

    pub fn critical(action: Action, message: String) -> Self {
        Self::new(Severity::Critical, action, message)
    }
}
