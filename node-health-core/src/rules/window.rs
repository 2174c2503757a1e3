//! Counts the events of a sliding window of time.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::model::{BootTime, Span};

/// Up to this many reports in the window, each is kept with its own time.
pub const EXACT_REPORTS: usize = 100;

/// Past that, a report joins the one before if they are closer than this fraction of the window.
/// So a window has at most `EXACT_REPORTS + SLICES` entries, or so.
const SLICES: u32 = 64;

/// Reports that were joined leave the window with the earliest of them, so a sum is never too high.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Window(VecDeque<(BootTime, u64)>);

impl Window {
    /// Adds a report of `count` events, and forgets those older than `span`.
    pub fn add(&mut self, count: u64, now: BootTime, span: Span) {
        self.expire(now, span);
        let is_full = self.is_approximate();
        match self.0.back_mut() {
            Some((at, sum)) if is_full && now.since(*at).0 <= span.0 / SLICES => {
                *sum = sum.saturating_add(count);
            }
            _ => self.0.push_back((now, count)),
        }
    }

    pub fn expire(&mut self, now: BootTime, span: Span) {
        let is_recent = recent(now, span);
        while self.0.pop_front_if(|(at, _)| !is_recent(*at)).is_some() {}
    }

    /// The events of the last `span`.
    pub fn sum(&self, now: BootTime, span: Span) -> u64 {
        let is_recent = recent(now, span);
        let reports = self.0.iter().filter(|(at, _)| is_recent(*at));
        reports.fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    /// All that it holds. Right after [`Window::expire`] or [`Window::add`], that is the sum, and quicker.
    pub fn total(&self) -> u64 {
        self.0
            .iter()
            .fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    /// The sum, if it is above zero and still short of `threshold`.
    pub fn sum_below(&self, threshold: u64, now: BootTime, span: Span) -> Option<u64> {
        Some(self.sum(now, span)).filter(|sum| (1..threshold).contains(sum))
    }

    /// Whether it holds more than [`EXACT_REPORTS`].
    pub fn is_approximate(&self) -> bool {
        self.0.len() > EXACT_REPORTS
    }

    pub fn last_time(&self) -> Option<BootTime> {
        self.0.back().map(|(at, _)| *at)
    }
}

/// Tells whether a time is less than `span` before `now`. It compares plain nanoseconds, because
/// making a [`Span`] of each report's age would take a division.
fn recent(now: BootTime, span: Span) -> impl Fn(BootTime) -> bool {
    let span = (BootTime(0) + span).0;
    move |at| now.0.saturating_sub(at.0) < span
}

/// Serialises a window of single events as a list of their times.
pub mod as_times {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{BootTime, EXACT_REPORTS, Window};

    pub fn serialize<S: Serializer>(window: &Window, to: S) -> Result<S::Ok, S::Error> {
        let times = |&(at, count): &_| (0..count).take(EXACT_REPORTS).map(move |_: u64| at);
        to.collect_seq(window.0.iter().flat_map(times))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Window, D::Error> {
        let times = Vec::<BootTime>::deserialize(from)?;
        Ok(Window(times.into_iter().map(|at| (at, 1)).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sum_is_exact_for_few_reports_and_for_many_at_most_one_slice_behind() {
        let (mut random, span) = (fastrand::Rng::with_seed(4), Span::secs(64));
        for (longest_pause, lag) in [(5000, 0), (600, 1), (20, 1)] {
            let (mut window, mut now) = (Window::default(), BootTime::default());
            let mut all = Vec::new();
            for _ in 0..2000 {
                now = now + Span::millis(random.u64(..longest_pause));
                all.push((now, random.u64(1..50)));
                window.add(all[all.len() - 1].1, now, span);
                let exact = |span| -> u64 {
                    let recent = all.iter().filter(|(at, _)| now.since(*at) < span);
                    recent.map(|(_, count)| count).sum()
                };
                let bounds = exact(Span::secs(64 - lag))..=exact(span);
                assert!(bounds.contains(&window.sum(now, span)));
                assert!(window.0.len() <= EXACT_REPORTS + 1 + SLICES as usize);
            }
        }
    }
}
