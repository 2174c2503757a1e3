//! Reads what an agent has written on its Node.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::ResourceExt;
use node_health_api::{
    Action, Severity,
    conditions::{self, REBOOT_RECOMMENDED},
    fleet::{AGENT_SILENT, HEARTBEAT_OVERDUE},
    summary::{self, FIELD_MANAGER, Summary, SummaryAlert},
    text,
};

use crate::cluster::{Condition, Node};

/// What one Node shows. Anyone who can write to it chooses the text.
#[derive(Debug)]
pub struct NodeReport {
    pub name: String,
    /// Without those that another alert explains.
    pub alerts: Vec<SummaryAlert>,
    pub conditions: Vec<Condition>,
    /// Its `Ready` condition, if that says that the kubelet has stopped reporting.
    unreachable: Option<Condition>,
    pub has_summary: bool,
    pub observes_only: bool,
}

fn time(text: Option<&String>) -> Option<Timestamp> {
    text?.parse().ok()
}

/// A site rule's condition has any name, and is known by its writer. The writer that added it owns its
/// type, and one that took it over its heartbeat.
fn is_written_by_agent(node: &Node, condition: &str) -> bool {
    let entries = node
        .managed_fields()
        .iter()
        .filter(|it| it.manager.as_deref() == Some(FIELD_MANAGER));
    let mut owned =
        entries.filter_map(|it| Some(&it.fields_v1.as_ref()?.0["f:status"]["f:conditions"]));
    owned.any(|it| {
        let fields = &it[format!(r#"k:{{"type":"{condition}"}}"#)];
        fields
            .get("f:type")
            .or(fields.get("f:lastHeartbeatTime"))
            .is_some()
    })
}

impl NodeReport {
    pub fn new(node: &Node, prefix: &str) -> Self {
        let summary = node
            .annotations()
            .get(&format!("{prefix}{}", summary::ANNOTATION));
        let summary = summary.and_then(|it| Summary::parse(it).ok());
        let all = node
            .status
            .iter()
            .flat_map(|it| it.conditions.iter().flatten());
        let ours = all.clone().filter(|it| {
            conditions::find(&it.name).is_some() || is_written_by_agent(node, &it.name)
        });
        let conditions: Vec<_> = ours.cloned().collect();
        let mut alerts = summary
            .as_ref()
            .map(|it| it.alerts.clone())
            .unwrap_or_default();
        // A condition's reason is its first alert, which a summary may lack, or have had no room for.
        for condition in conditions.iter().filter(|it| it.status == "True") {
            let action = if condition.name == REBOOT_RECOMMENDED.name {
                Action::Reboot
            } else {
                Action::None
            };
            match alerts.iter_mut().find(|it| it.id == condition.reason) {
                Some(alert) if summary.is_none() => alert.action = alert.action.max(action),
                Some(_) => {}
                None => alerts.push(SummaryAlert {
                    id: condition.reason.as_str().into(),
                    target: "".into(),
                    severity: Severity::Critical,
                    action,
                    since: time(condition.last_transition_time.as_ref())
                        .unwrap_or_else(Timestamp::now),
                    signature: None,
                    softened: None,
                    caused_by: None,
                    neighbor: None,
                }),
            }
        }
        // The cause must be there, and as grave, or the node would look better than it is.
        let listed: BTreeSet<_> = alerts
            .iter()
            .map(|it| (it.id.clone(), it.severity))
            .collect();
        let explains = |id: &_, severity| {
            [severity, Severity::Critical]
                .iter()
                .any(|it| listed.contains(&(Clone::clone(id), *it)))
        };
        alerts.retain(|it| {
            !it.caused_by
                .as_ref()
                .is_some_and(|id| *id != it.id && explains(id, it.severity))
        });
        Self {
            name: node.name_any(),
            alerts,
            conditions,
            unreachable: all
                .clone()
                .find(|it| it.name == "Ready" && it.status == "Unknown")
                .cloned(),
            has_summary: summary.is_some(),
            observes_only: summary.is_some_and(|it| it.observe_only),
        }
    }

    /// `Ready` and the heartbeat show a silent agent where no controller runs, or where all its conditions are `True`.
    pub fn silent_since(&self, now: Timestamp) -> Option<Timestamp> {
        let marked = self.conditions.iter().find(|it| it.reason == AGENT_SILENT);
        let is_watched = self.has_summary || !self.conditions.is_empty();
        let marked = marked.or(self.unreachable.as_ref().filter(|_| is_watched));
        let marked = marked.map(|it| time(it.last_transition_time.as_ref()).unwrap_or(now));
        let heartbeat = self
            .conditions
            .iter()
            .filter_map(|it| time(it.last_heartbeat_time.as_ref()))
            .max();
        marked
            .or(heartbeat.filter(|at| at.checked_add(HEARTBEAT_OVERDUE).is_ok_and(|due| due < now)))
    }

    /// Its alerts as lines to follow an error, for when the agent does not answer.
    pub fn last_words(&self) -> String {
        let line = |alert: &SummaryAlert| {
            let SummaryAlert {
                id,
                target,
                severity,
                since,
                ..
            } = alert;
            let place = alert
                .neighbor
                .as_ref()
                .map(|it| format!(", on {it}"))
                .unwrap_or_default();
            format!(
                "\n  its Node shows {}",
                text::clean(
                    &format!("{id} {target} ({severity}) since {since:.0}{place}"),
                    512
                )
            )
        };
        self.alerts.iter().map(line).collect()
    }
}
