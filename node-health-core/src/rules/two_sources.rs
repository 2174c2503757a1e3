//! Counts events once that both a probe and the kernel log tell of.

use serde::{Deserialize, Serialize};

use crate::model::{BootTime, Span};

/// The two reports of one event come closer together than this.
const SAME_BURST: Span = Span::secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Probe,
    Log,
}

/// Either source may be absent or miss events, so in each burst the one that tells of more is right.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TwoSources {
    probe: u64,
    log: u64,
    last: BootTime,
}

impl TwoSources {
    /// Returns how many of these events are news.
    pub fn add(&mut self, source: Source, count: u64, time: BootTime) -> u64 {
        if time.since(self.last) > SAME_BURST {
            *self = Self::default();
        }
        let before = self.probe.max(self.log);
        let own = match source {
            Source::Probe => &mut self.probe,
            Source::Log => &mut self.log,
        };
        (*own, self.last) = (own.saturating_add(count), self.last.max(time));
        self.probe.max(self.log) - before
    }
}
