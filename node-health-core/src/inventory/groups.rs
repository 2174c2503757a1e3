//! Sets of links that are judged as one: redundant groups, and the entries of `links.expected`.

use smol_str::ToSmolStr;

use super::{
    link::{Link, Phase},
    links::Links,
};
use crate::{
    config::{
        Config,
        links::{Expected, LinkPattern},
    },
    facts::link::{LinkAddress, LinkClass},
    ids::Subject,
};

/// How an entry of `links.expected` is met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub present: usize,
    pub up: usize,
    /// Settling, or in a pod: it may well be up.
    pub undecided: usize,
    /// These have an alert of their own.
    pub down: usize,
}

pub fn group_subject(group: &[LinkPattern]) -> Subject {
    let names: Vec<_> = group.iter().map(ToString::to_string).collect();
    Subject::whole(names.join("+"))
}

impl Expected {
    pub fn subject(&self) -> Subject {
        // Two counts over the same links are two parts of one target.
        Subject::part(
            self.to_smolstr(),
            self.min_up.map(|n| n.to_smolstr()).unwrap_or_default(),
        )
    }

    pub fn covers(&self, link: &Link) -> bool {
        (self.is_single() || link.identity.class != LinkClass::VirtualFunction)
            && self.matches(
                &link.name,
                link.identity.pci,
                link.identity.driver.as_deref(),
            )
    }
}

impl Links {
    pub fn members<'a>(&'a self, group: &'a [LinkPattern]) -> impl Iterator<Item = &'a Link> {
        self.iter()
            .map(|(_, link)| link)
            .filter(|link| group.iter().any(|own| link.matches(own)))
    }

    /// Each group of `links.redundant`, with its phase and its members.
    pub fn groups<'a>(
        &'a self,
        config: &'a Config,
    ) -> impl Iterator<Item = (Subject, Phase, &'a [LinkPattern])> {
        config.links.redundant.iter().map(move |group| {
            (
                group_subject(group),
                self.group_phase(group, config),
                group.as_slice(),
            )
        })
    }

    /// A group has carrier while any member has it.
    pub(super) fn group_phase(&self, group: &[LinkPattern], config: &Config) -> Phase {
        let missing = config.links.expected.iter().any(|expected| {
            expected
                .name
                .as_ref()
                .is_some_and(|name| group.contains(name))
                && self.tally(expected).is_some_and(|tally| tally.present == 0)
        });
        let absent = missing.then_some(if self.is_booting() {
            Phase::Settling
        } else {
            Phase::Down
        });
        let phases: Vec<_> = self
            .members(group)
            .map(|link| link.phase)
            .chain(absent)
            .collect();
        [
            Phase::Up,
            Phase::Settling,
            Phase::Down,
            Phase::Waiting,
            Phase::Off,
        ]
        .into_iter()
        .find(|phase| phases.contains(phase))
        .unwrap_or(Phase::Unused)
    }

    /// `None` until a survey has shown which links the present config takes in.
    pub fn tally(&self, expected: &Expected) -> Option<Tally> {
        let lent = self.lent()?.iter().filter(|(pci, driver)| {
            self.ports(&(*pci).into()).all(|link| !link.is_present())
                && expected.matches("", Some(*pci), driver.as_deref())
        });
        let strangers = lent.count();
        let mut tally = Tally {
            present: strangers,
            undecided: strangers,
            ..Tally::default()
        };
        for (_, link) in self
            .iter()
            .filter(|(_, link)| link.is_present() && expected.covers(link))
        {
            tally.present += 1;
            match link.phase {
                Phase::Up => tally.up += 1,
                Phase::Down => tally.down += 1,
                _ if link.is_in_pod() || self.is_in_grace(link) => tally.undecided += 1,
                _ => {}
            }
        }
        Some(tally)
    }

    /// A count is down when too few of its links are up, and no other alert accounts for it.
    pub(super) fn count_phase(&self, expected: &Expected) -> Phase {
        let Some(tally) = self.tally(expected) else {
            return Phase::Settling;
        };
        let needed = expected.needed().min(tally.present);
        if tally.present > 0 && tally.up + tally.down >= needed {
            Phase::Up
        } else if tally.up + tally.down + tally.undecided >= needed {
            Phase::Settling
        } else {
            Phase::Down
        }
    }

    /// The watched bond that `link` is a member of.
    pub(super) fn bond_of(&self, link: &Link) -> Option<(&Subject, &Link)> {
        let bond = self.at(LinkAddress::here(link.master?))?;
        (bond.1.identity.class == LinkClass::Bond).then_some(bond)
    }

    /// Whether a bond or a group speaks for `subject`. A part that is no link, such as an RDMA
    /// port, goes with the device's links.
    pub fn is_redundant(&self, subject: &Subject, config: &Config) -> bool {
        let mut grouped = config.links.redundant.iter().flatten();
        let is_member = |link: &Link| {
            self.bond_of(link).is_some() || grouped.clone().any(|pattern| link.matches(pattern))
        };
        match self.get(subject) {
            Some(link) => is_member(link),
            None => {
                self.ports(&subject.target).any(is_member)
                    || grouped.any(|pattern| pattern.to_smolstr() == subject.target)
            }
        }
    }
}
