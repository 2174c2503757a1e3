//! One watched link, and the rules that tell a fault from routine work.
//!
//! Routine work, such as `ip link set up`, starts a [`Grace`] period. [`Link::judge`] makes
//! the link's [`Phase`] of that and of its states, and the phase is what the detectors act on. A link has one
//! grace to gain carrier, however often the work is repeated: see [`Allowance`].

use std::{mem, sync::Arc};

use node_health_api::{Neighbor, Phase, Target};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::states::{Allowance, Grace, OperState, Presence};
use crate::{
    model::{BootTime, Span},
    signals::link::{LinkAddress, LinkClass, LinkIdentity, LinkState, LinksConfig, Speed},
};

/// The grace after admin down. A move into a pod starts with admin down, which must not raise or
/// clear an alert.
const ADMIN_DOWN_PAUSE: Span = Span::secs(1);

/// If a driver resets the link for an MTU change, it does so within this time. Many never do, so a
/// later loss is a fault at once.
const LOSS_FOLLOWS: Span = Span::secs(5);

/// Netlink tells of a carrier change up to a second late.
const NETLINK_LAG: Span = Span::secs(2);

/// Enough for most messages about a link.
const MESSAGE_BYTES: usize = 128;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    /// Its name on the node. A pod may call it something else.
    pub name: SmolStr,
    pub identity: LinkIdentity,
    pub presence: Presence,
    #[serde(flatten)]
    state: OperState,
    grace: Option<Grace>,
    /// What [`Link::judge`] last said.
    pub phase: Phase,
    /// Whether it has ever had carrier, in any boot. If not, it is unused rather than broken.
    pub(super) had_carrier: bool,
    /// Whether `links.expected` names it.
    pub expected: bool,
    pub mtu: u32,
    pub speed: Option<Speed>,
    /// The index of the bond or bridge above it.
    pub(super) master: Option<u32>,
    /// Carrier losses since it has been watched, less those from routine work.
    pub counted_losses: u64,
    /// The kernel's count of carrier losses, as last seen.
    pub(super) kernel_losses: u32,
    /// The time of its newest event. An older message or survey must not overwrite what that said.
    #[serde(rename = "heard")]
    pub(super) last_event: BootTime,
    #[serde(default)]
    allowance: Option<Allowance>,
    /// It has lost its carrier by a fault, and has had none since. Only carrier ends this: not an
    /// operator's `clear`, an admin down, a driver reload or a reboot.
    #[serde(default)]
    pub failed: bool,
    /// A bond that has an address, and so is meant to be used.
    #[serde(default)]
    addressed: bool,
    /// Its name before a rename, if config selects it by that one only.
    #[serde(default)]
    pub(super) selected_as: Option<SmolStr>,
    /// Until then, a loss that is over already is taken for the effect of a setting.
    #[serde(default)]
    tuned_until: BootTime,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub neighbor: Option<Arc<Neighbor>>,
    /// The cable has been out since the neighbor was last heard, so it may lead elsewhere now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) replugged: bool,
    /// Why it has no carrier, by its driver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<SmolStr>,
}

impl Link {
    /// Call [`Link::arrive`] next.
    pub(super) fn new(name: SmolStr, identity: LinkIdentity) -> Self {
        Self {
            name,
            identity,
            presence: Presence::Awaited,
            state: OperState::NotSetUp,
            grace: None,
            phase: Phase::Unused,
            had_carrier: false,
            expected: false,
            mtu: 0,
            speed: None,
            master: None,
            counted_losses: 0,
            kernel_losses: 0,
            last_event: BootTime::default(),
            allowance: None,
            failed: false,
            addressed: false,
            selected_as: None,
            tuned_until: BootTime::default(),
            neighbor: None,
            replugged: false,
            reason: None,
        }
    }

    pub fn address(&self) -> Option<LinkAddress> {
        match self.presence {
            Presence::At(address) => Some(address),
            _ => None,
        }
    }

    pub fn is_present(&self) -> bool {
        matches!(self.presence, Presence::At(_) | Presence::Unfollowed)
    }

    pub fn is_in_pod(&self) -> bool {
        self.presence == Presence::Unfollowed || self.address().is_some_and(|at| !at.is_here())
    }

    pub fn is_admin_up(&self) -> bool {
        self.state.is_admin_up()
    }

    /// Pods and their plugins set such a link down at will, so admin down says nothing of its health.
    pub fn serves_pods(&self) -> bool {
        self.is_in_pod() || matches!(self.state, OperState::BackFromPod { .. })
    }

    /// Whether it is called so, by its name or an alternative one.
    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.identity.altnames.iter().any(|own| own == name)
    }

    /// A rename must not end a fault, so a link that has lost its carrier stays watched under any name.
    pub(super) fn is_watched(&self, config: &LinksConfig) -> bool {
        let (name, identity) = (&self.name, &self.identity);
        let is_dark = self.failed || self.had_carrier && self.state == OperState::NoCarrier;
        let before = self.selected_as.as_ref().filter(|_| is_dark);
        config.watches(name, identity)
            || before.is_some_and(|it| config.watches(it, identity))
                && !config.excludes_link(name, identity)
    }

    /// Such as `eth2 (0000:84:00.0, mlx5_core)`. It has room for the rest of a message.
    pub fn title(&self) -> String {
        let mut title = String::with_capacity(MESSAGE_BYTES) + &self.name;
        if let Some(pci) = self.identity.pci {
            title = title + " (" + &Target::from(pci);
            if let Some(driver) = &self.identity.driver {
                title = title + ", " + driver;
            }
            title.push(')');
        }
        title
    }

    /// The link is at a new address. The kernel's count of losses there is only a baseline.
    pub(super) fn arrive(
        &mut self,
        state: &LinkState,
        grace_until: BootTime,
        now: BootTime,
        grace: Span,
    ) {
        let was_set_up = self.state.was_set_up();
        self.await_carrier(grace_until);
        self.state = match (state.admin_up, self.is_in_pod(), was_set_up) {
            (true, ..) => OperState::NoCarrier,
            (false, true, _) => OperState::BackFromPod { was_set_up },
            (false, false, true) => OperState::SetDown,
            (false, false, false) => OperState::NotSetUp,
        };
        self.presence = Presence::At(state.address);
        (self.mtu, self.kernel_losses) = (state.mtu, state.carrier_losses);
        if state.admin_up {
            self.set_up(grace_until, now, grace);
        }
        self.update(state, BootTime::default(), Span::default());
    }

    /// The link has left its address.
    pub(super) fn leave(&mut self, presence: Presence) {
        // Pods may each hold a sound link for less time than it needs to train.
        if presence != Presence::Removed || self.state == OperState::Carrier {
            self.allowance = None;
        }
        (self.presence, self.state) = (presence, self.state.with_admin(false));
        (self.master, self.speed, self.grace) = (None, None, None);
        (self.addressed, self.reason) = (false, None);
    }

    pub(super) fn reboot(&mut self) {
        self.leave(Presence::Awaited);
        (self.state, self.phase) = (OperState::NotSetUp, Phase::Waiting);
        (self.last_event, self.tuned_until) = Default::default();
    }

    /// An operator says that it is meant to be without carrier.
    pub(super) fn declare_unplugged(&mut self) {
        self.had_carrier = self.phase == Phase::Up;
        self.failed |= self.addressed && !self.had_carrier;
    }

    /// Returns whether that is news. A bond is given its address before its members, so it starts a grace.
    pub(super) fn set_addressed(&mut self, addressed: bool, grace_until: BootTime) -> bool {
        let is_unused = self.phase == Phase::Unused && self.state == OperState::NoCarrier;
        if addressed && !self.addressed && is_unused {
            self.await_carrier(grace_until);
            self.allowance = Allowance::until(grace_until);
        }
        mem::replace(&mut self.addressed, addressed) != addressed
    }

    /// A setting was changed. Drivers restart their queues for that, or the whole link.
    pub(super) fn tune(&mut self, now: BootTime, grace: Span) {
        if self.is_admin_up() {
            self.tuned_until = now + NETLINK_LAG;
            self.expect_loss(now, grace);
        }
    }

    /// A user's process has turned the carrier on. If netlink has not told of its loss, the same
    /// command turned it off, as mlx5 does for any setting that reopens its channels.
    pub(super) fn on_commanded_gain(&mut self, kernel_losses: u32) {
        // The carrier of a veth is always changed by a command, on its far end.
        let is_hardware = self.identity.class == LinkClass::Physical;
        if is_hardware
            && self.state == OperState::Carrier
            && kernel_losses.checked_sub(self.kernel_losses) == Some(1)
        {
            self.kernel_losses = kernel_losses;
        }
    }

    /// Applies a netlink message, and returns the new losses that count.
    pub(super) fn update(&mut self, state: &LinkState, now: BootTime, grace: Span) -> u32 {
        match (self.is_admin_up(), state.admin_up) {
            (false, true) => self.set_up(now + grace, now, grace),
            (true, false) => {
                self.await_carrier(now + ADMIN_DOWN_PAUSE);
                if let Some(allowance) = &mut self.allowance {
                    allowance.set_down_at = Some(now);
                }
            }
            (true, true) if state.mtu != self.mtu => self.expect_loss(now, grace),
            _ => {}
        }
        (self.state, self.mtu) = (self.state.with_admin(state.admin_up), state.mtu);
        // A bond releases its members just before it sets them down.
        let released = self.master.is_some() && state.master.is_none();
        if released && !state.carrier && self.grace_end(now).is_none() {
            self.await_carrier(now + ADMIN_DOWN_PAUSE);
        }
        self.master = state.master.filter(|_| state.address.is_here());
        self.set_carrier(state.carrier, state.carrier_losses, now)
    }

    pub(super) fn is_routine_work(&self, state: &LinkState) -> bool {
        state.admin_up != self.is_admin_up() || state.mtu != self.mtu
    }

    /// Returns the new losses that count. They come from the kernel's counter alone, so a loss that
    /// both sensors report counts once.
    pub(super) fn set_carrier(&mut self, carrier: bool, kernel_losses: u32, now: BootTime) -> u32 {
        let losses = kernel_losses.saturating_sub(self.kernel_losses);
        self.kernel_losses += losses;
        let mut grace = self.grace.filter(|grace| grace.holds(now, self.state));
        let is_tuning = carrier && now < self.tuned_until;
        let counts = grace.is_none() && self.is_admin_up() && !is_tuning;
        let had_carrier = self.state == OperState::Carrier;
        self.state = self.state.with_carrier(carrier);
        if self.state == OperState::Carrier {
            (self.had_carrier, self.failed, self.allowance) = (true, false, None);
        } else if had_carrier && self.state == OperState::NoCarrier {
            self.allowance = Allowance::until(grace.map_or(now, |grace| grace.until));
        }
        if losses > 0 || self.state != OperState::Carrier {
            self.speed = None;
        }
        // The loss that the work was to cause has come, so carrier now ends the grace.
        if let Some(grace) = grace.as_mut().filter(|_| losses > 0) {
            grace.loss_by = grace.loss_by.min(now);
        }
        self.grace = grace.filter(|grace| grace.holds(now, self.state));
        let counted = if counts { losses } else { 0 };
        self.counted_losses = self.counted_losses.saturating_add(counted.into());
        counted
    }

    /// For a message that is older than the last carrier edge: the message, with the newer carrier.
    pub(super) fn with_known_carrier(&self, state: &LinkState) -> LinkState {
        let mut state = state.clone();
        if self.is_admin_up() {
            state.carrier = self.state == OperState::Carrier;
        }
        state
    }

    /// Starts a grace after work that has taken the carrier. Carrier ends it.
    fn await_carrier(&mut self, until: BootTime) {
        let loss_by = BootTime::default();
        self.state = self.state.with_carrier(false);
        self.grace = Some(Grace { until, loss_by });
    }

    /// Gives a link that was just set up the time `until`, or what is left of its earlier grace.
    fn set_up(&mut self, until: BootTime, now: BootTime, grace: Span) {
        let left = self.allowance.and_then(|it| it.resume(now, grace));
        let until = left.map_or(until, |left| left.min(until));
        self.await_carrier(until);
        self.allowance = Allowance::until(until);
    }

    /// Starts a grace after work that may or may not take the carrier in the next few seconds.
    pub(super) fn expect_loss(&mut self, now: BootTime, grace: Span) {
        let (mut until, mut loss_by) = (now + grace, now + LOSS_FOLLOWS);
        if self.state != OperState::Carrier {
            self.allowance = self.allowance.or(Allowance::until(until));
            (until, loss_by) = (self.allowance.map_or(until, |it| it.until), now);
        }
        self.grace = Some(Grace { until, loss_by });
    }

    /// `None` if no grace is running.
    pub(super) fn grace_end(&self, now: BootTime) -> Option<BootTime> {
        Some(self.grace?.until).filter(|until| now < *until)
    }

    /// Judges the link again, and returns its phase before.
    pub(super) fn review(&mut self, now: BootTime, config: &LinksConfig) -> Phase {
        let phase = self.judge(now, config);
        self.failed |= phase == Phase::Down && self.had_carrier && self.is_admin_up();
        mem::replace(&mut self.phase, phase)
    }

    /// The link's phase. The first row that fits applies.
    pub(super) fn judge(&self, now: BootTime, config: &LinksConfig) -> Phase {
        // `failed` without `had_carrier` means that an operator has declared it unplugged.
        let is_used = self.had_carrier || self.expected || self.addressed && !self.failed;
        match (self.presence, self.state) {
            (Presence::Removed, _) => Phase::Off,
            (_, OperState::Carrier) => Phase::Up,
            _ if !is_used => Phase::Unused,
            (Presence::Unfollowed | Presence::Awaited, _) => Phase::Waiting,
            _ if self.grace_end(now).is_some() => Phase::Settling,
            (_, OperState::NoCarrier) => Phase::Down,
            // From here on, the link is admin down.
            _ if self.serves_pods() => Phase::Waiting,
            _ if self.expected || config.admin_down_is_unhealthy => Phase::Down,
            (_, OperState::SetDown) => Phase::Off,
            _ => Phase::Waiting,
        }
    }
}
