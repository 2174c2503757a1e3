//! The watched links. Each is followed by its identity, through renames, moves and reboots.
//!
//! Events keep the known links up to date. A survey, which is a full listing by the sensor, finds
//! new links and corrects what events have missed. [`SurveyState`] says whether one is needed:
//!
//! ```text
//!             the agent starts, or the sensor stops
//!  EventsLost ◀─────────────────────────────────────── any state
//!      │ survey                `links` in config changes
//!      └─────────▶ Current ──────────────────────────▶ ConfigChanged
//!                     ▲                survey                │
//!                     └──────────────────────────────────────┘
//! ```
//!
//! `link.rs` judges one link, and `groups.rs` the sets of links that are judged as one. `identity.rs`
//! tells which known link a surveyed one is, and forgets those that the machine no longer has.

mod groups;
mod identity;
mod link;
mod ports;
mod report;
mod states;
mod stored;
mod survey;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use node_health_api::{Phase, Target};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

pub use self::{link::Link, states::Presence};
use super::{
    DetailsInterest, LINK_ERRORS, LinkAddress, LinkClass, LinkDetails, LinkFact, LinkInterest,
    LinkState, NicInPod, detectors::link_down::GRACE,
};
use crate::{
    model::{BootTime, HashMap, IndexMap, LinkPattern, Renames, Span, Step, Subject, pairs},
    rules::{AlertTable, Timers},
    signals::{Config, topology::PciDevices},
};

/// The kinds of virtual link that are watched by default, or that real ports have.
const DEFAULT_KINDS: [&str; 4] = ["bond", "team", "ipoib", "dsa"];

/// The least time between two surveys that only look for a new alternative name.
const NAME_RECHECK: Span = Span::secs(1);

/// What the detectors are told of a link, a group of `links.redundant`, or a count of
/// `links.expected`.
#[derive(Clone, Debug)]
pub struct LinkChange {
    pub subject: Subject,
    pub before: Phase,
    pub phase: Phase,
    /// New carrier losses, less those from routine work.
    pub losses: u32,
}

/// What the inventory can read and do during one update.
pub(crate) struct LinkContext<'a> {
    pub now: BootTime,
    pub config: &'a Config,
    pub pci: &'a PciDevices,
    /// It must be invalidated whenever a link may have become redundant, or ceased to be.
    pub alerts: &'a mut AlertTable,
    pub timers: &'a mut Timers,
    pub step: &'a mut Step,
    /// For the detectors, once the update is over.
    pub changes: SmallVec<[LinkChange; 1]>,
    /// The detectors get these before the changes.
    pub renames: Renames,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "stored::SurveyFields", into = "stored::SurveyFields")]
enum SurveyState {
    /// Events may have been missed since that time, so no link is judged by a timer.
    EventsLost { since: BootTime },
    /// The links are up to date, but the new config may watch more of them.
    #[default]
    ConfigChanged,
    /// Every watched link is known.
    Current { in_pods: Vec<NicInPod> },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Links {
    /// Sorted. Each event looks its link up several times, which would be slow in a tree.
    #[serde(with = "pairs")]
    links: IndexMap<Subject, Link>,
    #[serde(with = "pairs")]
    subjects: HashMap<LinkAddress, Subject>,
    /// The phases of groups and counts.
    #[serde(with = "pairs")]
    sets: BTreeMap<Subject, Phase>,
    /// The other links of the last survey, by index. An event of one of them needs no new survey.
    unwatched: BTreeMap<u32, SmolStr>,
    #[serde(flatten)]
    survey: SurveyState,
    /// The end of the grace that follows a boot.
    boot_grace: BootTime,
    /// The time of the last update.
    now: BootTime,
    /// Whether the last survey found more links to watch than there is room for.
    over_bound: bool,
    /// What the sensor was last asked for. It is kept so that an event costs the same with any
    /// number of links.
    #[serde(skip)]
    interest: Arc<LinkInterest>,
    #[serde(skip)]
    surveyed_at: BootTime,
    /// Where the link of the last event was in `links`. That is the one that is mostly looked up.
    #[serde(skip)]
    last_found: usize,
}

impl Links {
    /// The inventory has a timer for each link, set to the end of its grace. The timer of the empty
    /// subject is for the grace that follows a boot.
    pub(crate) const TIMER_OWNER: &str = "links";

    /// `None` for a group, a count, or a link that is not watched.
    pub fn get(&self, subject: &Subject) -> Option<&Link> {
        Some(&self.links[self.index_of(subject)?])
    }

    fn index_of(&self, subject: &Subject) -> Option<usize> {
        match self.links.get_index(self.last_found) {
            Some((last, _)) if last == subject => Some(self.last_found),
            _ => self.links.get_index_of(subject),
        }
    }

    pub fn at(&self, address: LinkAddress) -> Option<(&Subject, &Link)> {
        self.links.get_key_value(self.subjects.get(&address)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Subject, &Link)> {
        self.links.iter()
    }

    /// The links of one device.
    pub fn ports<'a>(
        &'a self,
        target: &Target,
    ) -> impl Iterator<Item = (&'a Subject, &'a Link)> + use<'a> {
        let first = self.links.partition_point(|id, _| id.target < *target);
        let end = self.links.partition_point(|id, _| id.target <= *target);
        self.links[first..end].iter()
    }

    /// The phase of a link, a group or a count.
    pub fn phase(&self, subject: &Subject) -> Option<Phase> {
        let of_link = self.get(subject).map(|link| link.phase);
        of_link.or_else(|| self.sets.get(subject).copied())
    }

    pub(crate) fn is_over_bound(&self) -> bool {
        self.over_bound
    }

    /// Every change goes through here, so that `self.now` is current.
    pub(crate) fn update(
        &mut self,
        cx: &mut LinkContext<'_>,
        change: impl FnOnce(&mut Self, &mut LinkContext<'_>),
    ) {
        self.now = cx.now;
        change(self, cx);
    }

    /// The agent has started. `stopped_at` is `None` if it has never run before.
    pub(crate) fn start(
        &mut self,
        stopped_at: Option<BootTime>,
        rebooted: bool,
        cx: &mut LinkContext<'_>,
    ) {
        let (grace, boot) = (cx.config.span(GRACE), BootTime::default());
        if rebooted {
            self.links.values_mut().for_each(Link::reboot);
            self.sets.values_mut().for_each(|it| *it = Phase::Waiting);
            self.subjects.clear();
            self.survey = SurveyState::EventsLost { since: boot };
            // The network may be set up long after the kernel starts, but not long after the agent.
            self.boot_grace = cx.now + grace;
            let due = Some(self.boot_grace);
            cx.timers.set(Self::TIMER_OWNER, &Subject::default(), due);
        } else if stopped_at.is_none() {
            self.boot_grace = boot + grace;
        }
        self.lose_events(stopped_at.unwrap_or(boot));
        self.configure(cx);
    }

    pub(crate) fn lose_events(&mut self, since: BootTime) {
        if !matches!(self.survey, SurveyState::EventsLost { .. }) {
            self.survey = SurveyState::EventsLost { since };
        }
    }

    pub(crate) fn configure(&mut self, cx: &mut LinkContext<'_>) {
        if let SurveyState::Current { .. } = self.survey {
            self.survey = SurveyState::ConfigChanged;
        }
        let config = cx.config;
        self.forget_all(|_, link| !link.is_watched(&config.links), cx);
        self.update_interest(cx);
        self.request_survey(cx);
    }

    /// `stamp` is the kernel's time of the fact, which may be earlier than `cx.now`.
    pub(crate) fn on_fact(&mut self, fact: &LinkFact, stamp: BootTime, cx: &mut LinkContext<'_>) {
        match *fact {
            LinkFact::State(ref state) => self.on_state(state, stamp, cx),
            LinkFact::Edge {
                address,
                carrier,
                carrier_losses,
                mtu,
                commanded,
                ..
            } => {
                let Some((subject, link)) = self.find_mut(address, cx) else {
                    return;
                };
                // An edge that routine work may have caused waits for netlink to tell of that work.
                if commanded && carrier {
                    link.on_commanded_gain(carrier_losses);
                } else if !commanded && mtu == link.mtu && stamp >= link.last_event {
                    link.last_event = stamp;
                    let losses = link.set_carrier(carrier, carrier_losses, cx.now);
                    self.report(&subject, losses, cx);
                }
            }
            LinkFact::Tuned { address, .. } => {
                if let Some((subject, link)) = self.find_mut(address, cx) {
                    link.tune(cx.now, cx.config.span(GRACE));
                    self.excuse_bond(&subject, cx);
                    self.report(&subject, 0, cx);
                }
            }
            LinkFact::Details(ref details) => self.on_details(details, cx),
            LinkFact::Gone {
                address, moved_to, ..
            } => self.on_gone(address, moved_to, stamp, cx),
            LinkFact::Survey(ref survey) => self.on_survey(survey, cx),
        }
    }

    /// A link's grace has ended.
    pub(crate) fn on_timer(&mut self, subject: &Subject, cx: &mut LinkContext<'_>) {
        // If events were lost, the link may have carrier by now. The next survey judges it.
        if !matches!(self.survey, SurveyState::EventsLost { .. }) {
            if *subject == Subject::default() {
                self.forget_absent_hardware(cx);
            }
            self.report(subject, 0, cx);
            self.report_sets(cx);
        }
    }

    fn on_details(&mut self, details: &LinkDetails, cx: &mut LinkContext<'_>) {
        self.take_reasons(details, cx);
        let grace_until = cx.now + cx.config.span(GRACE);
        let mut changed = Vec::new();
        for (subject, link) in &mut self.links {
            let is_listed = |at: LinkAddress| at.is_here() && details.addressed.contains(&at.index);
            if link.set_addressed(link.address().is_some_and(is_listed), grace_until) {
                cx.step.evidence_for.push(subject.target.clone());
                changed.push(subject.clone());
            }
        }
        changed.iter().for_each(|it| self.report(it, 0, cx));
    }

    /// An operator says that this link is meant to be without carrier.
    pub(crate) fn declare_unplugged(&mut self, subject: &Subject, cx: &mut LinkContext<'_>) {
        if let Some(link) = self.links.get_mut(subject) {
            link.declare_unplugged();
        }
        self.report(subject, 0, cx);
        self.report_sets(cx);
    }

    /// Also keeps the present fact as evidence for the link.
    fn find_mut(
        &mut self,
        at: LinkAddress,
        cx: &mut LinkContext<'_>,
    ) -> Option<(Subject, &mut Link)> {
        let subject = self.subjects.get(&at)?;
        cx.step.evidence_for.push(subject.target.clone());
        self.last_found = self.links.get_index_of(subject)?;
        Some((subject.clone(), &mut self.links[self.last_found]))
    }

    fn on_state(&mut self, state: &LinkState, stamp: BootTime, cx: &mut LinkContext<'_>) {
        let here = state.address.is_here();
        let may_be_named =
            self.interest.unmatched_names && cx.now >= self.surveyed_at + NAME_RECHECK;
        let Some((subject, link)) = self.find_mut(state.address, cx) else {
            let is_new = self.unwatched.get(&state.address.index) != Some(&state.name);
            if here && (is_new || may_be_named) {
                self.request_survey(cx);
            }
            return;
        };
        let corrected = (stamp < link.last_event).then(|| link.with_known_carrier(state));
        link.last_event = link.last_event.max(stamp);
        let (renamed, master_changed) = (link.name != state.name, link.master != state.master);
        let losses = self.apply_state(&subject, corrected.as_ref().unwrap_or(state), cx);
        self.report(&subject, losses, cx);
        if here && master_changed {
            self.request_ports(cx);
        }
        let lacks_speed = |link: &Link| link.phase == Phase::Up && link.speed.is_none();
        let needs_speed =
            cx.config.links.expects_speeds() && self.get(&subject).is_some_and(lacks_speed);
        if here && (renamed || needs_speed || may_be_named) {
            self.request_survey(cx);
        }
    }

    /// Returns the new losses that count.
    fn apply_state(
        &mut self,
        subject: &Subject,
        state: &LinkState,
        cx: &mut LinkContext<'_>,
    ) -> u32 {
        let grace = cx.config.span(GRACE);
        let Some(index) = self.index_of(subject) else {
            return 0;
        };
        let link = &self.links[index];
        cx.step.worth_saving = true;
        let master_changed = link.master != state.master;
        if master_changed {
            cx.alerts.invalidate();
        }
        if master_changed || link.is_routine_work(state) {
            self.excuse_bond(subject, cx);
        }
        self.links[index].update(state, cx.now, grace)
    }

    /// Routine work on a bond's last live member takes the bond's carrier too.
    fn excuse_bond(&mut self, member: &Subject, cx: &LinkContext<'_>) {
        let link = &self.links[member];
        let is_live_peer = |(other, peer): (&Subject, &Link)| {
            other != member && peer.master == link.master && peer.phase == Phase::Up
        };
        if let Some((bond, master)) = self.bond_of(link)
            && (master.identity.class, master.phase) == (LinkClass::Bond, Phase::Up)
            && !self.iter().any(is_live_peer)
            && let Some(bond) = self.links.get_mut(&bond.clone())
        {
            bond.expect_loss(cx.now, cx.config.span(GRACE));
        }
    }

    fn on_gone(
        &mut self,
        address: LinkAddress,
        moved_to: Option<LinkAddress>,
        stamp: BootTime,
        cx: &mut LinkContext<'_>,
    ) {
        if address.is_here() {
            self.unwatched.remove(&address.index);
        }
        let Some((subject, link)) = self.find_mut(address, cx) else {
            if self.over_bound {
                self.request_survey(cx);
            }
            return;
        };
        link.last_event = link.last_event.max(stamp);
        // A link that leaves a pod may be back on the node, which only a survey can tell.
        let presence = match moved_to {
            _ if !address.is_here() => Presence::Unfollowed,
            Some(to) => Presence::At(to),
            None => Presence::Removed,
        };
        if link.master.is_some() {
            cx.alerts.invalidate();
        }
        cx.invalidate_around(&subject, link);
        cx.step.changed = true;
        // The entry of a deleted link stays until the next survey, which drops all such in one pass.
        link.leave(presence);
        self.subjects.remove(&address);
        if let Presence::At(to) = presence {
            self.subjects.insert(to, subject.clone());
            self.update_interest(cx);
        }
        self.report(&subject, 0, cx);
        self.report_sets(cx);
        self.request_survey(cx);
    }

    /// Stops watching the links that are `chosen`, which ends their alerts.
    fn forget_all(&mut self, chosen: impl Fn(&Subject, &Link) -> bool, cx: &mut LinkContext<'_>) {
        let count = self.links.len();
        self.links.retain(|subject, link| {
            let goes = chosen(subject, link);
            if goes {
                cx.timers.set(Self::TIMER_OWNER, subject, None);
                cx.timers.set(Self::NEIGHBOR_TIMER_OWNER, subject, None);
                cx.report_end(subject.clone(), link.phase);
            }
            !goes
        });
        if self.links.len() < count {
            self.reindex(cx);
        }
    }

    /// Call it after links have come, gone or moved.
    fn reindex(&mut self, cx: &mut LinkContext<'_>) {
        let entry = |(subject, link): (&Subject, &Link)| Some((link.address()?, subject.clone()));
        self.subjects = self.links.iter().filter_map(entry).collect();
        cx.alerts.invalidate();
        cx.step.changed = true;
    }

    /// Returns whether the sensor must now follow other links, or poll otherwise.
    fn update_interest(&mut self, cx: &mut LinkContext<'_>) -> bool {
        let config = &cx.config.links;
        let by_driver = config.expected.iter().filter(|entry| entry.name.is_none());
        let kinds = by_driver.filter_map(|entry| entry.driver.clone());
        let present = self.links.values().filter(|link| link.is_present());
        let names = present.flat_map(|link| link.identity.altnames.iter().chain([&link.name]));
        let names: BTreeSet<_> = names.collect();
        let is_unmatched = |it: &_| matches!(it, LinkPattern::Name(name) if !names.contains(name));
        let interest = LinkInterest {
            addresses: self.subjects.keys().copied().collect(),
            prefixes: config.patterns().filter_map(LinkPattern::prefix).collect(),
            kinds: kinds.chain(DEFAULT_KINDS.map(SmolStr::from)).collect(),
            speeds: config.expects_speeds(),
            unmatched_names: config.patterns().any(is_unmatched),
        };
        let changed = interest != *self.interest;
        self.interest = Arc::new(interest);
        changed
    }

    fn request_survey(&self, cx: &mut LinkContext<'_>) {
        cx.step.requests.push(self.interest.clone());
    }

    fn request_details(&self, cx: &mut LinkContext<'_>) {
        let indexes = |class| {
            let links = self.links.values().filter(|it| it.identity.class == class);
            let addresses = links.filter_map(Link::address).filter(|at| at.is_here());
            addresses.map(|at| at.index).collect()
        };
        let ports = self.port_interest(cx);
        cx.step.requests.push(Arc::new(DetailsInterest {
            counts_errors: cx.config.detects(LINK_ERRORS),
            ports: ports.0.keys().copied().collect(),
            hardware: indexes(LinkClass::Physical),
            bonds: indexes(LinkClass::Bond),
        }));
        cx.step.requests.push(Arc::new(ports));
    }
}
