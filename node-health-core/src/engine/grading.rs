//! Makes an alert of a target's findings: applies the config's switches and overrides, redundancy, silence and history.

use std::{borrow::Cow, cmp::Reverse};

use jiff::Timestamp;
use node_health_api::{
    Action, Alert, SensorState, Severity, Softened, Target,
    conditions::{self, OPERATOR_ALERT},
};
use smol_str::SmolStr;

use super::{
    causes::Causes,
    history::{History, NOT_CURED},
};
use crate::{
    model::{AlertKind, Finding, SensorStatuses, Subject},
    rules::{AlertName, Entry, Origin},
    signals::{Config, Inventory, catalog, link::Links},
};

/// A rule's own message may name a device or quote the kernel.
const RULE_TENANT_MESSAGE: &str = "This node has failed a check of its operator.";

/// All that an alert depends on, besides its findings.
pub struct Grading<'a> {
    pub now: Timestamp,
    pub config: &'a Config,
    pub inventory: &'a Inventory,
    pub sensors: &'a SensorStatuses,
    pub causes: &'a Causes,
    pub history: &'a History,
    pub silenced: bool,
    /// The silence is the Node's, which may have had it before the agent could read that.
    pub silenced_on_node: bool,
}

impl Grading<'_> {
    /// `None` if the entry has no finding, or config hides it. The worst finding gives the message.
    pub fn alert(&self, target: &Target, name: &AlertName, entry: &Entry) -> Option<Alert> {
        let (kind, rule) = match name.origin {
            Origin::BuiltIn => (Some(catalog::kind(&name.id)?), None),
            Origin::Rule => (None, Some(self.config.rules.get(&name.id)?)),
            Origin::Operator => (None, None),
        };
        if kind.is_some_and(|kind| self.hides(kind))
            || rule.is_some_and(|it| !self.config.runs(it.sensor()))
        {
            return None;
        }
        let before = entry.alert.as_ref();
        let (set_severity, set_action) = kind.map_or((None, None), |it| self.config.overrides(it));
        let graded = entry.parts.iter().map(|(part, finding)| {
            let subject = Subject::part(target.clone(), part.clone());
            let is_graded =
                set_severity != Some(Severity::Warning) && name.origin != Origin::Operator;
            let critical = set_severity.unwrap_or(finding.severity) == Severity::Critical;
            let softened =
                is_graded.then(|| self.softened(kind, &subject, finding, critical, entry));
            (finding, softened.flatten(), subject)
        });
        let (finding, softened, subject) = graded.min_by_key(|(it, softened, _)| {
            (
                Reverse(it.severity),
                *softened,
                Reverse(it.action),
                it.began,
            )
        })?;

        let severity = set_severity.unwrap_or(finding.severity);
        let severity = softened.map_or(severity, |_| Severity::Warning);
        let cause = kind.and_then(|kind| self.causes.of(kind, target, finding, self.inventory));
        let action = cause.map_or(finding.action, |cause| cause.action);
        let action = set_action.unwrap_or(action);
        let since = before.map_or(finding.began.unwrap_or(self.now), |alert| alert.since);
        let (root, root_target) = cause.map_or((&name.id, target), |it| (it.id, it.target));
        let is_incurable = matches!(action, Action::Reset | Action::Reboot)
            && name.origin != Origin::Operator
            && self.history.is_incurable(root, root_target, since);
        let action = if is_incurable { Action::Repair } else { action };

        // A message says what happened, and after a semicolon what to try.
        let what = || finding.message.split("; ").next().unwrap_or_default();
        let is_of_cable =
            cause.is_none() && kind.is_some_and(|it| Links::CABLE_FAULTS.contains(&it.id));
        let link = is_of_cable
            .then(|| self.inventory.links.cabled(&subject))
            .flatten();
        let message: Cow<'_, str> = match (cause, link) {
            (Some(_), _) => format!("{}; the cause is {root} on {root_target}", what()).into(),
            _ if is_incurable => format!("{}; {NOT_CURED}", what()).into(),
            (_, Some(link)) => link.locate(&finding.message),
            _ => Cow::Borrowed(&finding.message),
        };
        let critical = severity == Severity::Critical;
        let built_in = || SmolStr::new_static(kind.map_or(OPERATOR_ALERT, |it| it.condition).name);
        let condition = rule.map_or_else(built_in, |rule| rule.condition.clone());
        let fixed_message = kind
            .map(|it| it.tenant_message)
            .or(rule.map(|_| RULE_TENANT_MESSAGE));
        let fixed_message =
            fixed_message.filter(|_| critical || softened == Some(Softened::Silenced));
        let classes = [
            (
                "Hardware",
                conditions::find(&condition).is_some_and(|it| it.hardware),
            ),
            ("PreventAllocations", critical),
        ];
        let classes = classes.into_iter().filter(|(_, applies)| *applies);
        Some(Alert {
            id: name.id.clone(),
            target: target.clone(),
            severity,
            action,
            since,
            message: match entry.parts.len() - 1 {
                0 => SmolStr::new(message),
                others => format!("{message} ({others} more on this device)").into(),
            },
            condition,
            classifications: classes.map(|(name, _)| SmolStr::new_static(name)).collect(),
            tenant_message: finding
                .tenant_message
                .as_ref()
                .map(SmolStr::new)
                .or(fixed_message.map(SmolStr::new_static)),
            signature: finding.signature.clone(),
            softened,
            caused_by: cause.map(|it| it.id.clone()),
            neighbor: link.and_then(|link| link.neighbor.clone()),
            from_rule: rule.is_some(),
            reboot_for_reset: action == Action::Reset && self.config.gpu.reboot_for_reset,
        })
    }

    fn hides(&self, kind: &AlertKind) -> bool {
        let sensor = self.sensors.get(kind.sensor.name);
        sensor.is_some_and(|it| it.state == SensorState::Disabled) || !self.config.detects(kind)
    }

    fn softened(
        &self,
        kind: Option<&AlertKind>,
        subject: &Subject,
        finding: &Finding,
        critical: bool,
        entry: &Entry,
    ) -> Option<Softened> {
        let before = entry.alert.as_ref();
        let is_new =
            !before.is_some_and(Alert::is_critical) || entry.provisional && self.silenced_on_node;
        if finding.doubtful {
            Some(Softened::Doubtful)
        } else if !critical {
            None
        } else if finding.shared {
            Some(Softened::Shared)
        } else if kind.is_some_and(|it| it.covered_by_redundancy)
            && self.is_redundant(subject, before)
        {
            Some(Softened::Redundant)
        } else if self.silenced && is_new {
            Some(Softened::Silenced)
        } else {
            None
        }
    }

    fn is_redundant(&self, subject: &Subject, before: Option<&Alert>) -> bool {
        let links = &self.inventory.links;
        // A reboot or an ifdown takes a bond apart for a while. That must not make the alert of a
        // dead member critical.
        let was_redundant = before.is_some_and(|it| it.softened == Some(Softened::Redundant));
        let undecided = || links.get(subject).is_some_and(|it| it.phase.is_undecided());
        links.is_redundant(subject, self.config) || was_redundant && undecided()
    }
}
