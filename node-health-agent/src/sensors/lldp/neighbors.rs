//! Decides which frames are news, and which links send too many.

use std::collections::{BTreeMap, BTreeSet};

use node_health_api::Neighbor;
use node_health_core::{
    model::{BootTime, Span},
    signals::{link::PortInterest, lldp::frame::Announcement},
};

/// A link's frames beyond this many in `PERIOD` are dropped in the kernel. A switch sends at most five at once.
const MAX_FRAMES: u32 = 20;
const PERIOD: Span = Span::secs(10);

#[derive(Default)]
pub struct Neighbors {
    pub ports: PortInterest,
    links: BTreeMap<u32, Heard>,
}

#[derive(Default)]
struct Heard {
    frames: u32,
    period_ends: BootTime,
    reported: Option<Neighbor>,
    /// Until then, the last frame of a switch is valid.
    switch_until: BootTime,
}

impl Neighbors {
    /// Each link's next frame is news again.
    pub fn follow(&mut self, ports: PortInterest) {
        self.links.retain(|index, _| ports.0.contains_key(index));
        self.links.values_mut().for_each(|it| it.reported = None);
        self.ports = ports;
    }

    /// Counts a frame, and returns the neighbor if that is news. `frame` is `None` for a malformed one.
    pub fn hear(
        &mut self,
        index: u32,
        frame: Option<Announcement>,
        now: BootTime,
    ) -> Option<Neighbor> {
        self.ports.0.get(&index)?;
        let heard = self.links.entry(index).or_default();
        if now >= heard.period_ends {
            (heard.frames, heard.period_ends) = (0, now + PERIOD);
        }
        heard.frames = heard.frames.saturating_add(1);
        let frame =
            frame.filter(|it| heard.frames <= MAX_FRAMES && it.time_to_live != Span::default())?;
        // The NIC's own firmware, or a VF of it, may announce itself too.
        if frame.is_switch {
            heard.switch_until = now + frame.time_to_live;
        } else if now < heard.switch_until {
            return None;
        }
        (heard.reported.replace(frame.neighbor.clone()).as_ref() != Some(&frame.neighbor))
            .then_some(frame.neighbor)
    }

    fn flooded(&self, now: BootTime) -> impl Iterator<Item = (&u32, &Heard)> {
        self.links
            .iter()
            .filter(move |(_, it)| it.frames >= MAX_FRAMES && now < it.period_ends)
    }

    /// The interfaces to listen to, and when that next changes. The kernel's filter sees a frame of a
    /// bond's member as the bond's, so a flood on one member shuts out the others too.
    pub fn accepted(&self, now: BootTime) -> (Vec<u32>, Option<BootTime>) {
        let with_master = |index: &u32| {
            [Some(*index), self.ports.0[index].master]
                .into_iter()
                .flatten()
        };
        let all: BTreeSet<_> = self.ports.0.keys().flat_map(with_master).collect();
        let shut: BTreeSet<_> = self.flooded(now).flat_map(|it| with_master(it.0)).collect();
        let ends = self.flooded(now).map(|(_, it)| it.period_ends);
        (all.difference(&shut).copied().collect(), ends.min())
    }
}

#[cfg(test)]
mod tests {
    use node_health_core::signals::link::Port;

    use super::*;

    fn two_links() -> Neighbors {
        let port = |master| Port {
            name: "eth".into(),
            master,
        };
        let mut neighbors = Neighbors::default();
        neighbors.follow(PortInterest([(1, port(Some(9))), (2, port(None))].into()));
        neighbors
    }

    fn at(seconds: u64) -> BootTime {
        BootTime::default() + Span::secs(seconds)
    }

    fn frame(system: &str, seconds: u64, is_switch: bool) -> Option<Announcement> {
        let neighbor = Neighbor {
            system: system.into(),
            port: "1".into(),
        };
        Some(Announcement {
            neighbor,
            time_to_live: Span::secs(seconds),
            is_switch,
        })
    }

    #[test]
    fn a_host_replaces_a_switch_only_once_that_has_fallen_silent() {
        let mut neighbors = two_links();
        let mut is_news = |frame, time| neighbors.hear(1, frame, at(time)).is_some();
        assert!(is_news(frame("leaf", 120, true), 0) && !is_news(frame("leaf", 120, true), 30));
        assert!(!is_news(frame("02:00", 0, false), 31) && !is_news(frame("host", 120, false), 149));
        assert!(is_news(frame("host", 120, false), 150) && is_news(frame("leaf", 120, true), 151));
    }

    #[test]
    fn a_flood_shuts_its_link_out_for_the_period_and_no_other() {
        let mut neighbors = two_links();
        let flood =
            (0..1000).filter_map(|it| neighbors.hear(1, frame(&it.to_string(), 120, true), at(5)));
        assert_eq!(flood.count(), 20);
        neighbors.follow(neighbors.ports.clone());
        assert_eq!(neighbors.accepted(at(14)), (vec![2], Some(at(15))));
        assert_eq!(neighbors.accepted(at(15)), (vec![1, 2, 9], None));
        assert_eq!(
            neighbors.hear(3, frame("unwatched", 120, true), at(15)),
            None
        );
    }
}
