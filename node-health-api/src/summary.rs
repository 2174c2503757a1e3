//! The annotation `summary`, in which an agent publishes its alerts for the rest of the fleet.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{Action, AlertId, Neighbor, PciRange, Severity, Softened, Target, text};

/// Under this name the API server records what an agent writes.
pub const FIELD_MANAGER: &str = "node-health";

/// The annotation's name, after the prefix.
pub const ANNOTATION: &str = "summary";

/// A new field needs no new version, since readers skip the fields that they do not know.
pub const VERSION: u32 = 1;
pub const MAX_BYTES: usize = 4096;

/// How much of that `withdrawn` may take.
const MAX_WITHDRAWN_BYTES: usize = 2048;

/// It has no messages, so it holds no text of a plugin and no name of a pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub version: u32,
    /// The agent's `sandbox.window`.
    pub window_seconds: u32,
    /// The agent only observes, so the Node has no condition or label for these alerts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observe_only: bool,
    /// Tells two agents apart that write to one Node. It stays the same across restarts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<SmolStr>,
    /// The PCI functions that must not be given to new pods, VFs included.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withdrawn: Vec<PciRange>,
    pub alerts: Vec<SummaryAlert>,
    /// How many more alerts there are than fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub omitted: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SummaryAlert {
    pub id: AlertId,
    pub target: Target,
    pub severity: Severity,
    #[serde(deserialize_with = "text::known_or_default")]
    pub action: Action,
    /// When the alert was raised, or else when it took its present signature. In whole seconds.
    pub since: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<SmolStr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "text::known")]
    pub softened: Option<Softened>,
    #[serde(rename = "causedBy", default, skip_serializing_if = "Option::is_none")]
    pub caused_by: Option<AlertId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub neighbor: Option<Arc<Neighbor>>,
}

/// Why an annotation of ours cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unreadable {
    TooLong,
    Malformed,
    OtherVersion,
}

impl Summary {
    pub fn parse(text: &str) -> Result<Self, Unreadable> {
        parse_versioned(text, VERSION)
    }

    /// At most [`MAX_BYTES`] of JSON. What does not fit is left off the end, and such alerts are counted.
    pub fn encode(&self) -> String {
        /// Room for the field `omitted`.
        const RESERVED: usize = 32;
        let mut size = 0;
        let fits = |range: &&PciRange| {
            size += to_json(range).len() + 1;
            size <= MAX_WITHDRAWN_BYTES
        };
        let mut fitted = Self {
            withdrawn: self.withdrawn.iter().take_while(fits).copied().collect(),
            alerts: Vec::new(),
            agent: self.agent.clone(),
            ..*self
        };
        let mut size = to_json(&fitted).len() + RESERVED;
        let fits = |alert: &&SummaryAlert| {
            size += to_json(alert).len() + 1;
            size <= MAX_BYTES
        };
        fitted.alerts = self.alerts.iter().take_while(fits).cloned().collect();
        fitted.omitted = Some(self.alerts.len() - fitted.alerts.len()).filter(|count| *count > 0);
        to_json(&fitted)
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("these types have only string keys")
}

/// Reads an annotation that someone else has written, and that may hold anything.
pub(crate) fn parse_versioned<'a, T: Deserialize<'a>>(
    text: &'a str,
    known: u32,
) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    if text.len() > MAX_BYTES {
        return Err(Unreadable::TooLong);
    }
    let Versioned { version } = serde_json::from_str(text).or(Err(Unreadable::Malformed))?;
    if version != known {
        return Err(Unreadable::OtherVersion);
    }
    serde_json::from_str(text).or(Err(Unreadable::Malformed))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn summary(alerts: usize) -> Summary {
        let alert = |index| {
            json!({"id": "LinkDown", "target": format!("\"é{index}"), "severity": "critical",
                "action": "repair", "since": "2030-01-01T00:00:00Z", "laterField": 1})
        };
        let alerts: Vec<_> = (0..alerts).map(alert).collect();
        serde_json::from_value(json!({"version": 1, "windowSeconds": 600, "alerts": alerts}))
            .unwrap()
    }

    #[test]
    fn any_number_of_alerts_fits_and_those_left_out_are_counted() {
        for count in (0..60).chain([5000]) {
            let (whole, text) = (summary(count), summary(count).encode());
            let read = Summary::parse(&text).unwrap();
            assert!(whole.alerts.starts_with(&read.alerts));
            assert_eq!(read.alerts.len() + read.omitted.unwrap_or(0), count);
            assert!(read.omitted.is_none() || text.len() > MAX_BYTES - 200);
        }
    }

    #[test]
    fn many_withdrawn_devices_leave_room_for_alerts() {
        let range = |bus| format!("0000:{bus:02x}:00.0").parse().unwrap();
        let mut whole = summary(10);
        whole.withdrawn = (0..=255).map(range).collect();
        let read = Summary::parse(&whole.encode()).unwrap();
        assert_eq!(read.withdrawn, whole.withdrawn[..136]);
        assert_eq!(read.alerts, whole.alerts);
    }

    #[test]
    fn what_cannot_be_read_is_refused_with_its_cause() {
        let padded = summary(1).encode() + &" ".repeat(MAX_BYTES);
        for (text, cause) in [
            (padded.as_str(), Unreadable::TooLong),
            ("", Unreadable::Malformed),
            (&"[".repeat(MAX_BYTES), Unreadable::Malformed),
            (r#"{"version":1,"alerts":7}"#, Unreadable::Malformed),
            (r#"{"version":2,"alerts":7}"#, Unreadable::OtherVersion),
        ] {
            assert_eq!(Summary::parse(text), Err(cause), "{text}");
        }
    }
}
