//! Brings the watched links in line with a survey.

use std::collections::{BTreeMap, BTreeSet};

use super::{Links, Update};
use crate::{
    detectors::{link_down::GRACE, link_flapping::WINDOW},
    facts::link::{LinkDescription, LinkState, LinkSurvey},
    ids::Subject,
    inventory::link::{Link, Presence, is_watched},
    time::BootTime,
};

/// As many as the link probe can follow.
const MAX_LINKS: usize = 4096;

impl Links {
    pub(super) fn on_survey(&mut self, survey: &LinkSurvey, cx: &mut Update<'_>) {
        let followed = self.addresses();
        let blind_since = self.blind_since.take();
        let long_gap =
            blind_since.is_some_and(|since| cx.now.since(since) > cx.config.span(WINDOW));
        // A link that is new after a gap may have been there all along, so it gets no grace of its own.
        let was_listening = blind_since.is_none();
        let (mut losses, mut taken) = (BTreeMap::new(), BTreeSet::new());
        self.unwatched.clear();
        for found in &survey.links {
            let subject = subject_of(found, &mut taken);
            let LinkState { address, name, .. } = &found.state;
            let is_new = !self.links.contains_key(&subject);
            if !is_watched(name, &found.identity, &cx.config.links) {
                self.unwatched.insert(address.index, name.clone());
                self.forget(&subject, cx);
            } else if is_new && self.links.len() >= MAX_LINKS {
                self.unwatched.insert(address.index, name.clone());
                cx.step.overflows.push("watched links");
            } else {
                // One that config has only now taken in has not appeared either.
                let appeared = was_listening && self.lent.is_some();
                let until = if appeared {
                    cx.now + cx.config.span(GRACE)
                } else {
                    self.boot_grace
                };
                let count = self.take_in(&subject, found, survey.begun, until, long_gap, cx);
                losses.insert(subject, count);
            }
        }
        for state in &survey.away {
            let Some((subject, link)) = self.at(state.address) else {
                continue;
            };
            let (subject, current) = (subject.clone(), link.heard < survey.begun);
            let count = if current {
                self.update(&subject, state, cx)
            } else {
                0
            };
            losses
                .entry(subject)
                .or_insert(if long_gap { 0 } else { count });
        }
        self.account_for_absent(survey, &losses, cx);
        self.lent = Some(survey.lent.clone());
        self.reindex(cx);

        for link in self.links.values_mut() {
            let mut singles = cx
                .config
                .links
                .expected
                .iter()
                .filter(|entry| entry.is_single());
            link.expected = singles.any(|entry| entry.covers(link));
        }
        for subject in self.links.keys().cloned().collect::<Vec<_>>() {
            self.report_link(&subject, losses.get(&subject).copied().unwrap_or(0), cx);
        }
        for (subject, count) in losses.iter().filter(|(_, count)| **count > 0) {
            self.report_sets_of(subject, *count, cx);
        }
        self.report_sets(cx);
        // Events from before the probe knew to follow a link are caught by the next survey.
        if self.addresses() != followed {
            self.request_survey(cx);
        }
    }

    /// Returns the losses that count.
    fn take_in(
        &mut self,
        subject: &Subject,
        found: &LinkDescription,
        begun: BootTime,
        grace_until: BootTime,
        long_gap: bool,
        cx: &mut Update<'_>,
    ) -> u32 {
        let LinkDescription {
            state,
            identity,
            speed,
        } = found;
        let index = self.links.get_index_of(subject).unwrap_or_else(|| {
            let link = Link::new(state.name.clone(), identity.clone());
            self.links.insert_sorted(subject.clone(), link).0
        });
        let link = &mut self.links[index];
        let in_place = link.address() == Some(state.address);
        if in_place || link.heard < begun {
            (link.name, link.identity) = (state.name.clone(), identity.clone());
        }
        if link.heard >= begun {
            return 0;
        }
        if !in_place {
            link.arrive(state, grace_until);
        } else if long_gap || link.counter_was_reset(state) {
            link.rebase(state);
        }
        let losses = self.update(subject, state, cx);
        if let Some(link) = self.links.get_mut(subject) {
            link.speed = *speed;
            if losses > 0 || link.judge(cx.now, &cx.config.links) != link.phase {
                cx.step.about.push(subject.target.clone());
            }
        }
        losses
    }

    fn account_for_absent(
        &mut self,
        survey: &LinkSurvey,
        found: &BTreeMap<Subject, u32>,
        cx: &mut Update<'_>,
    ) {
        let is_lent = |link: &Link| {
            survey
                .lent
                .iter()
                .any(|(pci, _)| link.identity.pci == Some(*pci))
        };
        let absent: Vec<_> = self
            .iter()
            .filter(|(subject, link)| !found.contains_key(subject) && link.heard < survey.begun)
            .filter_map(|(subject, link)| match link.presence {
                _ if is_lent(link) => Some((subject.clone(), Presence::Lent)),
                Presence::At(_) | Presence::Lent => Some((subject.clone(), Presence::Removed)),
                Presence::Awaited | Presence::Removed => None,
            })
            .collect();
        for (subject, presence) in absent {
            match self.links.get_mut(&subject) {
                Some(link) if link.identity.pci.is_some() => link.leave(presence),
                _ => self.forget(&subject, cx),
            }
        }
    }
}

/// A link is known by its PCI address and port, or by its name if it has none.
fn subject_of(found: &LinkDescription, taken: &mut BTreeSet<Subject>) -> Subject {
    let name = found.state.name.clone();
    let Some(pci) = found.identity.pci else {
        return Subject::whole(name);
    };
    let subject = Subject::part(pci, found.identity.port.clone());
    // Some drivers give all of a function's ports the same number.
    match taken.insert(subject.clone()) {
        true => subject,
        false => Subject::part(pci, name),
    }
}
