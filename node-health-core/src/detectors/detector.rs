//! What a detector is told, and what it can do.

use std::collections::BTreeMap;

use smol_str::SmolStr;

use crate::{
    alerts::{AlertKind, Board, Finding},
    config::Config,
    facts::Fact,
    ids::{Subject, Target},
    inventory::{Inventory, links::LinkChange},
    sensor::{Sensor, SensorStatus},
    step::{Request, Step},
    time::{BootTime, Moment, Span},
    timers::Timers,
};

/// A fault in the making, and why it is not yet an alert.
pub type Pending = (Target, String);

/// A detector's state is saved across restarts, and reset to its default by a reboot.
///
/// It runs even while config switches its alert off: the finding is then only hidden.
#[expect(unused_variables, reason = "the defaults ignore their arguments")]
pub trait Detector: Default {
    const KINDS: &[&AlertKind];

    /// Every fact, after the inventory has taken it in. This is the hot path.
    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {}

    /// News of a link. It may repeat what is known.
    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {}

    /// A time set with [`Context::wake_at`] has come; `cx.now` is that time.
    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {}

    /// An operator has cleared this detector's finding. Forget its cause, or raise it again if the
    /// fault is known to be still there.
    fn on_release(&mut self, id: &str, subject: &Subject, cx: &mut Context<'_>) {}

    /// A silence is ending, and the alerts that it softened are about to count in full. Drop what
    /// was only the planned work's doing.
    fn on_silence_end(&mut self, cx: &mut Context<'_>) {}

    /// For `explain`, such as "2 of 3 losses in 10m".
    fn pending(&self, now: BootTime, config: &Config, inventory: &Inventory) -> Vec<Pending> {
        Vec::new()
    }
}

pub struct Context<'a> {
    /// Its boot time never runs backwards.
    pub now: Moment,
    pub config: &'a Config,
    pub inventory: &'a Inventory,
    /// `None` if not known.
    pub node_ready: Option<bool>,
    pub(crate) sensors: &'a BTreeMap<Sensor, SensorStatus>,
    pub(crate) board: &'a mut Board,
    pub(crate) timers: &'a mut Timers,
    pub(crate) step: &'a mut Step,
    pub(crate) owner: &'static str,
}

impl Context<'_> {
    /// Raises a finding, or replaces the standing one; the alert keeps its start time.
    pub fn raise(&mut self, kind: &AlertKind, subject: &Subject, finding: Finding) {
        self.board
            .raise(SmolStr::new_static(kind.id), subject, finding);
    }

    pub fn clear(&mut self, kind: &AlertKind, subject: &Subject) {
        self.board.clear(SmolStr::new_static(kind.id), subject);
    }

    /// The standing finding, which may date from before a reboot.
    pub fn finding(&self, kind: &AlertKind, subject: &Subject) -> Option<&Finding> {
        self.board.finding(SmolStr::new_static(kind.id), subject)
    }

    /// Whether users see an alert of this kind on the target.
    pub fn shows(&self, kind: &AlertKind, target: &Target) -> bool {
        self.board
            .alert(SmolStr::new_static(kind.id), target)
            .is_some()
    }

    /// Whether that alert is critical for the node.
    pub fn is_critical(&self, kind: &AlertKind, target: &Target) -> bool {
        let alert = self.board.alert(SmolStr::new_static(kind.id), target);
        alert.is_some_and(|alert| alert.is_critical())
    }

    /// Every subject with a finding of this kind. It looks at all alerts, so it is not for each event.
    pub fn subjects(&self, kind: &AlertKind) -> Vec<Subject> {
        self.board.subjects(kind.id)
    }

    /// Sets this detector's one timer for the subject; `None` cancels it.
    pub fn wake_at(&mut self, subject: &Subject, time: Option<BootTime>) {
        // A time that has come already would fire for ever within one step.
        let soonest = BootTime(self.now.boot.0.saturating_add(1));
        self.timers
            .set(self.owner, subject, time.map(|time| time.max(soonest)));
    }

    /// For a timer that would confirm a fault. While the sensor is blind, the fault may have ended
    /// unheard: this then returns false, and sets the timer again.
    pub fn can_confirm(&mut self, kind: &AlertKind, subject: &Subject) -> bool {
        let sensor = self.sensors.get(&kind.sensor);
        let sees = sensor.is_some_and(|sensor| sensor.state.sees());
        if !sees {
            self.wake_at(subject, Some(self.now.boot + Span::secs(5)));
        }
        sees
    }

    pub fn request(&mut self, request: Request) {
        self.step.requests.push(request);
    }

    /// Files the present fact as evidence, should the target get an alert.
    pub fn about(&mut self, target: &Target) {
        if !self.step.about.contains(target) {
            self.step.about.push(target.clone());
        }
    }

    /// Asks for the state to be saved though no alert changed.
    pub fn save(&mut self) {
        self.step.worth_saving = true;
    }

    /// Reports that a bound, such as "stuck pods", kept something out.
    pub fn overflow(&mut self, bound: &'static str) {
        self.step.overflows.push(bound);
    }
}

/// Makes `Detectors`, which passes each call on to all of them, and `kinds`.
macro_rules! list {
    ($($name:ident: $type:ty,)+) => {
        #[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(crate) struct Detectors {
            $($name: $type,)+
        }

        /// Every built-in alert.
        pub fn kinds() -> impl Iterator<Item = &'static $crate::alerts::AlertKind> {
            const ALL: &[&[&$crate::alerts::AlertKind]] = &[$(<$type>::KINDS),+];
            ALL.iter().copied().flatten().copied()
        }

        impl Detectors {
            pub(crate) fn on_fact(&mut self, fact: &$crate::facts::Fact, cx: &mut Context<'_>) {
                $(cx.owner = stringify!($name);
                self.$name.on_fact(fact, cx);)+
            }

            pub(crate) fn on_link(
                &mut self,
                change: &$crate::inventory::links::LinkChange,
                cx: &mut Context<'_>,
            ) {
                $(cx.owner = stringify!($name);
                self.$name.on_link(change, cx);)+
            }

            pub(crate) fn on_timer(
                &mut self,
                owner: &str,
                subject: &$crate::ids::Subject,
                cx: &mut Context<'_>,
            ) {
                $(if owner == stringify!($name) {
                    cx.owner = stringify!($name);
                    self.$name.on_timer(subject, cx);
                })+
            }

            pub(crate) fn on_release(
                &mut self,
                id: &str,
                subject: &$crate::ids::Subject,
                cx: &mut Context<'_>,
            ) {
                $(if <$type>::KINDS.iter().any(|kind| kind.id == id) {
                    cx.owner = stringify!($name);
                    self.$name.on_release(id, subject, cx);
                })+
            }

            pub(crate) fn on_silence_end(&mut self, cx: &mut Context<'_>) {
                $(cx.owner = stringify!($name);
                self.$name.on_silence_end(cx);)+
            }

            pub(crate) fn pending(
                &self,
                now: $crate::time::BootTime,
                config: &$crate::config::Config,
                inventory: &$crate::inventory::Inventory,
            ) -> Vec<Pending> {
                [$(self.$name.pending(now, config, inventory)),+].concat()
            }
        }
    };
}
pub(super) use list;
