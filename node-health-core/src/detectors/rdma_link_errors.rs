//! `RdmaLinkErrors`: an Active RDMA port's error counters rise.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smol_str::format_smolstr;

use super::{
    Context, Detector, Pending,
    rdma_port_down::{is_excluded, link_phase},
    window::Window,
};
use crate::{
    alerts::{Action, AlertKind, Finding, Severity, Threshold},
    config::Config,
    facts::{
        Fact,
        hardware::{HardwareFact, RdmaCounter, RdmaCounters, RdmaPort},
    },
    ids::Subject,
    inventory::Inventory,
    sensor::Sensor,
    time::{BootTime, Span},
};

/// Over 120 an hour is worse than InfiniBand's bit error rate allows. This limit, the next two and
/// their grades are those of NVIDIA's NVSentinel.
const SYMBOL_ERRORS: Threshold = Threshold::count(ID, "symbolErrors", 121);

/// Of integrity errors, and of overruns: the hardware counts one only past a limit of its own.
const INTEGRITY_ERRORS: Threshold = Threshold::count(ID, "integrityErrors", 1);

/// Over 5 in a minute.
const RECOVERIES: Threshold = Threshold::count(ID, "recoveries", 6);
const RECOVERY_WINDOW: Span = Span::mins(1);

const WINDOW: Threshold = Threshold::span(ID, "window", Span::mins(60));

/// As for `LinkFlapping`. A reading, which comes every 30 s, stands for an episode.
const LOSSES: Threshold = Threshold::count(ID, "losses", 3);
const LOSS_WINDOW: Threshold = Threshold::span(ID, "lossWindow", Span::mins(10));

const MAX_PORTS: usize = 1024;

const ID: &str = "RdmaLinkErrors";

static RDMA_LINK_ERRORS: AlertKind = AlertKind {
    id: ID,
    sensor: Sensor::Rdma,
    thresholds: &[
        SYMBOL_ERRORS,
        INTEGRITY_ERRORS,
        RECOVERIES,
        WINDOW,
        LOSSES,
        LOSS_WINDOW,
    ],
    fires: "critical at {symbolErrors} symbol errors, or {integrityErrors} integrity or overrun \
            error, in {window}; a warning at {recoveries} link recoveries in a minute, or {losses} \
            link losses in {lossWindow}, which are critical if they come in separate episodes",
    clears: "{window} below the limit; {lossWindow} for recoveries and losses",
    advice: "Clean, reseat or replace the cable and the transceivers. `mlxlink` or `perfquery` \
             shows the port's error rates.",
    tenant_message: "An RDMA link of this node has errors.",
    survives_reboot: false,
    // A link that damages packets still carries traffic, so no bond moves away from it.
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RdmaLinkErrors {
    #[serde(with = "crate::pairs")]
    ports: BTreeMap<Subject, History>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct History {
    read_at: BootTime,
    values: RdmaCounters,
    /// The port has been out of Active since that reading, or was at it.
    disturbed: bool,
    rises: BTreeMap<RdmaCounter, Window>,
    episodes: Window,
}

/// How many rises of a counter make an alert, and in what time.
fn limit(counter: RdmaCounter, config: &Config) -> (u64, Span) {
    let (needed, window) = match counter {
        RdmaCounter::Symbol => (SYMBOL_ERRORS, config.span(WINDOW)),
        RdmaCounter::Integrity | RdmaCounter::Overrun => (INTEGRITY_ERRORS, config.span(WINDOW)),
        RdmaCounter::Recovery => (RECOVERIES, RECOVERY_WINDOW),
        RdmaCounter::Downed => (LOSSES, config.span(LOSS_WINDOW)),
    };
    (config.count(needed).into(), window)
}

/// Each counter has a finding and a timer of its own.
fn part(port: &Subject, counter: RdmaCounter) -> Subject {
    Subject::part(
        port.target.clone(),
        format_smolstr!("{} {counter}", port.part),
    )
}

impl History {
    fn read(&mut self, port: &RdmaPort, values: &RdmaCounters, cx: &mut Context<'_>) {
        let gap = cx.now.boot.since(self.read_at);
        let rise = |counter| {
            values
                .get(&counter)?
                .checked_sub(*self.values.get(&counter)?)
        };
        // A pulled cable or a switch's reload makes a burst of errors, and then all is well.
        let retrained = self.disturbed || !port.active || rise(RdmaCounter::Downed) > Some(0);
        // `LinkFlapping` counts the losses of a link that is in use.
        let has_link = || link_phase(port, cx.inventory).is_some_and(|phase| !phase.ends_alerts());
        let counts = |counter| match counter {
            RdmaCounter::Downed => !port.ethernet && !has_link(),
            _ => !retrained,
        };
        let rises: Vec<_> = (values.keys().copied())
            .filter_map(|counter| Some((counter, rise(counter).filter(|rise| *rise > 0)?)))
            .filter(|(counter, _)| counts(*counter) && gap <= limit(*counter, cx.config).1)
            .collect();
        (self.read_at, self.disturbed) = (cx.now.boot, !port.active);
        self.values.clone_from(values);
        for (counter, rise) in rises {
            self.add(port, counter, rise, cx);
        }
    }

    fn add(&mut self, port: &RdmaPort, counter: RdmaCounter, rise: u64, cx: &mut Context<'_>) {
        let (subject, now) = (part(&port.subject(), counter), cx.now.boot);
        let (needed, window) = limit(counter, cx.config);
        let sum = self
            .rises
            .entry(counter)
            .or_default()
            .add(rise, now, window);
        let critical = match counter {
            RdmaCounter::Recovery => false,
            RdmaCounter::Downed => self.episodes.add(1, now, window) >= needed,
            _ => true,
        };
        cx.about(&subject.target);
        cx.save();
        if sum < needed {
            return;
        }
        let was = cx
            .finding(&RDMA_LINK_ERRORS, &subject)
            .map(|found| found.severity);
        let severity = match critical {
            true => Severity::Critical,
            false => was.unwrap_or(Severity::Warning),
        };
        let message = format!(
            "{counter} of {} rose by {needed} or more in {window}; clean, reseat or replace the \
             cable and the transceiver",
            port.title()
        );
        cx.raise(
            &RDMA_LINK_ERRORS,
            &subject,
            Finding::new(severity, Action::Repair, message),
        );
        let quiet = match counter {
            RdmaCounter::Recovery => cx.config.span(LOSS_WINDOW),
            _ => window,
        };
        cx.wake_at(&subject, Some(now + quiet));
    }
}

impl RdmaLinkErrors {
    fn on_ports(&mut self, ports: &[RdmaPort], cx: &mut Context<'_>) {
        let present: BTreeSet<_> = ports.iter().map(RdmaPort::subject).collect();
        for subject in self.ports.keys().cloned().collect::<Vec<_>>() {
            if !present.contains(&subject) {
                self.forget(&subject, cx);
            }
        }
        for port in ports.iter().filter(|port| !port.active) {
            if let Some(history) = self.ports.get_mut(&port.subject()) {
                history.disturbed = true;
            }
        }
    }

    fn forget(&mut self, port: &Subject, cx: &mut Context<'_>) {
        if self.ports.remove(port).is_some() {
            for &counter in RdmaCounter::ALL {
                cx.clear(&RDMA_LINK_ERRORS, &part(port, counter));
            }
        }
    }
}

impl Detector for RdmaLinkErrors {
    const KINDS: &[&AlertKind] = &[&RDMA_LINK_ERRORS];

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match fact {
            Fact::Hardware(HardwareFact::RdmaPorts(ports)) => self.on_ports(ports, cx),
            Fact::Hardware(HardwareFact::RdmaCounters(port, values)) => {
                let subject = port.subject();
                if is_excluded(port, cx) {
                    return self.forget(&subject, cx);
                }
                if !self.ports.contains_key(&subject) {
                    if self.ports.len() >= MAX_PORTS {
                        return cx.overflow("RDMA ports");
                    }
                    cx.save();
                }
                self.ports
                    .entry(subject)
                    .or_default()
                    .read(port, values, cx);
            }
            _ => {}
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        // A counter at its maximum is quiet however bad the cable is.
        let (port, counter) = subject.part.split_once(' ').unwrap_or_default();
        let history = self.ports.get(&Subject::part(subject.target.clone(), port));
        let mut values = history.iter().flat_map(|history| &history.values);
        if values.any(|(own, value)| own.as_str() == counter && *value == own.maximum()) {
            cx.wake_at(subject, Some(cx.now.boot + cx.config.span(WINDOW)));
        } else {
            cx.clear(&RDMA_LINK_ERRORS, subject);
        }
    }

    fn on_release(&mut self, _: &str, subject: &Subject, _: &mut Context<'_>) {
        let port = subject.part.split(' ').next().unwrap_or_default();
        if let Some(history) = self
            .ports
            .get_mut(&Subject::part(subject.target.clone(), port))
        {
            (history.rises, history.episodes) = Default::default();
        }
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let mut pending = Vec::new();
        for (subject, history) in &self.ports {
            for (&counter, rises) in &history.rises {
                let (needed, window) = limit(counter, config);
                let sum = rises.sum(now, window);
                if (1..needed).contains(&sum) {
                    let why = format!(
                        "{counter} rose by {sum} of the {needed} in {window} that make {ID}"
                    );
                    pending.push((subject.target.clone(), why));
                }
            }
        }
        pending
    }
}
