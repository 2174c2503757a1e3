//! One watched link, and the rules that tell a fault from routine work.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    config::links::{LinkPattern, LinksConfig, Speed},
    facts::link::{LinkAddress, LinkClass, LinkIdentity, LinkState},
    ids::Target,
    text::words,
    time::{BootTime, Span},
};

/// How long admin down goes unjudged: a move into a pod starts with it, and is no fault or cure.
const ADMIN_DOWN_PAUSE: Span = Span::secs(1);

/// How soon a driver that resets a link for an MTU change has done so. Many never do, and a later
/// loss must not wait out the grace.
const LOSS_FOLLOWS: Span = Span::secs(5);

words! {
    /// What a link's state means.
    Phase {
        Up = "up",
        /// It should have carrier, and has none.
        Down = "down",
        /// Routine work is under way. Standing alerts stay, and none is raised.
        Settling = "settling",
        /// The same, with no end in sight: it is off in a pod, or not yet set up after a reboot.
        Waiting = "waiting",
        /// Switched off or removed on purpose, which ends its alerts.
        Off = "off",
        /// It has never had carrier.
        Unused = "unused",
    }
}

impl Phase {
    pub fn ends_alerts(self) -> bool {
        matches!(self, Self::Off | Self::Unused)
    }

    pub fn is_undecided(self) -> bool {
        matches!(self, Self::Settling | Self::Waiting)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Presence {
    At(LinkAddress),
    /// In a namespace where we cannot follow it.
    Lent,
    /// Not seen since the reboot.
    Awaited,
    /// Kept so that a driver reload does not forget that the port had carrier.
    Removed,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Grace {
    until: BootTime,
    /// Until then the work's own carrier loss may still come, so carrier does not end the grace.
    loss_by: BootTime,
}

impl Grace {
    fn holds(self, now: BootTime, carrier: bool) -> bool {
        now < self.until && (!carrier || now < self.loss_by)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    /// Its name on the node, which it keeps here while a pod calls it something else.
    pub name: SmolStr,
    pub identity: LinkIdentity,
    pub presence: Presence,
    pub phase: Phase,
    pub admin_up: bool,
    pub speed: Option<Speed>,
    /// Losses that were no routine work, since the link has been watched.
    pub counted_losses: u64,
    /// Config names it in `links.expected`.
    pub expected: bool,
    pub(super) master: Option<u32>,
    pub(super) had_carrier: bool,
    /// The time of the newest event. Anything older says nothing of the present.
    pub(super) heard: BootTime,
    carrier: bool,
    pub(super) mtu: u32,
    kernel_losses: u32,
    was_up_this_boot: bool,
    /// Back from a pod, and not set up since. The kernel set it down, which is no fault or cure.
    #[serde(default)]
    returned: bool,
    grace: Option<Grace>,
}

impl Link {
    /// A link that is yet to `arrive`.
    pub(super) fn new(name: SmolStr, identity: LinkIdentity) -> Self {
        Self {
            name,
            identity,
            presence: Presence::Awaited,
            phase: Phase::Unused,
            admin_up: false,
            speed: None,
            counted_losses: 0,
            expected: false,
            master: None,
            had_carrier: false,
            heard: BootTime::default(),
            carrier: false,
            mtu: 0,
            kernel_losses: 0,
            was_up_this_boot: false,
            returned: false,
            grace: None,
        }
    }

    pub fn address(&self) -> Option<LinkAddress> {
        match self.presence {
            Presence::At(address) => Some(address),
            _ => None,
        }
    }

    pub fn is_present(&self) -> bool {
        matches!(self.presence, Presence::At(_) | Presence::Lent)
    }

    pub fn is_in_pod(&self) -> bool {
        self.presence == Presence::Lent || self.address().is_some_and(|at| at.namespace.is_some())
    }

    /// Whether being set down says nothing of it.
    pub(super) fn serves_pods(&self) -> bool {
        self.is_in_pod() || self.returned
    }

    pub fn matches(&self, pattern: &LinkPattern) -> bool {
        selects(pattern, &self.name, &self.identity)
    }

    /// Such as `eth2 (0000:84:00.0, mlx5_core)`.
    pub fn title(&self) -> String {
        match (self.identity.pci.map(Target::from), &self.identity.driver) {
            (Some(pci), Some(driver)) => [&self.name, " (", &pci, ", ", driver, ")"].concat(),
            (Some(pci), None) => [&self.name, " (", &pci, ")"].concat(),
            (None, _) => self.name.to_string(),
        }
    }

    /// Takes the link at a new address, where its counter is only a baseline.
    pub(super) fn arrive(&mut self, state: &LinkState, grace_until: BootTime) {
        self.returned = self.is_in_pod();
        self.presence = Presence::At(state.address);
        self.excuse(grace_until);
        (self.admin_up, self.mtu) = (state.admin_up, state.mtu);
        self.rebase(state);
        self.update(state, BootTime::default(), Span::default());
    }

    pub(super) fn rebase(&mut self, state: &LinkState) {
        self.kernel_losses = state.carrier_losses;
    }

    pub(super) fn counter_was_reset(&self, state: &LinkState) -> bool {
        state.carrier_losses < self.kernel_losses
    }

    /// Takes a new state, and returns the losses that count.
    pub(super) fn update(&mut self, state: &LinkState, now: BootTime, grace: Span) -> u32 {
        if self.is_routine_work(state) {
            match (self.admin_up, state.admin_up) {
                (true, true) => self.expect_loss(now, grace),
                (false, true) => self.excuse(now + grace),
                (true, false) => self.excuse(now + ADMIN_DOWN_PAUSE),
                (false, false) => {}
            }
            (self.admin_up, self.mtu) = (state.admin_up, state.mtu);
        }
        self.was_up_this_boot |= state.admin_up;
        self.returned &= !state.admin_up;
        // A bond lets go of its members just before it sets them down.
        if self.master.is_some()
            && state.master.is_none()
            && !state.carrier
            && self.grace_end(now).is_none()
        {
            self.excuse(now + ADMIN_DOWN_PAUSE);
        }
        self.master = state.master.filter(|_| state.address.namespace.is_none());
        self.set_carrier(state.carrier, state.carrier_losses, now)
    }

    pub(super) fn is_routine_work(&self, state: &LinkState) -> bool {
        state.admin_up != self.admin_up || state.mtu != self.mtu
    }

    /// Returns the losses that count. They come from the counter alone, so none counts twice.
    pub(super) fn set_carrier(&mut self, carrier: bool, kernel_losses: u32, now: BootTime) -> u32 {
        let losses = kernel_losses.saturating_sub(self.kernel_losses);
        self.kernel_losses += losses;
        let grace = self.grace.filter(|grace| grace.holds(now, self.carrier));
        self.carrier = carrier && self.admin_up;
        self.had_carrier |= self.carrier;
        if losses > 0 || !self.carrier {
            self.speed = None;
        }
        let spent = |grace: Grace| Grace {
            loss_by: grace.loss_by.min(now),
            ..grace
        };
        self.grace = grace
            .map(|grace| if losses > 0 { spent(grace) } else { grace })
            .filter(|grace| grace.holds(now, self.carrier));
        let counted = if grace.is_none() && self.admin_up {
            losses
        } else {
            0
        };
        self.counted_losses = self.counted_losses.saturating_add(counted.into());
        counted
    }

    /// The state that we hold, but for the carrier and counter of an older message.
    pub(super) fn with_known_carrier(&self, state: &LinkState) -> LinkState {
        let carrier = if self.admin_up {
            self.carrier
        } else {
            state.carrier
        };
        LinkState {
            carrier,
            ..state.clone()
        }
    }

    /// The link has until then to gain carrier.
    fn excuse(&mut self, until: BootTime) {
        self.carrier = false;
        self.grace = Some(Grace {
            until,
            loss_by: BootTime::default(),
        });
    }

    /// The same, for work that may or may not take the carrier that the link still has.
    pub(super) fn expect_loss(&mut self, now: BootTime, grace: Span) {
        let loss_by = if self.carrier {
            now + LOSS_FOLLOWS
        } else {
            now
        };
        self.grace = Some(Grace {
            until: now + grace,
            loss_by,
        });
    }

    pub(super) fn leave(&mut self, presence: Presence) {
        self.presence = presence;
        (self.admin_up, self.carrier) = (false, false);
        (self.master, self.speed, self.grace) = (None, None, None);
    }

    pub(super) fn reboot(&mut self) {
        self.leave(Presence::Awaited);
        self.phase = Phase::Waiting;
        self.heard = BootTime::default();
        self.was_up_this_boot = false;
    }

    pub(super) fn grace_end(&self, now: BootTime) -> Option<BootTime> {
        self.grace
            .map(|grace| grace.until)
            .filter(|until| now < *until)
    }

    pub(super) fn judge(&self, now: BootTime, config: &LinksConfig) -> Phase {
        match self.presence {
            Presence::Removed => Phase::Off,
            _ if self.carrier => Phase::Up,
            Presence::At(_)
                if self.grace_end(now).is_some() && (self.had_carrier || self.expected) =>
            {
                Phase::Settling
            }
            _ if !self.had_carrier && !self.expected => Phase::Unused,
            Presence::Lent | Presence::Awaited => Phase::Waiting,
            _ if self.admin_up => Phase::Down,
            _ if self.serves_pods() => Phase::Waiting,
            _ if self.expected || config.admin_down_is_unhealthy => Phase::Down,
            _ if self.was_up_this_boot => Phase::Off,
            _ => Phase::Waiting,
        }
    }
}

/// A VF's link health is its PF's, so only its own name or address selects it.
fn selects(pattern: &LinkPattern, name: &str, identity: &LinkIdentity) -> bool {
    !(pattern.is_glob() && identity.class == LinkClass::VirtualFunction)
        && pattern.matches(name, identity.pci)
}

pub(super) fn is_watched(name: &str, identity: &LinkIdentity, config: &LinksConfig) -> bool {
    let driver = identity.driver.as_deref();
    let counted = || {
        config
            .expected
            .iter()
            .any(|entry| entry.matches(name, identity.pci, driver))
    };
    !config
        .exclude
        .iter()
        .any(|pattern| pattern.matches(name, identity.pci))
        && (matches!(identity.class, LinkClass::Physical | LinkClass::Bond)
            || config
                .patterns()
                .any(|pattern| selects(pattern, name, identity))
            || identity.class == LinkClass::Virtual && counted())
}
