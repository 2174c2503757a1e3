//! Holds the detectors' findings, and makes alerts of them.

use std::{cmp::Reverse, collections::BTreeMap, mem};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Alert, AlertId, AlertKind, ConditionType, Finding, Severity, Softened};
use crate::{
    HashMap,
    config::Config,
    ids::{Subject, Target},
    inventory::Inventory,
    pairs,
    sensor::{Sensor, SensorState, SensorStatus},
    step::{Step, Transition},
};

type Key = (Target, AlertId);

/// Bounded by the detectors, each of which bounds its subjects.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Board {
    #[serde(with = "crate::pairs")]
    entries: HashMap<Key, Entry>,
    /// How many alerts make each condition true, so that a step need not look at them all.
    critical: BTreeMap<ConditionType, u32>,
    /// The same for those that make it unknown.
    doubtful: BTreeMap<ConditionType, u32>,
    /// Entries to settle at the end of this step.
    #[serde(skip)]
    touched: Vec<Key>,
    /// The circumstances have changed, which matters to the conditions even with no entry.
    #[serde(skip)]
    reconsidered: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Entry {
    /// Kept sorted. There is mostly one, for which a tree would take over a KiB.
    parts: IndexMap<SmolStr, Finding, RandomState>,
    /// `None` while config hides it.
    alert: Option<Alert>,
}

/// What decides how a finding shows.
pub struct Circumstances<'a> {
    pub now: Timestamp,
    pub config: &'a Config,
    pub inventory: &'a Inventory,
    pub sensors: &'a BTreeMap<Sensor, SensorStatus>,
    pub silenced: bool,
}

impl Board {
    pub fn raise(&mut self, id: AlertId, subject: &Subject, finding: Finding) {
        let key = (subject.target.clone(), id);
        let parts = &mut self.entries.entry(key.clone()).or_default().parts;
        match parts.get_mut(&subject.part) {
            Some(standing) if *standing == finding => return,
            Some(standing) => *standing = finding,
            None => {
                parts.reserve_exact(1);
                parts.insert_sorted(subject.part.clone(), finding);
            }
        }
        self.touched.push(key);
    }

    pub fn clear(&mut self, id: AlertId, subject: &Subject) {
        let key = (subject.target.clone(), id);
        if self
            .entries
            .get_mut(&key)
            .and_then(|entry| entry.parts.shift_remove(&subject.part))
            .is_some()
        {
            self.touched.push(key);
        }
    }

    pub fn finding(&self, id: AlertId, subject: &Subject) -> Option<&Finding> {
        self.entries
            .get(&(subject.target.clone(), id))?
            .parts
            .get(&subject.part)
    }

    pub fn alert(&self, id: AlertId, target: &Target) -> Option<&Alert> {
        self.entries.get(&(target.clone(), id))?.alert.as_ref()
    }

    /// The subjects that have a finding with this id.
    pub fn subjects(&self, id: &str) -> Vec<Subject> {
        let entries = self.entries.iter().filter(|((_, other), _)| other == id);
        pairs::sorted(entries)
            .into_iter()
            .flat_map(|((target, _), entry)| {
                entry
                    .parts
                    .keys()
                    .map(|part| Subject::part(target.clone(), part.clone()))
            })
            .collect()
    }

    pub fn alerts(&self) -> impl Iterator<Item = &Alert> {
        let entries = pairs::sorted(&self.entries).into_iter();
        entries.filter_map(|(_, entry)| entry.alert.as_ref())
    }

    pub fn makes_true(&self, condition: ConditionType) -> bool {
        self.critical
            .get(&condition)
            .is_some_and(|count| *count > 0)
    }

    pub fn doubts(&self, condition: ConditionType) -> bool {
        self.doubtful
            .get(&condition)
            .is_some_and(|count| *count > 0)
    }

    /// To be called when the circumstances change.
    pub fn reconsider(&mut self) {
        self.reconsidered = true;
        let entries = pairs::sorted(&self.entries).into_iter();
        self.touched.extend(entries.map(|(key, _)| key.clone()));
    }

    pub fn clear_all(&mut self, chosen: impl Fn(&AlertId) -> bool) {
        for ((_, id), entry) in &mut self.entries {
            if chosen(id) {
                entry.parts.clear();
            }
        }
        self.reconsider();
    }

    pub fn is_settled(&self) -> bool {
        self.touched.is_empty() && !self.reconsidered
    }

    /// Brings the touched alerts in line with their findings.
    pub fn settle(&mut self, circumstances: &Circumstances<'_>, step: &mut Step) {
        self.reconsidered = false;
        for key in self.touched.drain(..) {
            let Some(entry) = self.entries.get_mut(&key) else {
                continue;
            };
            step.worth_saving = true;
            let new = entry.derive(&key, circumstances);
            let old = mem::replace(&mut entry.alert, new);
            let new = &entry.alert;
            step.changed |= old != *new;
            for (alert, change) in [(&old, -1), (new, 1)] {
                let Some(alert) = alert else { continue };
                let tally = |counts: &mut BTreeMap<ConditionType, u32>, condition| {
                    let count = counts.entry(condition).or_default();
                    *count = count.saturating_add_signed(change);
                };
                alert
                    .conditions()
                    .for_each(|condition| tally(&mut self.critical, condition));
                if alert.is_doubtful() {
                    tally(&mut self.doubtful, alert.condition);
                }
            }
            step.transitions.extend(match (old, new) {
                (None, Some(new)) => Some(Transition::Raised(new.clone())),
                (Some(old), Some(new)) if old.severity != new.severity => {
                    Some(Transition::Regraded(new.clone()))
                }
                (Some(alert), None) => Some(Transition::Cleared {
                    alert,
                    by_operator: step.reply.is_some(),
                }),
                _ => None,
            });
            if entry.parts.is_empty() {
                self.entries.remove(&key);
            }
        }
    }
}

impl Entry {
    fn derive(&self, (target, id): &Key, at: &Circumstances<'_>) -> Option<Alert> {
        let kind = AlertKind::find(id);
        let hidden = |kind: &AlertKind| {
            let sensor = at.sensors.get(&kind.sensor).map(|sensor| sensor.state);
            sensor == Some(SensorState::Disabled) || !at.config.detects(kind)
        };
        if kind.is_some_and(hidden) {
            return None;
        }
        let (finding, softened) = self
            .parts
            .iter()
            .map(|(part, finding)| {
                let subject = Subject::part(target.clone(), part.clone());
                (
                    finding,
                    kind.and_then(|kind| self.softened(kind, &subject, finding, at)),
                )
            })
            .min_by_key(|(finding, softened)| (Reverse(finding.severity), *softened))?;

        let severity = if softened.is_some() {
            Severity::Warning
        } else {
            finding.severity
        };
        let condition = kind.map_or(ConditionType::OperatorAlert, |kind| kind.sensor.condition());
        let tell_tenant = severity == Severity::Critical || softened == Some(Softened::Silenced);
        let fixed_message = kind
            .filter(|_| tell_tenant)
            .map(|kind| kind.tenant_message.to_owned());
        let hardware = matches!(
            condition,
            ConditionType::NetworkLinkProblem | ConditionType::PcieProblem
        );
        let classifications = [
            ("Hardware", hardware),
            ("PreventAllocations", severity == Severity::Critical),
        ];
        Some(Alert {
            id: id.clone(),
            target: target.clone(),
            severity,
            action: finding.action,
            since: self.alert.as_ref().map_or(at.now, |alert| alert.since),
            message: match self.parts.len() - 1 {
                0 => finding.message.clone(),
                others => format!("{} ({others} more on this device)", finding.message),
            },
            condition,
            classifications: classifications
                .into_iter()
                .filter_map(|(name, applies)| applies.then_some(SmolStr::new_static(name)))
                .collect(),
            tenant_message: finding.tenant_message.clone().or(fixed_message),
            signature: finding.signature.clone(),
            softened,
        })
    }

    /// A bond is taken apart by a reboot or an ifdown, which must not make a dead member critical.
    fn is_redundant(&self, subject: &Subject, at: &Circumstances<'_>) -> bool {
        let links = &at.inventory.links;
        let was = self
            .alert
            .as_ref()
            .is_some_and(|alert| alert.softened == Some(Softened::Redundant));
        links.is_redundant(subject, at.config)
            || was
                && links
                    .get(subject)
                    .is_some_and(|link| link.phase.is_undecided())
    }

    fn softened(
        &self,
        kind: &AlertKind,
        subject: &Subject,
        finding: &Finding,
        at: &Circumstances<'_>,
    ) -> Option<Softened> {
        if finding.doubtful {
            Some(Softened::Doubtful)
        } else if finding.severity != Severity::Critical {
            None
        } else if kind.covered_by_redundancy && self.is_redundant(subject, at) {
            Some(Softened::Redundant)
        } else if at.silenced && !self.alert.as_ref().is_some_and(Alert::is_critical) {
            Some(Softened::Silenced)
        } else {
            None
        }
    }
}
