//! The watched links: follows each by its identity, through its events.

mod report;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::link::{Link, Phase, Presence, is_watched};
use crate::{
    HashMap,
    config::Config,
    detectors::link_down::GRACE,
    facts::link::{LinkAddress, LinkFact, LinkInterest, LinkState},
    ids::{PciAddress, Subject, Target},
    step::{Request, Step},
    time::BootTime,
    timers::Timers,
};

/// Virtual kinds that are watched by default, or that real ports report.
const DEFAULT_KINDS: [&str; 4] = ["bond", "team", "ipoib", "dsa"];

pub(crate) const TIMER_OWNER: &str = "links";

/// News of a link, a group or a count.
#[derive(Clone, Debug)]
pub struct LinkChange {
    pub subject: Subject,
    pub before: Phase,
    pub phase: Phase,
    /// New carrier losses that are no routine work.
    pub losses: u32,
}

/// The surroundings of one update, and what came of it.
pub(crate) struct Update<'a> {
    pub now: BootTime,
    pub config: &'a Config,
    pub timers: &'a mut Timers,
    pub step: &'a mut Step,
    pub changes: Vec<LinkChange>,
    /// Something changed that may decide whether a link is redundant.
    pub regrouped: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Links {
    /// Kept sorted. An event looks its link up several times, which a tree makes slow.
    #[serde(with = "crate::pairs")]
    links: IndexMap<Subject, Link, RandomState>,
    #[serde(with = "crate::pairs")]
    subjects: HashMap<LinkAddress, Subject>,
    /// The phases of groups and counts.
    #[serde(with = "crate::pairs")]
    sets: BTreeMap<Subject, Phase>,
    /// The other links of the last survey, whose events need no new survey.
    unwatched: BTreeMap<u32, SmolStr>,
    /// As in the last survey; `None` if there was none under the present config, or while blind.
    lent: Option<Vec<(PciAddress, Option<SmolStr>)>>,
    /// Since when events may have gone unheard.
    blind_since: Option<BootTime>,
    /// The end of the grace that follows a boot.
    boot_grace: BootTime,
    now: BootTime,
}

impl Links {
    pub fn get(&self, subject: &Subject) -> Option<&Link> {
        self.links.get(subject)
    }

    pub fn at(&self, address: LinkAddress) -> Option<(&Subject, &Link)> {
        self.links.get_key_value(self.subjects.get(&address)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Subject, &Link)> {
        self.links.iter()
    }

    /// The links of one device.
    pub fn ports<'a>(&'a self, target: &Target) -> impl Iterator<Item = &'a Link> + use<'a> {
        let target = target.clone();
        let first = self.links.partition_point(|id, _| id.target < target);
        self.links[first..]
            .iter()
            .take_while(move |(subject, _)| subject.target == target)
            .map(|(_, link)| link)
    }

    pub(super) fn lent(&self) -> Option<&[(PciAddress, Option<SmolStr>)]> {
        self.lent.as_deref()
    }

    /// Of a link, a group or a count.
    pub fn phase(&self, subject: &Subject) -> Option<Phase> {
        self.get(subject)
            .map(|link| link.phase)
            .or_else(|| self.sets.get(subject).copied())
    }

    pub(super) fn is_in_grace(&self, link: &Link) -> bool {
        link.grace_end(self.now).is_some()
    }

    /// `last` is when the engine last heard anything; `None` on the very first start.
    pub(crate) fn start(&mut self, last: Option<BootTime>, rebooted: bool, cx: &mut Update<'_>) {
        let grace = cx.config.span(GRACE);
        if rebooted {
            self.links.values_mut().for_each(Link::reboot);
            self.sets
                .values_mut()
                .for_each(|phase| *phase = Phase::Waiting);
            self.subjects.clear();
            self.blind_since = None;
            // The network may be set up long after the kernel starts, but not long after we do.
            self.boot_grace = cx.now + grace;
        } else if last.is_none() {
            self.boot_grace = BootTime::default() + grace;
        }
        self.go_blind(last.filter(|_| !rebooted).unwrap_or_default());
        self.configure(cx);
    }

    pub(crate) fn go_blind(&mut self, since: BootTime) {
        self.blind_since.get_or_insert(since);
        self.lent = None;
    }

    pub(crate) fn configure(&mut self, cx: &mut Update<'_>) {
        self.now = cx.now;
        self.lent = None;
        for subject in self.links.keys().cloned().collect::<Vec<_>>() {
            let link = &self.links[&subject];
            if !is_watched(&link.name, &link.identity, &cx.config.links) {
                self.forget(&subject, cx);
            }
        }
        self.request_survey(cx);
    }

    pub(crate) fn observe(&mut self, fact: &LinkFact, stamp: BootTime, cx: &mut Update<'_>) {
        self.now = cx.now;
        match fact {
            LinkFact::State(state) => self.on_state(state, stamp, cx),
            LinkFact::Edge {
                address,
                carrier,
                carrier_losses,
                mtu,
                commanded,
                ..
            } => {
                let Some((subject, link)) = self.find_mut(*address, cx) else {
                    return;
                };
                if !commanded && *mtu == link.mtu && stamp >= link.heard {
                    link.heard = stamp;
                    let losses = link.set_carrier(*carrier, *carrier_losses, cx.now);
                    self.report(&subject, losses, cx);
                }
            }
            LinkFact::Gone {
                address, moved_to, ..
            } => self.on_gone(*address, *moved_to, stamp, cx),
            LinkFact::Survey(survey) => self.on_survey(survey, cx),
        }
    }

    pub(crate) fn on_timer(&mut self, subject: &Subject, cx: &mut Update<'_>) {
        self.now = cx.now;
        // The carrier may have come unheard. The survey that ends the blindness judges every link.
        if self.blind_since.is_none() {
            self.report(subject, 0, cx);
            self.report_sets(cx);
        }
    }

    /// An operator says that this link is meant to be without carrier.
    pub(crate) fn forget_carrier(&mut self, subject: &Subject, cx: &mut Update<'_>) {
        self.now = cx.now;
        if let Some(link) = self.links.get_mut(subject) {
            link.had_carrier = link.phase == Phase::Up;
        }
        self.report(subject, 0, cx);
        self.report_sets(cx);
    }

    fn find_mut(&mut self, at: LinkAddress, cx: &mut Update<'_>) -> Option<(Subject, &mut Link)> {
        let subject = self.subjects.get(&at)?;
        cx.step.about.push(subject.target.clone());
        Some((subject.clone(), self.links.get_mut(subject)?))
    }

    fn on_state(&mut self, state: &LinkState, stamp: BootTime, cx: &mut Update<'_>) {
        let here = state.address.namespace.is_none();
        let Some((subject, link)) = self.find_mut(state.address, cx) else {
            if here && self.unwatched.get(&state.address.index) != Some(&state.name) {
                self.request_survey(cx);
            }
            return;
        };
        let overtaken = (stamp < link.heard).then(|| link.with_known_carrier(state));
        link.heard = link.heard.max(stamp);
        let renamed = here && link.name != state.name;
        let losses = self.update(&subject, overtaken.as_ref().unwrap_or(state), cx);
        self.report(&subject, losses, cx);
        let speed_unread = |link: &Link| link.phase == Phase::Up && link.speed.is_none();
        if renamed
            || here && wants_speeds(cx.config) && self.get(&subject).is_some_and(speed_unread)
        {
            self.request_survey(cx);
        }
    }

    /// Returns the losses that count.
    fn update(&mut self, subject: &Subject, state: &LinkState, cx: &mut Update<'_>) -> u32 {
        let grace = cx.config.span(GRACE);
        let Some(link) = self.links.get(subject) else {
            return 0;
        };
        let rebonded = link.master != state.master;
        cx.regrouped |= rebonded;
        cx.step.worth_saving = true;
        // Work on a bond's last live member takes the bond's carrier too, and is as routine.
        if (rebonded || link.is_routine_work(state))
            && let Some((bond, _)) = self
                .bond_of(link)
                .filter(|(_, bond)| bond.phase == Phase::Up)
            && !self.iter().any(|(other, peer)| {
                other != subject && peer.master == link.master && peer.phase == Phase::Up
            })
            && let Some(bond) = self.links.get_mut(&bond.clone())
        {
            bond.expect_loss(cx.now, grace);
        }
        self.links
            .get_mut(subject)
            .map_or(0, |link| link.update(state, cx.now, grace))
    }

    fn on_gone(
        &mut self,
        address: LinkAddress,
        moved_to: Option<LinkAddress>,
        stamp: BootTime,
        cx: &mut Update<'_>,
    ) {
        if address.namespace.is_none() {
            self.unwatched.remove(&address.index);
        }
        let Some((subject, link)) = self.find_mut(address, cx) else {
            return;
        };
        link.heard = link.heard.max(stamp);
        // A link that leaves a pod may be back on the node, which only a survey can tell.
        let presence = match (address.namespace, moved_to) {
            (Some(_), _) => Presence::Lent,
            (None, Some(to)) => Presence::At(to),
            (None, None) => Presence::Removed,
        };
        self.relocate(&subject, presence, cx);
        self.report_sets(cx);
        self.request_survey(cx);
    }

    fn relocate(&mut self, subject: &Subject, presence: Presence, cx: &mut Update<'_>) {
        let Some(link) = self.links.get_mut(subject) else {
            return;
        };
        if presence == Presence::Removed && link.identity.pci.is_none() {
            return self.forget(subject, cx);
        }
        link.leave(presence);
        self.reindex(cx);
        self.report(subject, 0, cx);
    }

    fn forget(&mut self, subject: &Subject, cx: &mut Update<'_>) {
        if let Some(link) = self.links.shift_remove(subject) {
            self.reindex(cx);
            cx.timers.set(TIMER_OWNER, subject, None);
            cx.ended(subject.clone(), link.phase);
        }
    }

    fn reindex(&mut self, cx: &mut Update<'_>) {
        let placed = self
            .links
            .iter()
            .filter_map(|(id, link)| Some((link.address()?, id.clone())));
        self.subjects = placed.collect();
        cx.regrouped = true;
        cx.step.changed = true;
    }

    fn addresses(&self) -> BTreeSet<LinkAddress> {
        self.subjects.keys().copied().collect()
    }

    fn request_survey(&self, cx: &mut Update<'_>) {
        let links = &cx.config.links;
        let by_driver = links
            .expected
            .iter()
            .filter(|expected| expected.name.is_none());
        let kinds = by_driver.filter_map(|expected| expected.driver.clone());
        cx.step.requests.push(Request::Link(LinkInterest {
            addresses: self.addresses(),
            prefixes: links
                .patterns()
                .filter_map(|pattern| pattern.prefix())
                .collect(),
            kinds: kinds
                .chain(DEFAULT_KINDS.map(SmolStr::new_static))
                .collect::<BTreeSet<_>>(),
            speeds: wants_speeds(cx.config),
        }));
    }
}

fn wants_speeds(config: &Config) -> bool {
    config
        .links
        .expected
        .iter()
        .any(|expected| expected.speed.is_some())
}
