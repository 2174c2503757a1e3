//! `LinkFlapping`: a link keeps losing carrier.

use std::{collections::VecDeque, mem};

use serde::{Deserialize, Serialize};

use super::{Context, Detector, Pending};
use crate::{
    HashMap,
    alerts::{Action, AlertKind, Finding, Severity, Threshold},
    config::Config,
    ids::Subject,
    inventory::{Inventory, links::LinkChange},
    pairs,
    sensor::Sensor,
    time::{BootTime, Span},
};

/// One loss is an accident and two a reseated cable. Our own choice, as are the others here.
const LOSSES: Threshold = Threshold::count(ID, "losses", 3);

pub(crate) const WINDOW: Threshold = Threshold::span(ID, "window", Span::mins(10));

/// The losses within this time of a first are one episode, as when a switch reloads.
const EPISODE: Threshold = Threshold::span(ID, "episode", Span::secs(30));

/// So many separate episodes in the window mean that the link will go on failing.
const EPISODES: Threshold = Threshold::count(ID, "episodes", 3);

/// Reports of losses that are kept for each link, unless a threshold takes more. Past that, the
/// message stops counting, so that a storm does not reword it at each loss.
const MAX_ENTRIES: u32 = 100;

pub const ID: &str = "LinkFlapping";

static LINK_FLAPPING: AlertKind = AlertKind {
    id: ID,
    sensor: Sensor::Link,
    thresholds: &[LOSSES, WINDOW, EPISODE, EPISODES],
    fires: "at {losses} carrier losses in {window}; critical from {episodes} episodes, where an \
            episode is the {episode} from a loss",
    clears: "{window} without a loss",
    advice: "Reseat or replace the cable and the transceivers, and read the switch port's log. \
             `ethtool -m` shows optical power, and `ethtool -S` the error counters.",
    tenant_message: "A network link of this node is unstable.",
    survives_reboot: false,
    covered_by_redundancy: true,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkFlapping {
    /// Only links with a loss in the window.
    #[serde(with = "crate::pairs")]
    links: HashMap<Subject, History>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct History {
    losses: VecDeque<(BootTime, u32)>,
    /// When each episode began.
    episodes: VecDeque<BootTime>,
    /// Set once the message has stopped counting: whether the episodes were critical then.
    #[serde(default)]
    worded: Option<bool>,
}

impl History {
    /// Returns whether an entry had to go.
    fn add(&mut self, count: u32, now: BootTime, config: &Config) -> bool {
        let window = config.span(WINDOW);
        let is_old = |at: BootTime| now.since(at) >= window;
        while self.losses.pop_front_if(|(at, _)| is_old(*at)).is_some() {}
        while self.episodes.pop_front_if(|at| is_old(*at)).is_some() {}
        let is_over = |began: &BootTime| now.since(*began) >= config.span(EPISODE);
        if self.episodes.back().is_none_or(is_over) {
            self.episodes.push_back(now);
            trim(&mut self.episodes, config.count(EPISODES));
        }
        self.losses.push_back((now, count));
        trim(&mut self.losses, config.count(LOSSES))
    }

    fn count(&self, now: BootTime, window: Span) -> u64 {
        let recent = self.losses.iter().filter(|(at, _)| now.since(*at) < window);
        recent.map(|(_, count)| u64::from(*count)).sum()
    }
}

fn trim<T>(entries: &mut VecDeque<T>, threshold: u32) -> bool {
    entries.len() > MAX_ENTRIES.max(threshold) as usize && entries.pop_front().is_some()
}

impl Detector for LinkFlapping {
    const KINDS: &[&AlertKind] = &[&LINK_FLAPPING];

    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {
        let subject = &change.subject;
        if change.phase.ends_alerts() {
            return self.on_timer(subject, cx);
        }
        if change.losses == 0 {
            return;
        }
        let (now, window) = (cx.now.boot, cx.config.span(WINDOW));
        let history = self.links.entry(subject.clone()).or_default();
        let uncounted = history.add(change.losses, now, cx.config);
        cx.wake_at(subject, Some(now + window));

        let critical = history.episodes.len() >= cx.config.count(EPISODES) as usize;
        let (over, count) = match uncounted {
            true => ("over ", history.losses.len() as u64),
            false => ("", history.count(now, window)),
        };
        let worded = mem::replace(&mut history.worded, uncounted.then_some(critical));
        if count < cx.config.count(LOSSES).into() || uncounted && worded == Some(critical) {
            return;
        }
        let was = cx.finding(&LINK_FLAPPING, subject);
        let severity = match critical {
            true => Severity::Critical,
            false => was.map_or(Severity::Warning, |finding| finding.severity),
        };
        let link = cx.inventory.links.get(subject);
        let title = link.map_or_else(|| subject.target.to_string(), |link| link.title());
        let message = format!(
            "{title} lost carrier {over}{count} times in {window}; reseat or replace the cable and the transceiver"
        );
        cx.raise(
            &LINK_FLAPPING,
            subject,
            Finding::new(severity, Action::Repair, message),
        );
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        if self.links.remove(subject).is_some() {
            cx.wake_at(subject, None);
            cx.clear(&LINK_FLAPPING, subject);
        }
    }

    fn on_release(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        self.on_timer(subject, cx);
    }

    /// The losses still warn, but it takes new episodes to make them critical.
    fn on_silence_end(&mut self, cx: &mut Context<'_>) {
        for (subject, history) in &mut self.links {
            if !cx.is_critical(&LINK_FLAPPING, &subject.target) {
                history.episodes.clear();
                history.worded = None;
            }
        }
        for subject in cx.subjects(&LINK_FLAPPING) {
            let softened = !cx.is_critical(&LINK_FLAPPING, &subject.target);
            if let Some(finding) = cx
                .finding(&LINK_FLAPPING, &subject)
                .filter(|_| softened)
                .cloned()
            {
                cx.raise(
                    &LINK_FLAPPING,
                    &subject,
                    Finding {
                        severity: Severity::Warning,
                        ..finding
                    },
                );
            }
        }
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let (window, needed) = (config.span(WINDOW), config.count(LOSSES));
        let counts = pairs::sorted(&self.links)
            .into_iter()
            .map(|(id, history)| (id, history.count(now, window)));
        counts
            .filter(|(_, count)| (1..needed.into()).contains(count))
            .map(|(subject, count)| {
                let why =
                    format!("{count} of the {needed} carrier losses in {window} that make {ID}");
                (subject.target.clone(), why)
            })
            .collect()
    }
}
