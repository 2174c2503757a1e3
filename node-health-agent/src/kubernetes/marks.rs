//! The agent's marks: its conditions, labels and annotations on a Node.
//!
//! [`Marks::new`] gives those that the Node should have, [`Marks::on`] those that it has, and
//! [`Marks::patch`] the write that turns the one into the other.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use node_health_api::{
    Alert, ConditionStatus, Mode, Status,
    conditions::{self, POD_SANDBOX_PROBLEM},
    fleet::{self, AGENT_SILENT},
    request::{REPLY, REQUEST, SILENCE_UNTIL},
    summary, text,
};
use node_health_core::{engine::verdict, signals::Config};
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::{
    election::STANDBY,
    node::{Node, NodeCondition},
};
use crate::identity::stable_hash;

/// An annotation that operators set, after the prefix.
pub const CLEAR: &str = "clear";

/// Whether the annotation of this name after the prefix is a message to or from an agent, and no mark.
pub fn is_message(name: &str) -> bool {
    [SILENCE_UNTIL, CLEAR, fleet::ANNOTATION, REPLY].contains(&name) || name.starts_with(REQUEST)
}

/// The value of a device's label, and of most conditions' labels.
pub const UNHEALTHY: &str = "unhealthy";

const WEDGE_ANNOTATIONS: [&str; 4] = ["detector", "reason", "signature", "observed-at"];

/// Set while AMD's labels on the Node are ours, not those of AMD's exporter.
const AMD_MARKER: &str = "amd-labels";
const AMD_LABEL_START: &str = "metricsexporter.amd.com.nic.";

/// Applies to our device labels and to AMD's separately. Every Node watcher pays for a large Node.
pub(super) const MAX_DEVICE_LABELS: usize = 128;
const MAX_LABEL_NAME_BYTES: usize = 63;

/// The default is a Node with nothing of ours.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub conditions: Vec<NodeCondition>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// Which labels and annotations are ours to remove.
#[derive(Clone, Debug, Default)]
pub struct Ownership {
    /// The configured prefix, and earlier ones whose marks may remain. Each ends in a slash.
    pub prefixes: BTreeSet<String>,
    /// We serve AMD's socket, so its labels are ours even without our marker.
    pub amd: bool,
    /// The conditions of the config's rules, while we write them.
    pub site_conditions: BTreeSet<SmolStr>,
}

impl Marks {
    /// `alerts` are those of the status, and any that the planner holds after they have cleared.
    pub fn new(status: &Status, alerts: &[Alert], prefix: &str, amd: bool, now: Timestamp) -> Self {
        let mut marks = Self::default();
        marks.add_conditions(status, alerts, prefix, now);
        marks.add_wedge(alerts, prefix);
        marks.add_devices(status, alerts, prefix, amd);
        marks
    }

    fn add_conditions(&mut self, status: &Status, alerts: &[Alert], prefix: &str, now: Timestamp) {
        for own in &status.conditions {
            // A held alert may give the Node another status than the engine's own.
            let with_held = verdict::condition(&own.name, alerts, None, now);
            let shown = if with_held.status == ConditionStatus::True {
                with_held
            } else {
                own.clone()
            };
            let label = conditions::find(&own.name).and_then(|kind| kind.label);
            if let (Some((name, value)), ConditionStatus::True) = (label, shown.status) {
                self.labels.insert(format!("{prefix}{name}"), value.into());
            }
            let agrees = shown.status == own.status;
            let since = if agrees { own } else { &shown };
            self.conditions.push(NodeCondition {
                kind: own.name.to_string(),
                status: shown.status.to_string(),
                last_transition_time: Some(since.last_transition_time),
                last_heartbeat_time: None,
                reason: shown.reason.into(),
                message: shown.message.into(),
            });
        }
    }

    fn add_wedge(&mut self, alerts: &[Alert], prefix: &str) {
        let is_wedge = |alert: &&Alert| alert.makes_true(POD_SANDBOX_PROBLEM.name);
        if let Some(wedge) = alerts.iter().find(is_wedge) {
            let signature = wedge.signature.as_deref().unwrap_or("none");
            let values = [
                wedge.id.to_string(),
                text::clean(&wedge.message, 1024),
                signature.into(),
                format!("{:.0}", wedge.since),
            ];
            let keys = WEDGE_ANNOTATIONS.map(|name| format!("{prefix}{name}"));
            self.annotations.extend(keys.into_iter().zip(values));
        }
    }

    fn add_devices(&mut self, status: &Status, alerts: &[Alert], prefix: &str, amd: bool) {
        let withdrawing = alerts.iter().filter(|alert| alert.withdraws_device());
        let targets: BTreeSet<_> = withdrawing.map(|alert| &alert.target).collect();
        let faulty = status.devices.iter().filter(|it| targets.contains(&it.id));
        for device in faulty.take(MAX_DEVICE_LABELS) {
            let key = format!("{prefix}{}", state_label("device.", &device.id));
            self.labels.insert(key, UNHEALTHY.into());
        }
        let unhealthy_for_amd = status.devices.iter().filter(|it| {
            let is_vf = it.pci.as_ref().is_some_and(|pci| pci.is_virtual_function());
            let unhealthy = targets.contains(&it.id) || !it.offered && !is_vf;
            amd && it.may_be_nic() && unhealthy
        });
        for nic in unhealthy_for_amd.take(MAX_DEVICE_LABELS) {
            let key = state_label(AMD_LABEL_START, &nic.id);
            self.labels.insert(key, UNHEALTHY.into());
            let marker = format!("{prefix}{AMD_MARKER}");
            self.annotations.insert(marker, "true".into());
        }
    }

    /// The marks on the Node that this release maintains.
    pub fn on(node: &Node, ownership: &Ownership) -> Self {
        let has = |key: &str, is_ours: fn(&str) -> bool| {
            let mut prefixes = ownership.prefixes.iter();
            prefixes.any(|prefix| key.strip_prefix(prefix).is_some_and(is_ours))
        };
        let mut annotations = node.metadata.annotations.iter().flatten();
        let amd = ownership.amd || annotations.any(|(key, _)| has(key, |it| it == AMD_MARKER));
        let mut marks = Self::select(
            node,
            |name| conditions::find(name).is_some() || ownership.site_conditions.contains(name),
            |key, _| has(key, is_label) || amd && is_state_label(key, AMD_LABEL_START),
            |key| has(key, is_annotation),
        );
        // The API server keeps them in an order of its own.
        let position = |name: &str| conditions::ALL.iter().position(|kind| kind.name == name);
        marks
            .conditions
            .sort_by_key(|it| (position(&it.kind).unwrap_or(usize::MAX), it.kind.clone()));
        marks
    }

    /// The Node's conditions, labels and annotations that pass these tests.
    pub fn select(
        node: &Node,
        condition: impl Fn(&str) -> bool,
        label: impl Fn(&str, &str) -> bool,
        annotation: impl Fn(&str) -> bool,
    ) -> Self {
        let owned = |(key, value): (&String, &String)| (key.clone(), value.clone());
        let conditions = node.conditions.iter().filter(|it| condition(&it.kind));
        let labels = node.metadata.labels.iter().flatten();
        let annotations = node.metadata.annotations.iter().flatten();
        let annotations = annotations.filter(|it| annotation(it.0));
        Self {
            conditions: conditions.cloned().collect(),
            labels: labels.filter(|it| label(it.0, it.1)).map(owned).collect(),
            annotations: annotations.map(owned).collect(),
        }
    }

    /// Whether the two are equal in all that a program acts on. Wording and times may differ.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.has_verdicts_of(other) && self.summaries().eq(other.summaries())
    }

    /// The same, but the summaries may differ too.
    pub fn has_verdicts_of(&self, other: &Self) -> bool {
        self.labels == other.labels
            && self.annotations.keys().eq(other.annotations.keys())
            && self.verdicts().eq(other.verdicts())
    }

    fn summaries(&self) -> impl Iterator<Item = (&String, &String)> {
        let is_summary = |key: &str| key.rsplit('/').next() == Some(summary::ANNOTATION);
        self.annotations
            .iter()
            .filter(move |(key, _)| is_summary(key))
    }

    /// Moves the condition of this type, if there is one, into marks of its own.
    pub fn take_condition(&mut self, kind: &str) -> Self {
        Self {
            conditions: self
                .conditions
                .extract_if(.., |it| it.kind == kind)
                .collect(),
            ..Self::default()
        }
    }

    fn verdicts(&self) -> impl Iterator<Item = [&String; 3]> {
        self.conditions
            .iter()
            .map(|it| [&it.kind, &it.status, &it.reason])
    }

    fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.conditions.iter().find(|it| it.kind == kind)
    }

    /// The strategic merge patch that turns `present` into these marks; `None` if they are the same.
    /// A `heartbeat` writes every condition.
    pub fn patch(&self, present: &Self, now: Timestamp, heartbeat: bool) -> Option<Value> {
        let whole_seconds = |time: Timestamp| Timestamp::from_second(time.as_second()).ok();
        let mut conditions = Vec::new();
        for wanted in &self.conditions {
            let old = present.condition(&wanted.kind);
            let was_silent = old.is_some_and(|old| old.reason == AGENT_SILENT);
            let old = old.filter(|old| old.status == wanted.status);
            let same =
                old.is_some_and(|old| old.reason == wanted.reason && old.message == wanted.message);
            if heartbeat || !same {
                // Remediation times its action from this, so it moves only with the status.
                let since = old.and_then(|old| old.last_transition_time);
                let since = since
                    .or(was_silent.then_some(now))
                    .or(wanted.last_transition_time);
                conditions.push(json!(NodeCondition {
                    last_transition_time: since.and_then(whole_seconds),
                    last_heartbeat_time: whole_seconds(now),
                    ..wanted.clone()
                }));
            }
        }
        for old in &present.conditions {
            if self.condition(&old.kind).is_none() {
                conditions.push(json!({"type": old.kind, "$patch": "delete"}));
            }
        }

        let mut patch = Value::Null;
        if !conditions.is_empty() {
            patch["status"]["conditions"] = conditions.into();
        }
        let maps = [
            ("labels", &self.labels, &present.labels),
            ("annotations", &self.annotations, &present.annotations),
        ];
        for (name, wanted, present) in maps {
            for key in wanted.keys().chain(present.keys()) {
                // A key that is not wanted gets `null`, which removes it.
                if wanted.get(key) != present.get(key) {
                    patch["metadata"][name][key] = json!(wanted.get(key));
                }
            }
        }
        (!patch.is_null()).then_some(patch)
    }
}

/// The conditions of the rules that the agent writes. During a trial, another program may still write
/// one of the same type, so the agent then removes only what it knows that it wrote.
pub fn site_conditions(config: &Config) -> BTreeSet<SmolStr> {
    let names = config.rules.conditions().into_iter().cloned();
    names.filter(|_| config.mode() == Mode::Active).collect()
}

/// Whether this release maintains the label of this name after the prefix.
pub fn is_label(name: &str) -> bool {
    let mut labels = conditions::ALL.iter().filter_map(|kind| kind.label);
    labels.any(|(own, _)| own == name) || is_state_label(name, "device.")
}

/// The same for an annotation.
pub fn is_annotation(name: &str) -> bool {
    [AMD_MARKER, STANDBY, summary::ANNOTATION].contains(&name) || WEDGE_ANNOTATIONS.contains(&name)
}

fn is_state_label(name: &str, start: &str) -> bool {
    name.starts_with(start) && name.ends_with(".state")
}

/// `<start><id>.state`, hashed if need be: one invalid label would fail the whole write.
fn state_label(start: &str, id: &str) -> String {
    let plain = id.replace([':', '.'], "_");
    let name = format!("{start}{plain}.state");
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if name.len() <= MAX_LABEL_NAME_BYTES && plain.bytes().all(allowed) {
        return name;
    }
    format!("{start}{:016x}.state", stable_hash(id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_id_becomes_a_valid_label() {
        assert_eq!(
            state_label("device.", "0000:84:00.0"),
            "device.0000_84_00_0.state"
        );
        assert_eq!(state_label("device.", "+"), "device.af63a64c860190ca.state");
        assert_eq!(state_label("device.", &"x".repeat(60)).len(), 29);
    }
}
