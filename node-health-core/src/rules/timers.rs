//! The engine's deadlines: at most one for each owner and subject.
//!
//! A flapping link moves or cancels its timers at each event, and a move in the queue is slow. So a
//! timer that is postponed or cancelled keeps its place, and is rescheduled once it is first.

use std::{
    collections::{BTreeMap, BTreeSet, hash_map::Entry},
    hash::{Hash, Hasher},
};

use serde::{Deserialize, Serialize, Serializer};
use smol_str::SmolStr;

use crate::model::{BootTime, HashMap, Renames, Subject, rename_keys};

/// The deadline, the subject and the owner.
type Timer = (BootTime, Subject, SmolStr);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "BTreeSet<Timer>")]
pub struct Timers {
    /// One entry for each slot. The first is always at its slot's `due` time.
    queue: BTreeSet<Timer>,
    slots: HashMap<Key, Slot>,
}

/// The subject and the owner.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Key(Subject, SmolStr);

/// A subject has few timers, and the length of the owner's name tells most apart.
impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
        state.write_usize(self.1.len());
    }
}

#[derive(Clone, Copy, Debug)]
struct Slot {
    /// The time of its entry in the queue, which is never after `due`.
    queued: BootTime,
    due: Option<BootTime>,
}

impl Timers {
    /// Replaces the deadline; `None` cancels it.
    pub fn set(&mut self, owner: &'static str, subject: &Subject, due: Option<BootTime>) {
        let key = Key(subject.clone(), SmolStr::new_static(owner));
        let Some(slot) = self.slots.get_mut(&key) else {
            return self.extend(due.map(|due| (due, key.0, key.1)));
        };
        slot.due = due;
        let queued = slot.queued;
        if due.is_some_and(|due| due < queued) {
            self.reschedule((queued, key.0, key.1));
        } else if self.next() == Some(queued) {
            self.reschedule_first();
        }
    }

    /// Moves the owner's timers to their new subjects.
    pub fn rename(&mut self, owner: &'static str, renames: &Renames) {
        let mut moved = BTreeMap::new();
        for subject in renames.keys().chain(renames.values()) {
            let slot = self.slots.get(&Key(subject.clone(), owner.into()));
            moved.extend(slot.and_then(|slot| Some((subject.clone(), slot.due?))));
            self.set(owner, subject, None);
        }
        rename_keys(&mut moved, renames);
        for (subject, due) in moved {
            self.set(owner, &subject, Some(due));
        }
    }

    pub fn next(&self) -> Option<BootTime> {
        self.queue.first().map(|timer| timer.0)
    }

    pub fn pop_due(&mut self, now: BootTime) -> Option<Timer> {
        self.next().filter(|next| *next <= now)?;
        let timer = self.queue.pop_first()?;
        self.slots.remove(&Key(timer.1.clone(), timer.2.clone()));
        self.reschedule_first();
        Some(timer)
    }

    fn reschedule_first(&mut self) {
        while let Some(first) = self.queue.first()
            && self.reschedule(first.clone())
        {}
    }

    /// Moves an entry of the queue to its slot's `due` time. False if it was there already.
    fn reschedule(&mut self, timer: Timer) -> bool {
        let Entry::Occupied(mut slot) = self.slots.entry(Key(timer.1.clone(), timer.2.clone()))
        else {
            return false;
        };
        let due = slot.get().due;
        if due == Some(timer.0) {
            return false;
        }
        self.queue.remove(&timer);
        match due {
            Some(due) => {
                slot.get_mut().queued = due;
                self.queue.insert((due, timer.1, timer.2));
            }
            None => drop(slot.remove()),
        }
        true
    }

    fn extend(&mut self, new: impl IntoIterator<Item = Timer>) {
        for timer in new {
            let (queued, due) = (timer.0, Some(timer.0));
            self.slots
                .insert(Key(timer.1.clone(), timer.2.clone()), Slot { queued, due });
            self.queue.insert(timer);
        }
    }
}

impl From<BTreeSet<Timer>> for Timers {
    fn from(stored: BTreeSet<Timer>) -> Self {
        let mut timers = Self::default();
        timers.extend(stored);
        timers
    }
}

impl Serialize for Timers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let slots = self.slots.iter();
        let set = slots.filter_map(|(Key(subject, owner), slot)| Some((slot.due?, subject, owner)));
        set.collect::<BTreeSet<_>>().serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_fire_as_a_plain_list_would_have_them_also_over_a_restart() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut timers, mut plain) = (Timers::default(), BTreeMap::new());
        for now in (0..5000).map(BootTime) {
            let subject = Subject::whole(format!("eth{}", random.u8(..12)));
            let due = (random.u8(..4) > 0).then(|| BootTime(now.0 + random.u64(..30)));
            timers.set("owner", &subject, due);
            plain.insert(subject, due);
            if now.0 % 100 == 0 {
                timers = serde_json::from_str(&serde_json::to_string(&timers).unwrap()).unwrap();
            }
            let mut set: Vec<_> = plain
                .iter()
                .filter_map(|(id, due)| Some(((*due)?, id.clone())))
                .collect();
            set.sort();
            assert_eq!(timers.next(), set.first().map(|timer| timer.0));
            for (due, subject) in set.into_iter().filter(|timer| timer.0 <= now) {
                plain.remove(&subject);
                assert_eq!(timers.pop_due(now), Some((due, subject, "owner".into())));
            }
            assert!(timers.pop_due(now).is_none() && timers.queue.len() <= 12);
        }
    }
}
