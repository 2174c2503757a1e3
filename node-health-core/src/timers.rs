//! The engine's deadlines: at most one for each owner and subject.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize, Serializer};
use smol_str::SmolStr;

use crate::{HashMap, ids::Subject, time::BootTime};

type Timer = (BootTime, Subject, SmolStr);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "BTreeSet<Timer>")]
pub struct Timers {
    by_time: BTreeSet<Timer>,
    by_key: HashMap<(Subject, SmolStr), BootTime>,
}

impl Timers {
    /// Replaces the deadline; `None` cancels it.
    pub fn set(&mut self, owner: &'static str, subject: &Subject, deadline: Option<BootTime>) {
        let owner = SmolStr::new_static(owner);
        let key = (subject.clone(), owner.clone());
        let old = match deadline {
            Some(deadline) => self.by_key.insert(key, deadline),
            None => self.by_key.remove(&key),
        };
        if old != deadline {
            if let Some(old) = old {
                self.by_time.remove(&(old, subject.clone(), owner.clone()));
            }
            self.by_time
                .extend(deadline.map(|deadline| (deadline, subject.clone(), owner)));
        }
    }

    pub fn next(&self) -> Option<BootTime> {
        self.by_time.first().map(|timer| timer.0)
    }

    pub fn pop_due(&mut self, now: BootTime) -> Option<Timer> {
        self.next().filter(|next| *next <= now)?;
        let timer = self.by_time.pop_first()?;
        self.by_key.remove(&(timer.1.clone(), timer.2.clone()));
        Some(timer)
    }
}

impl From<BTreeSet<Timer>> for Timers {
    fn from(by_time: BTreeSet<Timer>) -> Self {
        let entry = |(time, subject, owner): Timer| ((subject, owner), time);
        let by_key = by_time.iter().cloned().map(entry).collect();
        Self { by_time, by_key }
    }
}

impl Serialize for Timers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.by_time.serialize(serializer)
    }
}
