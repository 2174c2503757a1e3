//! `ClockUnsynchronized`: the time daemon has stopped correcting the kernel's clock.

use crate::signals::{
    kernel::{KernelFact, SENSOR, TENANT_MESSAGE},
    prelude::*,
};

const ID: &str = "ClockUnsynchronized";

/// Our own choice.
const AFTER: Threshold = Threshold::span(ID, "after", Span::mins(10));

const CLOCK_UNSYNCHRONIZED: &AlertKind = &AlertKind {
    id: ID,
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[AFTER],
    fires: "when the kernel's clock was synchronised in this boot, and has not been for {after}",
    clears: "a synchronised clock",
    advice: "See `chronyc tracking` or `timedatectl timesync-status`, and whether the node can reach \
             its time servers.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Clock {
    /// Some daemons and hypervisors keep the time without ever telling the kernel.
    was_synchronized: bool,
    lost: Option<BootTime>,
}

impl Clock {
    fn judge(&self, cx: &mut Context<'_>) {
        let (node, after) = (Subject::default(), cx.config.span(AFTER));
        match self.lost {
            Some(lost) if cx.hold_until(&node, lost + after) => {
                let message = format!(
                    "the kernel's clock has not been synchronised for over {after}; \
                     check the time daemon and its servers"
                );
                cx.raise(
                    CLOCK_UNSYNCHRONIZED,
                    &node,
                    Finding::warning(Action::None, message),
                );
            }
            _ => cx.clear(CLOCK_UNSYNCHRONIZED, &node),
        }
    }
}

impl Detector for Clock {
    fn kinds() -> &'static [&'static AlertKind] {
        &[CLOCK_UNSYNCHRONIZED]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match fact {
            Fact::Kernel(KernelFact::Counters(counters)) => match counters.clock_is_synchronized {
                Some(true) if !self.was_synchronized || self.lost.is_some() => {
                    (self.was_synchronized, self.lost) = (true, None);
                    cx.save();
                }
                Some(false) if self.was_synchronized && self.lost.is_none() => {
                    self.lost = Some(cx.now.boot);
                    cx.add_evidence(&Target::default());
                    cx.save();
                }
                _ => {}
            },
            Fact::Config(_) => {}
            _ => return,
        }
        self.judge(cx);
    }

    fn on_timer(&mut self, node: &Subject, cx: &mut Context<'_>) {
        if cx.can_confirm(CLOCK_UNSYNCHRONIZED, node) {
            self.judge(cx);
        }
    }

    /// The operator has said that the clock is kept in another way.
    fn on_operator_clear(&mut self, _: &str, _: &Subject, _: &mut Context<'_>) {
        *self = Self::default();
    }
}
