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
                self.group_phase(group),
                group.as_slice(),
            )
        })
    }

    /// A group has carrier while any member has it.
    pub(super) fn group_phase(&self, group: &[LinkPattern]) -> Phase {
        let phases: Vec<_> = self.members(group).map(|link| link.phase).collect();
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
                _ if link.serves_pods() || self.is_in_grace(link) => tally.undecided += 1,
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

    /// Whether a bond or a group speaks for `subject`: one that would raise no alert itself does not.
    pub fn is_redundant(&self, subject: &Subject, config: &Config) -> bool {
        let groups = || config.links.redundant.iter();
        let is_member = |link: &Link| {
            let own = groups().filter(|group| group.iter().any(|pattern| link.matches(pattern)));
            let bond = self.bond_of(link).map(|(_, bond)| bond.phase);
            own.map(|group| self.group_phase(group))
                .chain(bond)
                .any(|phase| phase != Phase::Unused)
        };
        if let Some(link) = self.get(subject) {
            return is_member(link);
        }
        let names_it =
            |group: &&Vec<LinkPattern>| group.iter().any(|own| own.to_smolstr() == subject.target);
        let is_judged = |phase| matches!(phase, Phase::Up | Phase::Settling | Phase::Down);
        // Another part of a device, such as an RDMA port, goes with its links; or the link is missing.
        self.ports(&subject.target)
            .any(|link| link.is_present() && is_member(link))
            || groups()
                .filter(names_it)
                .any(|group| is_judged(self.group_phase(group)))
    }
}
