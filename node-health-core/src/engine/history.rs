//! The alerts that have ended, and the faults that reboots and resets have not cured.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::{SignedDuration, Timestamp};
use node_health_api::{Action, Alert, AlertId, Occurrence, Severity, Target};
use serde::{Deserialize, Serialize};

use crate::{
    model::{Transition, pairs},
    signals::gpu::GPU_FAULT,
};

pub const MAX_HISTORY: usize = 1000;

/// A fault needs a repair once it has come back after this many cures within `CURE_WINDOW`.
const CURES: usize = 2;
const CURE_WINDOW: SignedDuration = SignedDuration::from_hours(7 * 24);

/// In place of the advice in the message of such a fault.
pub const NOT_CURED: &str =
    "two reboots or resets in 7 days have not cured it, so it needs a repair";

/// A drain or a shutdown may end an alert before the reboot that it has asked for.
const REBOOT_FOLLOWS: SignedDuration = SignedDuration::from_hours(1);

/// The faults whose cures are remembered. The one that was cured longest ago makes room.
const MAX_FAULTS: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// In the order in which they ended. Those that stand are in the table of alerts.
    ended: VecDeque<Occurrence>,
    /// The id and start of each standing alert that was critical, and is only a warning now.
    demoted: BTreeSet<(AlertId, Timestamp)>,
    /// For each fault, the last times at which it got the cure that it asked for. They are apart from
    /// `ended`, where a flapping link would push them out.
    #[serde(with = "pairs")]
    cures: BTreeMap<(AlertId, Target), VecDeque<Timestamp>>,
}

impl History {
    pub fn note(&mut self, transitions: &[Transition], now: Timestamp) {
        for transition in transitions {
            match transition {
                Transition::Regraded(alert) if !alert.is_critical() => {
                    self.demoted.insert((alert.id.clone(), alert.since));
                }
                Transition::Cleared { alert, by_operator } => self.end(alert, *by_operator, now),
                _ => {}
            }
        }
    }

    fn end(&mut self, alert: &Alert, by_operator: bool, now: Timestamp) {
        // The wall clock may have been set back.
        let ended = self.occurrence(alert, Some(now.max(alert.since)));
        if !self.demoted.is_empty() {
            self.demoted.remove(&(alert.id.clone(), alert.since));
        }
        // A reset shows only as the end of the alert. That is a `clear`, or for a GPU also a rebind or
        // the driver's word. Any other alert may end by itself.
        let was_reset = alert.action == Action::Reset && (by_operator || alert.id == GPU_FAULT.id);
        if by_operator && alert.action == Action::Repair {
            // The part has been repaired or replaced, and starts anew.
            self.cures.remove(&(alert.id.clone(), alert.target.clone()));
        } else if was_reset && self.asks_for_cure(alert) {
            self.cure_once(&ended, now);
        }
        if self.ended.len() >= MAX_HISTORY {
            self.ended.pop_front();
        }
        self.ended.push_back(ended);
    }

    /// The node has rebooted with these alerts standing. The agent last ran at `last_seen`.
    pub fn reboot<'a>(
        &mut self,
        standing: impl Iterator<Item = &'a Alert>,
        last_seen: Timestamp,
        now: Timestamp,
    ) {
        for alert in standing {
            if self.asks_for_cure(alert) {
                self.cure(&alert.id, &alert.target, now);
            }
        }
        let is_recent = |it: &&Occurrence| {
            it.until
                .is_some_and(|end| last_seen.duration_since(end) <= REBOOT_FOLLOWS)
        };
        let recent = self.ended.iter().rev().take_while(is_recent);
        let asked =
            recent.filter(|it| (it.severity, it.action) == (Severity::Critical, Action::Reboot));
        for ended in asked.cloned().collect::<Vec<_>>() {
            self.cure_once(&ended, now);
        }
    }

    /// One that has turned to `repair` still counts, or its cures would age while it keeps coming back.
    fn asks_for_cure(&self, alert: &Alert) -> bool {
        let is_turned = || self.is_incurable(&alert.id, &alert.target, alert.since);
        alert.withdraws_device()
            && alert.caused_by.is_none()
            && !alert.is_from_operator()
            && (matches!(alert.action, Action::Reset | Action::Reboot) || is_turned())
    }

    fn cure_once(&mut self, ended: &Occurrence, now: Timestamp) {
        let times = self.cures.get(&(ended.id.clone(), ended.target.clone()));
        if times
            .and_then(VecDeque::back)
            .is_none_or(|last| *last < ended.since)
        {
            self.cure(&ended.id, &ended.target, now);
        }
    }

    fn cure(&mut self, id: &AlertId, target: &Target, now: Timestamp) {
        let times = self.cures.entry((id.clone(), target.clone())).or_default();
        times.push_back(now);
        if times.len() > CURES {
            times.pop_front();
        }
        if self.cures.len() > MAX_FAULTS
            && let Some((oldest, _)) = self.cures.iter().min_by_key(|(_, times)| times.back())
        {
            self.cures.remove(&oldest.clone());
        }
    }

    /// Whether a fault that began at `since` needs a repair. That does not change while it stands.
    pub fn is_incurable(&self, id: &AlertId, target: &Target, since: Timestamp) -> bool {
        let times = self.cures.get(&(id.clone(), target.clone()));
        let recent = times
            .into_iter()
            .flatten()
            .filter(|time| since.duration_since(**time) <= CURE_WINDOW);
        recent.count() >= CURES
    }

    /// The last [`MAX_HISTORY`] alerts, oldest first. Those that stand are the last to be left out.
    pub fn list<'a>(&self, standing: impl Iterator<Item = &'a Alert>) -> Vec<Occurrence> {
        let standing = standing.map(|alert| self.occurrence(alert, None));
        let all = standing.chain(self.ended.iter().rev().cloned());
        let mut list: Vec<_> = all.take(MAX_HISTORY).collect();
        list.reverse();
        list.sort_by_key(|it| it.since);
        list
    }

    fn occurrence(&self, alert: &Alert, until: Option<Timestamp>) -> Occurrence {
        let was_critical =
            !self.demoted.is_empty() && self.demoted.contains(&(alert.id.clone(), alert.since));
        Occurrence {
            id: alert.id.clone(),
            target: alert.target.clone(),
            severity: if was_critical {
                Severity::Critical
            } else {
                alert.severity
            },
            action: alert.action,
            since: alert.since,
            until,
        }
    }
}
