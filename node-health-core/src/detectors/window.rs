//! A count of recent events.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::time::{BootTime, Span};

/// Events closer together than this share of the window are one entry, which bounds the entries.
const SLICES: u32 = 64;

/// Merged events leave the window with the first of them, so a sum is never too high.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Window(VecDeque<(BootTime, u64)>);

impl Window {
    /// Returns the sum over the last `span`.
    pub fn add(&mut self, count: u64, now: BootTime, span: Span) -> u64 {
        while self
            .0
            .pop_front_if(|(at, _)| now.since(*at) >= span)
            .is_some()
        {}
        match self.0.back_mut() {
            Some((at, sum)) if now.since(*at).0 <= span.0 / SLICES => {
                *sum = sum.saturating_add(count);
            }
            _ => self.0.push_back((now, count)),
        }
        self.sum(now, span)
    }

    pub fn sum(&self, now: BootTime, span: Span) -> u64 {
        let recent = self.0.iter().filter(|(at, _)| now.since(*at) < span);
        recent.fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sum_is_never_too_high_and_at_most_one_slice_behind() {
        let (mut random, span) = (fastrand::Rng::with_seed(4), Span::secs(64));
        let (mut window, mut now, mut all) = (Window::default(), BootTime::default(), Vec::new());
        for _ in 0..1000 {
            now = now + Span::millis(random.u64(..600));
            all.push((now, random.u64(1..50)));
            let sum = window.add(all[all.len() - 1].1, now, span);
            let exact = |span| -> u64 {
                let recent = all.iter().filter(|(at, _)| now.since(*at) < span);
                recent.map(|(_, count)| count).sum()
            };
            assert!((exact(Span::secs(63))..=exact(span)).contains(&sum));
            assert!(window.0.len() <= SLICES as usize);
        }
    }
}
