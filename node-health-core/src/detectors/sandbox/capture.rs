//! When to capture error text, which slows every syscall on the machine while it is on.
//!
//! Capture runs in rounds. A round lasts until each failing pod has failed once more, or should
//! have. A newly failing pod gets one at once, and the others after a rest.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::time::{BootTime, Span};

/// A rest is this many times as long as the round before it.
const REST_FACTOR: u32 = 12;

/// The kubelet retries a sandbox within 15 s.
pub const FIRST_RETRY: Span = Span::secs(20);

/// Attaching takes some milliseconds, so a silent run that ended sooner may not have been heard.
const ATTACH_TIME: Span = Span::secs(1);

/// The last round in which a pod's failure on a path was heard; 0 if in none.
pub type Round = u64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Capture {
    round: Round,
    /// When the present round began, and when it ends at the latest.
    open: Option<(BootTime, BootTime)>,
    /// Failures that may yield text, one for each pod and path, and those unheard in this round.
    failing: u32,
    unheard: u32,
    /// When the last round ended, and how long it was.
    closed: BootTime,
    lasted: Span,
    /// The longest time between two failures of a pod, since the last round began.
    slowest: Span,
    /// The last new pod. One that retries so seldom that it is forgotten is not new again.
    newest: SmolStr,
}

/// A plugin has exited with an error.
pub struct Failure<'a> {
    pub pod: &'a SmolStr,
    pub has_text: bool,
    /// How long until this pod is likely to fail again.
    pub period: Span,
    /// Cuts the rest short, while a verdict may come to stand on old text.
    pub longest_rest: Option<Span>,
}

impl Capture {
    pub fn deadline(&self) -> Option<BootTime> {
        self.open.map(|(_, deadline)| deadline)
    }

    /// `heard` is the pod's own record, and `None` before its first failure.
    pub fn note(&mut self, failure: &Failure<'_>, heard: &mut Option<Round>, now: BootTime) {
        let first = heard.is_none();
        let heard = heard.get_or_insert(0);
        let new = first && self.newest != *failure.pod;
        if first {
            self.newest = failure.pod.clone();
            self.failing = self.failing.saturating_add(1);
            self.unheard = self.unheard.saturating_add(1);
        }
        self.slowest = self.slowest.max(failure.period);
        let wait = |period: Span| now + Span(period.0.saturating_mul(3) / 2) + ATTACH_TIME;
        match &mut self.open {
            Some(_) if *heard == self.round => {}
            Some((began, _)) if failure.has_text || !first && now >= *began + ATTACH_TIME => {
                *heard = self.round;
                self.one_less(now);
            }
            Some((_, deadline)) if first => *deadline = wait(failure.period).max(*deadline),
            Some(_) => {}
            None => {
                let rest = Span(self.lasted.0.saturating_mul(REST_FACTOR));
                let rest = failure.longest_rest.map_or(rest, |most| rest.min(most));
                if new || now >= self.closed + rest {
                    self.round = self.round.saturating_add(1);
                    self.unheard = self.failing;
                    self.open = Some((now, wait(std::mem::take(&mut self.slowest))));
                }
            }
        }
    }

    /// A pod no longer fails on a path.
    pub fn forget(&mut self, heard: Option<Round>, now: BootTime) {
        if let Some(heard) = heard {
            self.failing = self.failing.saturating_sub(1);
            if heard != self.round {
                self.one_less(now);
            }
        }
    }

    pub fn close(&mut self, now: BootTime) {
        if let Some((began, _)) = self.open.take() {
            // Detaching takes time too, which counts for a pod that fails many times a second.
            (self.closed, self.lasted) = (now, now.since(began).max(Span::millis(250)));
        }
    }

    fn one_less(&mut self, now: BootTime) {
        self.unheard = self.unheard.saturating_sub(1);
        if self.unheard == 0 {
            self.close(now);
        }
    }
}
