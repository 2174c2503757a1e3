//! `NetdevStuck`: the kernel cannot free an interface, since a reference to it has leaked.

use std::collections::BTreeMap;

use smol_str::SmolStr;

use crate::signals::{
    kernel::{Report, TENANT_MESSAGE},
    kmsg::{LogLine, SENSOR},
    prelude::*,
};

const ID: &str = "NetdevStuck";

/// Our own choice. Sockets that are closing hold an interface for up to about two minutes.
const AFTER: Threshold = Threshold::span(ID, "after", Span::mins(5));
/// The kernel repeats the line every 10 s.
const CLEAR_AFTER: Threshold = Threshold::span(ID, "clearAfter", Span::secs(30));

/// The kernel's 10 s, and the sleep between its looks.
const LONGEST_PERIOD_SECS: u64 = 11;

/// A workload may choose the names. At this bound the waits that began first are kept.
const MAX_INTERFACES: usize = 256;

const NETDEV_STUCK: &AlertKind = &AlertKind {
    id: ID,
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[AFTER, CLEAR_AFTER],
    fires: "when `unregister_netdevice: waiting for` one interface goes on for {after}",
    clears: "{clearAfter} without that line, or a reboot",
    advice: "Network namespaces can no longer be deleted, and often not made. Drain the node and \
             reboot. The leak is a fault of the kernel or of a driver.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

/// The alert is the node's: the name is of any namespace, and may be that of a healthy link here.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NetdevStuck {
    /// The first and the last line of each interface's wait.
    waits: BTreeMap<SmolStr, (BootTime, BootTime)>,
}

impl NetdevStuck {
    fn add(&mut self, name: SmolStr, line: &LogLine, cx: &mut Context<'_>) {
        let time = line.time(cx.now.boot);
        let quiet = cx.config.span(CLEAR_AFTER);
        // Of old lines, the sensor sends the first and then one for all the others.
        let others = Span::secs(LONGEST_PERIOD_SECS.saturating_mul(line.repeats));
        let unbroken = Span(quiet.0 / 2).max(Span::secs(LONGEST_PERIOD_SECS));
        // Many pods' interfaces have one name. Until a wait is a fault, no line of it may be missing,
        // so that the short waits of several do not add up.
        let goes_on = |(first, last): &(BootTime, BootTime)| {
            let is_fault = last.since(*first) >= cx.config.span(AFTER);
            time.since(*last + others) < if is_fault { quiet } else { unbroken }
        };
        let first = self
            .waits
            .remove(&name)
            .filter(goes_on)
            .map_or(time, |it| it.0);
        if self.waits.len() >= MAX_INTERFACES {
            self.waits.retain(|_, it| goes_on(it));
        }
        match self.waits.len() < MAX_INTERFACES {
            true => drop(self.waits.insert(name, (first, time))),
            false => cx.overflow("interfaces that wait to be freed"),
        }
        cx.count("netdev-wait", "", line.count());
        cx.add_evidence(&Target::default());
        self.judge(cx);
    }

    fn going_on(&self, now: BootTime, config: &Config) -> Option<(&SmolStr, BootTime, BootTime)> {
        let waits = self.waits.iter().map(|(name, it)| (name, it.0, it.1));
        let recent = waits.filter(|it| now.since(it.2) < config.span(CLEAR_AFTER));
        recent.min_by_key(|it| it.1)
    }

    fn judge(&mut self, cx: &mut Context<'_>) {
        let (node, after) = (Subject::default(), cx.config.span(AFTER));
        let oldest = self.going_on(cx.now.boot, cx.config);
        cx.set_timer(&node, oldest.map(|it| it.2 + cx.config.span(CLEAR_AFTER)));
        match oldest {
            Some((name, first, last)) if last.since(first) >= after => {
                let message = format!(
                    "the kernel has waited for over {after} to free the interface {name}; \
                     drain the node and reboot"
                );
                cx.raise(
                    NETDEV_STUCK,
                    &node,
                    Finding::critical(Action::Reboot, message),
                );
            }
            _ => cx.clear(NETDEV_STUCK, &node),
        }
    }
}

impl Detector for NetdevStuck {
    fn kinds() -> &'static [&'static AlertKind] {
        &[NETDEV_STUCK]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        if let Some((line, Report::NetdevWaiting(name))) = LogLine::parsed(fact, Report::parse) {
            self.add(name, line, cx);
        }
    }

    /// Without the log, its silence would say nothing.
    fn on_timer(&mut self, node: &Subject, cx: &mut Context<'_>) {
        if cx.can_confirm(NETDEV_STUCK, node) {
            self.judge(cx);
        }
    }

    fn on_operator_clear(&mut self, _: &str, _: &Subject, cx: &mut Context<'_>) {
        self.judge(cx);
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let after = config.span(AFTER);
        let wait = self
            .going_on(now, config)
            .filter(|it| it.2.since(it.1) < after);
        Vec::from_iter(wait.map(|(name, first, _)| {
            let waited = now.since(first).rounded();
            let why = format!("the kernel has waited {waited} of {after} to free {name}");
            (Target::default(), why)
        }))
    }
}
