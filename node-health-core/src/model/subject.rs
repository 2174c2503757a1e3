//! What a finding or a timer is about.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{Hash, Hasher},
    mem,
};

use node_health_api::Target;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// A target, or one part of it, such as a port. Faults of several parts show as one alert.
#[derive(Clone, Debug, Default, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subject {
    pub target: Target,
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub part: SmolStr,
}

/// Skips the part if it is empty, as it mostly is. Each link event hashes its subject many times.
impl Hash for Subject {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.target.as_bytes());
        if !self.part.is_empty() {
            state.write(self.part.as_bytes());
        }
    }
}

/// Skips the parts if both are empty, which saves a call at each lookup.
impl PartialEq for Subject {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        *self.target == *other.target
            && (self.part.is_empty() && other.part.is_empty() || self.part == other.part)
    }
}

/// From each old subject to its new one. They apply all at once, so that two can swap.
pub type Renames = BTreeMap<Subject, Subject>;

/// Moves the entries of a map to their new subjects, in place of any that were there.
pub fn rename_keys<M, V>(map: &mut M, renames: &Renames)
where
    M: Default + IntoIterator<Item = (Subject, V)> + FromIterator<(Subject, V)>,
{
    let taken: BTreeSet<_> = renames.values().collect();
    let renamed = |(old, value)| match renames.get(&old) {
        Some(new) => Some((new.clone(), value)),
        None => (!taken.contains(&old)).then_some((old, value)),
    };
    *map = mem::take(map).into_iter().filter_map(renamed).collect();
}

impl Subject {
    pub fn whole(target: impl Into<Target>) -> Self {
        Self::part(target, SmolStr::default())
    }

    pub fn part(target: impl Into<Target>, part: impl Into<SmolStr>) -> Self {
        Self {
            target: target.into(),
            part: part.into(),
        }
    }
}

/// The subjects of the chosen entries. They are copies, so that the caller can change the map.
pub fn subjects_where<T>(
    map: &BTreeMap<Subject, T>,
    chosen: impl Fn(&Subject, &T) -> bool,
) -> Vec<Subject> {
    let entries = map.iter().filter(|(subject, it)| chosen(subject, it));
    entries.map(|(subject, _)| subject.clone()).collect()
}
