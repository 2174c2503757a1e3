//! Makes the fleet's status of what the agents have written on their Nodes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;
use node_health_api::{Action, Severity, fleet::AGENT_SILENT, text};
use serde::Serialize;

use crate::node::NodeReport;

fn plain(text: &str) -> String {
    text::clean(text, 128)
}

/// As JSON, it is `status -o json`.
#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Fleet {
    pub nodes: usize,
    /// The gravest cause first, and within a cause the switch with the most nodes.
    pub groups: Vec<Group>,
    /// For each condition, the nodes where it is `Unknown` though the agent runs.
    pub unknown: BTreeMap<String, Vec<String>>,
    /// The nodes that show nothing of an agent.
    pub unwatched: Vec<String>,
    pub observe_only: Vec<String>,
    #[serde(skip)]
    pub states: BTreeMap<State, usize>,
}

/// Each node has one, the first that fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Unhealthy,
    Silent,
    Degraded,
    PartlyUnknown,
    Unwatched,
    Healthy,
}

/// The nodes that have one alert behind one switch.
#[derive(Debug, PartialEq, Serialize)]
pub struct Group {
    pub alert: String,
    pub switch: Option<String>,
    /// The worst of its alerts, as is `action`.
    pub severity: Severity,
    pub action: Action,
    /// The earliest.
    pub since: Timestamp,
    pub nodes: Vec<String>,
    /// The switch's ports; without a switch, the alerts' signatures, or else their targets.
    pub details: BTreeSet<String>,
}

impl Fleet {
    /// `nodes` are in order of name.
    pub fn new<'a>(nodes: impl Iterator<Item = &'a NodeReport>, now: Timestamp) -> Self {
        let (mut fleet, mut groups) = (Self::default(), BTreeMap::new());
        for node in nodes {
            for alert in &node.alerts {
                let switch = alert.neighbor.as_ref().map(|it| plain(&it.system));
                let group = Group::join(&mut groups, &alert.id, switch, &node.name, alert.since);
                (group.severity, group.action) = (
                    group.severity.max(alert.severity),
                    group.action.max(alert.action),
                );
                let detail = alert
                    .neighbor
                    .as_ref()
                    .map(|it| &it.port)
                    .or(alert.signature.as_ref());
                group.details.extend(
                    Some(plain(detail.unwrap_or(&alert.target))).filter(|it| !it.is_empty()),
                );
            }
            let silent = node.silent_since(now);
            if let Some(since) = silent {
                Group::join(&mut groups, AGENT_SILENT, None, &node.name, since);
            }
            let unknown = node
                .conditions
                .iter()
                .filter(|it| it.status == "Unknown" && silent.is_none());
            for condition in unknown.clone() {
                fleet
                    .unknown
                    .entry(condition.name.clone())
                    .or_default()
                    .push(node.name.clone());
            }
            let is_unwatched = node.conditions.is_empty() && !node.has_summary;
            fleet
                .unwatched
                .extend(is_unwatched.then(|| node.name.clone()));
            fleet
                .observe_only
                .extend(node.observes_only.then(|| node.name.clone()));
            let state = match node.alerts.iter().map(|it| it.severity).max() {
                Some(Severity::Critical) => State::Unhealthy,
                _ if silent.is_some() => State::Silent,
                Some(Severity::Warning) => State::Degraded,
                None if is_unwatched => State::Unwatched,
                // A summary alone does not show whether its agent still runs, or what it cannot see.
                None if unknown.count() > 0 || node.conditions.is_empty() => State::PartlyUnknown,
                None => State::Healthy,
            };
            *fleet.states.entry(state).or_default() += 1;
            fleet.nodes += 1;
        }
        fleet.groups = sorted(groups.into_values().collect());
        fleet
    }
}

impl Group {
    fn join<'a>(
        groups: &'a mut BTreeMap<(String, Option<String>), Self>,
        alert: &str,
        switch: Option<String>,
        node: &str,
        since: Timestamp,
    ) -> &'a mut Self {
        let group = groups
            .entry((plain(alert), switch))
            .or_insert_with_key(|(alert, switch)| Self {
                alert: alert.clone(),
                switch: switch.clone(),
                severity: Severity::Warning,
                action: Action::None,
                since,
                nodes: Vec::new(),
                details: BTreeSet::new(),
            });
        group.since = group.since.min(since);
        if group.nodes.last().is_none_or(|last| last != node) {
            group.nodes.push(node.into());
        }
        group
    }
}

/// `groups` are in order of alert.
fn sorted(mut groups: Vec<Group>) -> Vec<Group> {
    let weight = |cause: &[Group]| {
        let (worst, nodes) = (
            cause.iter().map(|it| it.severity).max(),
            cause.iter().map(|it| it.nodes.len()).sum::<usize>(),
        );
        (cause[0].alert.clone(), Reverse((worst, nodes)))
    };
    let weights: BTreeMap<_, _> = groups
        .chunk_by(|a, b| a.alert == b.alert)
        .map(weight)
        .collect();
    groups.sort_by_cached_key(|it| {
        (
            weights[&it.alert],
            it.alert.clone(),
            it.switch.is_none(),
            Reverse(it.nodes.len()),
        )
    });
    groups
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NOW: &str = "2030-01-01T12:00:00Z";

    /// `alerts` may be null, for a Node without a summary.
    pub fn node(name: &str, alerts: Value, conditions: Value) -> NodeReport {
        let summary = json!({"version": 1, "windowSeconds": 600, "alerts": alerts}).to_string();
        let node = json!({"metadata": {"name": name, "annotations": {"node-health/summary": summary}},
            "spec": {"podCIDR": "10.0.0.0/24"}, "status": {"conditions": conditions}});
        NodeReport::new(&serde_json::from_value(node).unwrap(), "node-health/")
    }

    pub fn alert(id: &str, severity: &str, switch: Option<&str>) -> Value {
        let neighbor = switch.map(|it| json!({"system": it, "port": "Ethernet12"}));
        json!({"id": id, "target": "eth2", "severity": severity, "action": "repair", "since": NOW, "neighbor": neighbor})
    }

    fn condition(status: &str, reason: &str, heartbeat: &str) -> Value {
        json!([{"type": "PCIeProblem", "status": status, "reason": reason, "lastHeartbeatTime": heartbeat},
            {"type": "Other", "status": "True", "reason": "NotOurs"}])
    }

    pub fn fleet(nodes: &[NodeReport]) -> Fleet {
        Fleet::new(nodes.iter(), NOW.parse().unwrap())
    }

    fn groups(fleet: &Fleet) -> Vec<String> {
        let line = |it: &Group| {
            format!(
                "{} {} {}",
                it.alert,
                it.switch.as_deref().unwrap_or("-"),
                it.nodes.join(",")
            )
        };
        fleet.groups.iter().map(line).collect()
    }

    #[test]
    fn nodes_are_grouped_by_cause_and_then_by_switch() {
        let down = |switch| alert("LinkDown", "critical", switch);
        let mut effect = down(None);
        effect["causedBy"] = "PCIeFatalError".into();
        let fleet = fleet(&[
            node(
                "a",
                json!([
                    down(Some("leaf-1")),
                    alert("LinkErrors", "warning", Some("\x1b[2J"))
                ]),
                json!([]),
            ),
            node(
                "b",
                json!([down(Some("leaf-7")), down(Some("leaf-7"))]),
                json!([]),
            ),
            node("c", json!([down(Some("leaf-7")), down(None)]), json!([])),
            node(
                "d",
                json!([effect, alert("PCIeFatalError", "critical", None)]),
                json!([]),
            ),
            node("e", json!([effect]), json!([])),
        ]);
        let expected = [
            "LinkDown leaf-7 b,c",
            "LinkDown leaf-1 a",
            "LinkDown - c,e",
            "PCIeFatalError - d",
            "LinkErrors ?[2J a",
        ];
        assert_eq!(groups(&fleet), expected);
    }

    #[test]
    fn only_a_node_whose_agent_runs_and_sees_everything_counts_as_healthy() {
        let fleet = fleet(&[
            node(
                "blind",
                json!([]),
                condition("Unknown", "SensorFailed", NOW),
            ),
            node(
                "fine",
                json!([]),
                condition("False", "NoCriticalAlert", "2030-01-01T11:16:00Z"),
            ),
            node("marked", json!([]), condition("Unknown", AGENT_SILENT, NOW)),
            node("no-agent", Value::Null, Value::Null),
            node(
                "no-summary",
                Value::Null,
                condition("True", "PCIeFatalError", "10000-01-01T00:00:00Z"),
            ),
            node(
                "overdue",
                json!([]),
                condition("False", "NoCriticalAlert", "2030-01-01T11:14:00Z"),
            ),
            node("trial", json!([]), json!([])),
            node(
                "unreachable",
                json!([]),
                json!([{"type": "Ready", "status": "Unknown"}]),
            ),
        ]);
        assert_eq!(
            groups(&fleet),
            [
                "PCIeFatalError - no-summary",
                "AgentSilent - marked,overdue,unreachable"
            ]
        );
        assert_eq!(
            json!([fleet.unknown, fleet.unwatched]),
            json!([{"PCIeProblem": ["blind"]}, ["no-agent"]])
        );
        assert_eq!((fleet.nodes, fleet.states[&State::Healthy]), (8, 1));
    }
}
