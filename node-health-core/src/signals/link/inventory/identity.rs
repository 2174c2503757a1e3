//! Tells which known link a surveyed one is, and forgets hardware that the machine no longer has.
//!
//! A link's subject is its PCI address and port, or else its name. Neither says which link it is:
//! links are renamed, a new card renumbers the bus, and a card is replaced in its slot. So a link is
//! recognised first, and what is known of it then moves to its present subject.

use std::collections::{BTreeMap, BTreeSet};

use super::{Link, LinkContext, Links, Presence};
use crate::{
    model::{Renames, Subject, rename_keys},
    signals::link::{LinkClass, LinkDescription, LinkSurvey},
};

impl Links {
    /// Returns the subject of each link of the survey. The entry under it, if any, is that link's.
    pub(super) fn identify(
        &mut self,
        survey: &LinkSurvey,
        cx: &mut LinkContext<'_>,
    ) -> Vec<Subject> {
        let known = self.recognise(survey);
        let kept = |(found, known): (&LinkDescription, &Option<Subject>)| {
            let same_function = |it: &Subject| self.links[it].identity.pci == found.identity.pci;
            known
                .clone()
                .filter(|it| found.identity.pci.is_some() && same_function(it))
        };
        let kept: Vec<_> = survey.links.iter().zip(&known).map(kept).collect();
        let mut taken: BTreeSet<_> = kept.iter().flatten().cloned().collect();
        let (mut subjects, mut renames) = (Vec::new(), Renames::new());
        let mut replaced = BTreeSet::new();
        for ((found, known), kept) in survey.links.iter().zip(known).zip(kept) {
            let subject = kept.unwrap_or_else(|| new_subject(found, &mut taken));
            let is_other = |old: &Link| old.last_event < survey.begun && is_replaced(old, found);
            match known {
                Some(old) if old != subject => drop(renames.insert(old, subject.clone())),
                None if self.get(&subject).is_some_and(is_other) => {
                    replaced.insert(subject.clone());
                }
                _ => {}
            }
            subjects.push(subject);
        }
        if !renames.is_empty() {
            rename_keys(&mut self.links, &renames);
            self.links.sort_keys();
            self.reindex(cx);
            cx.timers.rename(Self::TIMER_OWNER, &renames);
            cx.timers.rename(Self::NEIGHBOR_TIMER_OWNER, &renames);
            cx.renames = renames;
        }
        self.forget_all(|subject, _| replaced.contains(subject), cx);
        subjects
    }

    /// For each link of the survey, the known link that it is for certain. None is given twice.
    fn recognise(&self, survey: &LinkSurvey) -> Vec<Option<Subject>> {
        let in_place = |found: &LinkDescription| {
            let (subject, link) = self.at(found.state.address)?;
            let is_same = link.identity.pci == found.identity.pci
                && !link.identity.differs_from(&found.identity);
            is_same.then(|| subject.clone())
        };
        let mut known: Vec<_> = survey.links.iter().map(in_place).collect();
        let placed: BTreeSet<_> = known.iter().flatten().cloned().collect();
        let hardware = self.iter().filter(|(subject, link)| {
            let is_hardware = link.identity.pci.is_some() || link.identity.mac.is_some();
            is_hardware && !placed.contains(subject)
        });
        let mut elsewhere: BTreeMap<_, _> = hardware.collect();
        for is_same in [
            has_name_and_mac,
            has_place_and_mac,
            has_mac,
            has_place_and_name,
        ] {
            for (found, known) in survey.links.iter().zip(&mut known) {
                if known.is_none() && found.identity.class != LinkClass::Virtual {
                    let mut matching = elsewhere.extract_if(.., |_, link| is_same(link, found));
                    *known = matching.next().map(|(subject, _)| subject.clone());
                }
            }
        }
        known
    }

    /// Once the grace after a boot is over, drops the links of earlier boots that have not come back.
    /// A NIC that is on the bus stays, since its driver may load much later, or fail to.
    pub(super) fn forget_absent_hardware(&mut self, cx: &mut LinkContext<'_>) {
        if cx.now < self.boot_grace {
            return;
        }
        let (pci, present) = (cx.pci, self.links.values().filter(|link| link.is_present()));
        let with_links: BTreeSet<_> = present.filter_map(|link| link.identity.pci).collect();
        let may_come = |address| {
            let is_nic = pci.get(address).is_some_and(|it| it.kind.info().network);
            let is_unlisted = pci.devices().next().is_none();
            (is_nic || is_unlisted) && !with_links.contains(&address)
        };
        let is_absent = |link: &Link| {
            link.presence == Presence::Awaited && !link.identity.pci.is_some_and(may_come)
        };
        self.forget_all(|_, link| is_absent(link), cx);
    }
}

/// Whether the link that is found under a known subject is another one.
fn is_replaced(old: &Link, found: &LinkDescription) -> bool {
    let is_software = matches!(old.identity.class, LinkClass::Virtual | LinkClass::Bond);
    is_software && old.presence == Presence::Removed || old.identity.differs_from(&found.identity)
}

/// A hypervisor's NIC shares its address with its VF, but not its driver.
fn has_mac(link: &Link, found: &LinkDescription) -> bool {
    let (old, new) = (&link.identity, &found.identity);
    old.mac.is_some() && (&old.mac, &old.driver) == (&new.mac, &new.driver)
}

/// The ports of one switch chip may all have the same address.
fn has_name_and_mac(link: &Link, found: &LinkDescription) -> bool {
    has_mac(link, found) && link.name == found.state.name
}

fn has_place_and_mac(link: &Link, found: &LinkDescription) -> bool {
    has_mac(link, found) && has_place(link, found)
}

/// For the ports of a function whose driver gives them neither numbers nor permanent addresses.
fn has_place_and_name(link: &Link, found: &LinkDescription) -> bool {
    link.name == found.state.name
        && has_place(link, found)
        && !link.identity.differs_from(&found.identity)
}

fn has_place(link: &Link, found: &LinkDescription) -> bool {
    let (old, new) = (&link.identity, &found.identity);
    old.pci.is_some() && (old.pci, &old.port) == (new.pci, &new.port)
}

fn new_subject(found: &LinkDescription, taken: &mut BTreeSet<Subject>) -> Subject {
    let name = &found.state.name;
    let Some(pci) = found.identity.pci else {
        return Subject::whole(name.clone());
    };
    // Some drivers give all of a function's ports the same number.
    let mut subject = Subject::part(pci, found.identity.port.clone());
    for count in 1.. {
        if taken.insert(subject.clone()) {
            break;
        }
        subject.part = match count {
            1 => name.clone(),
            _ => format!("{name} {count}").into(),
        };
    }
    subject
}
