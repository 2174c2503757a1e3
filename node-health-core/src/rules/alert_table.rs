//! Holds the findings, and the alert that users see for each id and target.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    mem,
};

use jiff::Timestamp;
use node_health_api::{Alert, AlertId, Target, conditions::REBOOT_RECOMMENDED};
use serde::{Deserialize, Deserializer, Serialize};
use smol_str::SmolStr;

use crate::model::{
    AlertKind, Finding, HashMap, IndexMap, Renames, Step, Subject, Transition, pairs,
};

/// An alert's id and who raises it, so that a new built-in alert can have an id that a site uses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AlertName {
    pub id: AlertId,
    #[serde(skip)]
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    #[default]
    BuiltIn,
    Rule,
    Operator,
}

/// A name is only hashed beside a target, which has few alerts. The id's length tells most apart.
impl Hash for AlertName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(self.id.len());
    }
}

impl AlertName {
    pub fn new(id: AlertId, origin: Origin) -> Self {
        Self { id, origin }
    }
}

impl From<&AlertKind> for AlertName {
    fn from(kind: &AlertKind) -> Self {
        Self::new(AlertId::new_static(kind.id), Origin::BuiltIn)
    }
}

type Key = (Target, AlertName);

/// It has no bound of its own: each detector bounds its subjects.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AlertTable {
    #[serde(serialize_with = "pairs::serialize", deserialize_with = "read_entries")]
    entries: HashMap<Key, Entry>,
    #[serde(flatten)]
    counts: Counts,
    /// The entries whose alerts must be made again at the end of this step.
    #[serde(skip)]
    outdated: Vec<Key>,
    #[serde(skip)]
    all_outdated: bool,
}

/// Only the stored alert says whether an entry is an operator's. An operator's is never hidden.
fn read_entries<'de, D: Deserializer<'de>>(from: D) -> Result<HashMap<Key, Entry>, D::Error> {
    let mut entries = Vec::<(Key, Entry)>::deserialize(from)?;
    for ((_, name), entry) in &mut entries {
        if entry.from_rule {
            name.origin = Origin::Rule;
        } else if entry.alert.as_ref().is_some_and(Alert::is_from_operator) {
            name.origin = Origin::Operator;
        }
    }
    Ok(entries.into_iter().collect())
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    /// The findings by [`Subject::part`], sorted. There is mostly one, so a tree would waste memory.
    pub parts: IndexMap<SmolStr, Finding>,
    /// `None` while config hides it.
    pub alert: Option<Alert>,
    /// When its fault last happened again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    recurred: Option<Timestamp>,
    /// It turned critical before the agent had read its Node, which may have been silenced already.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub provisional: bool,
    #[serde(
        default,
        rename = "fromRule",
        skip_serializing_if = "std::ops::Not::not"
    )]
    from_rule: bool,
}

impl Entry {
    /// Whether its fault began or happened again after `time`.
    pub fn is_newer_than(&self, time: Timestamp) -> bool {
        let since = self.alert.as_ref().map(|alert| alert.since);
        since.max(self.recurred) > Some(time)
    }
}

/// For each condition, how many alerts make it `True`, and how many make it `Unknown`. With these,
/// a step need not look at every alert.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Counts {
    critical: BTreeMap<SmolStr, u32>,
    doubtful: BTreeMap<SmolStr, u32>,
}

impl Counts {
    /// Returns whether a count left zero or reached it.
    fn add(&mut self, alert: &Alert, change: i32) -> bool {
        let add = |counts: &mut BTreeMap<SmolStr, u32>, condition: SmolStr| {
            let count = counts.entry(condition).or_default();
            mem::replace(count, count.saturating_add_signed(change)) == 0 || *count == 0
        };
        if alert.is_critical() {
            let reboot = SmolStr::new_static(REBOOT_RECOMMENDED.name);
            add(&mut self.critical, alert.condition.clone())
                | (alert.advises_reboot() && add(&mut self.critical, reboot))
        } else {
            alert.is_doubtful() && add(&mut self.doubtful, alert.condition.clone())
        }
    }
}

impl AlertTable {
    pub fn raise(&mut self, name: AlertName, subject: &Subject, finding: Finding) {
        let key = (subject.target.clone(), name);
        let entry = self.entries.entry(key.clone()).or_default();
        entry.from_rule = key.1.origin == Origin::Rule;
        let parts = &mut entry.parts;
        match parts.get_mut(&subject.part) {
            Some(old) if *old == finding => return,
            Some(old) => *old = finding,
            None => {
                parts.reserve_exact(1);
                parts.insert_sorted(subject.part.clone(), finding);
            }
        }
        self.outdated.push(key);
    }

    pub fn clear(&mut self, name: AlertName, subject: &Subject) {
        let key = (subject.target.clone(), name);
        if let Some(entry) = self.entries.get_mut(&key)
            && entry.parts.shift_remove(&subject.part).is_some()
        {
            self.outdated.push(key);
        }
    }

    pub fn recur(&mut self, name: AlertName, target: &Target, time: Timestamp) {
        if let Some(entry) = self.entries.get_mut(&(target.clone(), name)) {
            entry.recurred = Some(time);
        }
    }

    /// Moves the findings of this name to their new subjects. An alert keeps its start time, and
    /// is neither cleared nor raised.
    pub fn rename(&mut self, name: &AlertName, renames: &Renames) {
        let mut moved = Vec::new();
        for (old, new) in renames {
            let key = (old.target.clone(), name.clone());
            if let Some(entry) = self.entries.get_mut(&key)
                && let Some(finding) = entry.parts.shift_remove(&old.part)
            {
                moved.push((new, finding, entry.alert.clone()));
                if entry.parts.is_empty() {
                    self.entries.remove(&key);
                }
            }
        }
        renames
            .values()
            .for_each(|new| self.clear(name.clone(), new));
        for (new, finding, alert) in moved {
            self.raise(name.clone(), new, finding);
            let entry = self.entries.entry((new.target.clone(), name.clone()));
            let entry = entry.or_default();
            entry.alert = entry.alert.take().or(alert);
        }
        self.invalidate();
    }

    /// The Node has been read, so no alert is provisional any more.
    pub fn confirm_all(&mut self) {
        self.entries
            .values_mut()
            .for_each(|it| it.provisional = false);
    }

    pub fn clear_all(&mut self, chosen: impl Fn(&AlertName) -> bool) {
        for (_, entry) in self.entries.iter_mut().filter(|(key, _)| chosen(&key.1)) {
            entry.parts.clear();
        }
        self.invalidate();
    }

    pub fn get(&self, name: AlertName, target: &Target) -> Option<&Entry> {
        self.entries.get(&(target.clone(), name))
    }

    /// The subjects that have a finding of this name, sorted.
    pub fn subjects(&self, name: &AlertName) -> Vec<Subject> {
        let subject =
            |(target, part, _): (&Target, &SmolStr, _)| Subject::part(target.clone(), part.clone());
        let mut subjects: Vec<_> = self.findings(name).map(subject).collect();
        subjects.sort_unstable();
        subjects
    }

    /// Each finding of this name, with its target and its part, in no fixed order.
    pub fn findings(
        &self,
        name: &AlertName,
    ) -> impl Iterator<Item = (&Target, &SmolStr, &Finding)> {
        let entries = self.entries.iter().filter(move |(key, _)| key.1 == *name);
        entries.flat_map(|((target, _), entry)| {
            entry.parts.iter().map(move |(part, it)| (target, part, it))
        })
    }

    pub fn alerts(&self) -> impl Iterator<Item = &Alert> {
        let entries = pairs::sorted(&self.entries).into_iter();
        entries.filter_map(|(_, entry)| entry.alert.as_ref())
    }

    /// Whether an alert with this id, of a detector or an operator, is newer than `time`.
    pub fn has_newer(&self, id: &str, time: Timestamp) -> bool {
        let mut entries = self.entries.iter();
        entries.any(|((_, name), entry)| name.id == id && entry.is_newer_than(time))
    }

    pub fn has_critical(&self, condition: &str) -> bool {
        self.counts.critical.get(condition) > Some(&0)
    }

    pub fn has_doubtful(&self, condition: &str) -> bool {
        self.counts.doubtful.get(condition) > Some(&0)
    }

    /// Has every alert made again. Call it when config, silence, redundancy or a sensor changes.
    pub fn invalidate(&mut self) {
        self.all_outdated = true;
    }

    pub fn invalidate_one(&mut self, name: AlertName, target: &Target) {
        self.outdated.push((target.clone(), name));
    }

    /// Whether an alert with one of these ids may change at the end of this step.
    pub fn is_outdated(&self, ids: &[&str]) -> bool {
        let mut names = self.outdated.iter().map(|(_, name)| name.id.as_str());
        self.all_outdated || names.any(|id| ids.contains(&id))
    }

    /// Replaces each outdated alert by what `make` returns, and notes the transitions in `step`.
    /// Returns whether a condition may have changed.
    pub fn update(
        &mut self,
        make: impl Fn(&Key, &Entry) -> Option<Alert>,
        node_is_known: bool,
        step: &mut Step,
    ) -> bool {
        let mut conditions_changed = mem::take(&mut self.all_outdated);
        if conditions_changed {
            // Stored counts may be those of another release, with other conditions.
            self.counts = Counts::default();
            for (key, entry) in pairs::sorted(&self.entries) {
                self.outdated.push(key.clone());
                entry.alert.as_ref().map(|alert| self.counts.add(alert, 1));
            }
        }
        for key in self.outdated.drain(..) {
            let Some(entry) = self.entries.get_mut(&key) else {
                continue;
            };
            let new = make(&key, entry);
            let is_critical =
                |alert: &Option<Alert>| alert.as_ref().is_some_and(Alert::is_critical);
            if is_critical(&new) != is_critical(&entry.alert) {
                entry.provisional = is_critical(&new) && !node_is_known;
            }
            let (old, new) = (mem::replace(&mut entry.alert, new), &entry.alert);
            step.worth_saving = true;
            step.changed |= old != *new;
            conditions_changed |= new.as_ref().is_some_and(|new| self.counts.add(new, 1));
            conditions_changed |= old.as_ref().is_some_and(|old| self.counts.add(old, -1));
            let by_operator = step.reply.is_some();
            step.transitions.extend(match (old, new) {
                (None, Some(new)) => Some(Transition::Raised(new.clone())),
                (Some(old), Some(new)) if old.severity != new.severity => {
                    Some(Transition::Regraded(new.clone()))
                }
                (Some(alert), None) => Some(Transition::Cleared { alert, by_operator }),
                _ => None,
            });
            if entry.parts.is_empty() {
                self.entries.remove(&key);
            }
        }
        conditions_changed
    }
}
