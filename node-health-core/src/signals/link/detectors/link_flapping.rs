//! `LinkFlapping`: a link keeps losing carrier.

use std::mem;

use smol_str::ToSmolStr;

use crate::{
    model::{HashMap, pairs},
    rules::window::{self, EXACT_REPORTS},
    signals::{
        link::{LinkChange, SENSOR},
        prelude::*,
    },
};

/// One loss may be chance, and reseating a cable makes two. Our own choice, as are the others here.
const LOSSES: Threshold = Threshold::count(ID, "losses", 3);

pub const WINDOW: Threshold = Threshold::span(ID, "window", Span::mins(10));

/// The losses within this time of a first are one episode, as when a switch reloads.
const EPISODE: Threshold = Threshold::span(ID, "episode", Span::secs(30));

/// So many separate episodes in the window mean that the link will go on failing.
const EPISODES: Threshold = Threshold::count(ID, "episodes", 3);

const ID: &str = "LinkFlapping";

pub const LINK_FLAPPING: &AlertKind = &AlertKind {
    id: ID,
    condition: NETWORK_LINK_PROBLEM,
    sensor: SENSOR,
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
    #[serde(with = "pairs")]
    links: HashMap<Subject, History>,
    /// The window, and the end of the message that names it. Each loss makes the message again.
    #[serde(skip)]
    ending: Option<(Span, String)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct History {
    losses: Window,
    /// The start of each episode.
    #[serde(with = "window::as_times")]
    episodes: Window,
    /// Set once the message says "over 100": whether the episodes were critical then. In a storm,
    /// the message is not made again until that changes.
    #[serde(default, rename = "worded")]
    capped: Option<bool>,
}

impl History {
    fn add(&mut self, count: u32, now: BootTime, config: &Config) {
        let window = config.span(WINDOW);
        self.losses.add(count.into(), now, window);
        self.episodes.expire(now, window);
        let is_over = |began| now.since(began) >= config.span(EPISODE);
        if self.episodes.last_time().is_none_or(is_over) {
            self.episodes.add(1, now, window);
        }
    }
}

impl Detector for LinkFlapping {
    fn kinds() -> &'static [&'static AlertKind] {
        &[LINK_FLAPPING]
    }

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
        history.add(change.losses, now, cx.config);
        cx.restart_timer(subject, window);

        let critical = history.episodes.total() >= cx.config.count(EPISODES);
        let (count, needed) = (history.losses.total(), cx.config.count(LOSSES));
        // Past this the message stops counting, so that a storm does not change it at each loss.
        let cap = needed.max(EXACT_REPORTS as u64);
        let capped = (history.losses.is_approximate() && count > cap).then_some(critical);
        let unchanged = mem::replace(&mut history.capped, capped) == capped && capped.is_some();
        if count < needed || unchanged {
            return;
        }
        cx.recur(LINK_FLAPPING, &subject.target);
        let (over, count) = capped.map_or(("", count), |_| ("over ", cap));
        let severity = cx.latch(LINK_FLAPPING, subject, critical);
        let link = cx.inventory.links.get(subject);
        let title = link.map_or_else(|| subject.target.to_string(), |link| link.title());
        self.ending.take_if(|(named, _)| *named != window);
        let (_, ending) = self.ending.get_or_insert_with(|| {
            let advice = "reseat or replace the cable and the transceiver";
            (window, format!(" times in {window}; {advice}"))
        });
        let message = title + " lost carrier " + over + &count.to_smolstr() + ending;
        let finding = Finding::new(severity, Action::Repair, message);
        cx.raise(LINK_FLAPPING, subject, finding);
    }

    fn on_rename(&mut self, renames: &Renames) {
        rename_keys(&mut self.links, renames);
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        self.links.remove(subject);
        cx.set_timer(subject, None);
        cx.clear(LINK_FLAPPING, subject);
    }

    fn on_operator_clear(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        self.on_timer(subject, cx);
    }

    /// Losses within the silence still warn, but only new episodes make the alert critical.
    fn on_silence_end(&mut self, cx: &mut Context<'_>) {
        for (subject, history) in &mut self.links {
            if !cx.is_critical(LINK_FLAPPING, &subject.target) {
                (history.episodes, history.capped) = Default::default();
            }
        }
        for subject in cx.subjects(LINK_FLAPPING) {
            if !cx.is_critical(LINK_FLAPPING, &subject.target)
                && let Some(mut finding) = cx.finding(LINK_FLAPPING, &subject).cloned()
            {
                finding.severity = Severity::Warning;
                cx.raise(LINK_FLAPPING, &subject, finding);
            }
        }
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let (window, needed) = (config.span(WINDOW), config.count(LOSSES));
        let pending = |(subject, history): (&Subject, &History)| {
            let count = history.losses.sum_below(needed, now, window)?;
            let why = format!("{count} of the {needed} carrier losses in {window} that make {ID}");
            Some((subject.target.clone(), why))
        };
        pairs::sorted(&self.links)
            .into_iter()
            .filter_map(pending)
            .collect()
    }
}
