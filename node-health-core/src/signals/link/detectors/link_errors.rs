//! `LinkErrors`: a link that is up receives damaged frames.

use std::collections::BTreeMap;

use node_health_api::Phase;

use crate::signals::{
    link::{ErrorCounts, LinkAddress, LinkChange, LinkDetails, LinkFact, SENSOR},
    prelude::*,
};

/// A cut-through switch passes on frames that were damaged elsewhere, so a few say little of this
/// cable. Our own choice.
const CRC_ERRORS: Threshold = Threshold::count(ID, "crcErrors", 100);

/// Such a block was damaged on this very cable, and costs at least one frame. Our own choice.
const FEC_ERRORS: Threshold = Threshold::count(ID, "fecErrors", 10);

const WINDOW: Threshold = Threshold::span(ID, "window", Span::mins(10));

/// A link makes errors as it goes down and as it trains. Some drivers show them only at the next poll.
pub const RETRAINING: Span = Span::secs(20);

const ID: &str = "LinkErrors";

pub const LINK_ERRORS: &AlertKind = &AlertKind {
    id: ID,
    condition: NETWORK_LINK_PROBLEM,
    sensor: SENSOR,
    thresholds: &[CRC_ERRORS, FEC_ERRORS, WINDOW],
    fires: "as a warning, when a link that is up counts {crcErrors} CRC errors, or {fecErrors} \
            uncorrected FEC blocks, in {window}",
    clears: "{window} without reaching that limit again",
    advice: "Clean, reseat or replace the cable and the transceivers. `ethtool -S` and `ethtool -I \
             --show-fec` show the counters, and `ethtool -m` the light levels.",
    tenant_message: "A network link of this node has errors.",
    survives_reboot: false,
    // A link that damages frames still carries traffic, so no bond moves away from it.
    covered_by_redundancy: false,
};

/// It has an entry for each link that the sensor polls, which bounds it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkErrors {
    #[serde(with = "crate::model::pairs")]
    links: BTreeMap<Subject, Counters>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Counters {
    last: ErrorCounts,
    /// A rise that is read before this does not count.
    retrained_by: BootTime,
    crc: Window,
    fec: Window,
}

impl Counters {
    /// Each counter's rises, with its limit and its name.
    fn limits(&self) -> [(&Window, Threshold, &'static str); 2] {
        [
            (&self.fec, FEC_ERRORS, "uncorrected FEC blocks"),
            (&self.crc, CRC_ERRORS, "CRC errors"),
        ]
    }

    /// Returns whether a counter has risen.
    fn read(&mut self, counts: ErrorCounts, is_up: bool, now: BootTime, window: Span) -> bool {
        let last = std::mem::replace(&mut self.last, counts);
        let mut has_risen = false;
        for (rises, new, old) in [
            (&mut self.crc, counts.crc, last.crc),
            (&mut self.fec, counts.fec, last.fec),
        ] {
            // A counter falls when its driver is reloaded.
            let rise = new.zip(old).map_or(0, |(new, old)| new.saturating_sub(old));
            if rise > 0 && is_up && now >= self.retrained_by {
                rises.add(rise, now, window);
                has_risen = true;
            }
        }
        has_risen
    }
}

impl LinkErrors {
    fn on_details(&mut self, details: &LinkDetails, cx: &mut Context<'_>) {
        let (now, window) = (cx.now.boot, cx.config.span(WINDOW));
        let mut before = std::mem::take(&mut self.links);
        for (index, counts) in &details.errors {
            let Some((subject, link)) = cx.inventory.links.at(LinkAddress::here(*index)) else {
                continue;
            };
            let known = before.remove(subject).unwrap_or_default();
            let counters = self.links.entry(subject.clone()).or_insert(known);
            if !counters.read(*counts, link.phase == Phase::Up, now, window) {
                continue;
            }
            cx.add_evidence(&subject.target);
            let mut limits = counters.limits().into_iter();
            if let Some((_, limit, what)) =
                limits.find(|it| it.0.sum(now, window) >= cx.config.count(it.1))
            {
                let (title, limit) = (link.title(), cx.config.count(limit));
                let message = format!(
                    "{title} has counted {limit} or more {what} in {window}; clean, reseat or replace the cable and the transceiver"
                );
                cx.recur(LINK_ERRORS, &subject.target);
                cx.raise(
                    LINK_ERRORS,
                    subject,
                    Finding::warning(Action::Repair, message),
                );
                cx.restart_timer(subject, window);
            }
        }
    }
}

impl Detector for LinkErrors {
    fn kinds() -> &'static [&'static AlertKind] {
        &[LINK_ERRORS]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match fact {
            Fact::Link(LinkFact::Details(details)) => self.on_details(details, cx),
            // What was counted while nothing read it may have taken weeks.
            _ if matches!(fact, Fact::Started { .. }) || fact.stops(SENSOR) => {
                self.links
                    .values_mut()
                    .for_each(|it| it.last = ErrorCounts::default());
            }
            _ => {}
        }
    }

    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {
        if (change.before != change.phase || change.losses > 0)
            && let Some(counters) = self.links.get_mut(&change.subject)
        {
            counters.retrained_by = cx.now.boot + RETRAINING;
        }
        if change.phase.ends_alerts() {
            self.on_timer(&change.subject, cx);
        }
    }

    fn on_rename(&mut self, renames: &Renames) {
        rename_keys(&mut self.links, renames);
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        cx.set_timer(subject, None);
        cx.clear(LINK_ERRORS, subject);
    }

    fn on_operator_clear(&mut self, _: &str, subject: &Subject, _: &mut Context<'_>) {
        if let Some(counters) = self.links.get_mut(subject) {
            (counters.crc, counters.fec) = Default::default();
        }
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let (window, mut pending) = (config.span(WINDOW), Vec::new());
        for (subject, counters) in &self.links {
            for (rises, limit, what) in counters.limits() {
                let limit = config.count(limit);
                let why = |sum| format!("{sum} of the {limit} {what} in {window} that make {ID}");
                let why = rises.sum_below(limit, now, window).map(why);
                pending.extend(why.map(|why| (subject.target.clone(), why)));
            }
        }
        pending
    }
}
