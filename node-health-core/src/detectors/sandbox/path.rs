//! One path: the tally of its stuck pods, its clock, and its two alerts.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{
    Alarm, SANDBOX_FAILING, SANDBOX_WEDGED,
    rules::{FAILING_AFTER, RUNTIME},
    signatures::{Cause, Weight},
};
use crate::{
    alerts::{Action, Finding, Severity},
    config::Config,
    detectors::Context,
    ids::{Subject, Target},
    time::{BootTime, Span},
};

/// What one stuck pod adds to its path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub cause: Cause,
    /// It has been stuck for long enough to warn of, on a failure that is strong or the cluster's.
    pub overdue: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Path {
    /// The entry of `sandbox.paths` that it comes from.
    pub split: Option<SmolStr>,
    /// Stuck pods, and those of them with a run under way.
    pub pods: u32,
    pub running: u32,
    #[serde(with = "crate::pairs")]
    causes: BTreeMap<Cause, u32>,
    #[serde(with = "crate::pairs")]
    overdue: BTreeMap<Cause, u32>,
    /// Of the strong and weak pods.
    namespaces: BTreeMap<SmolStr, u32>,
    /// Since when the clock has run.
    clock: Option<BootTime>,
    last_success: Option<BootTime>,
    pub last_attempt: BootTime,
    /// The cause that each alert names, while it stands.
    failing: Option<Cause>,
    wedged: Option<Cause>,
    expired: bool,
    /// After a fresh start, a standing warning waits this long for its pods to fail again.
    held_until: BootTime,
    alarm: Alarm,
}

impl Path {
    pub fn count(&mut self, vote: &Vote, namespace: &SmolStr, change: i32) {
        tally(&mut self.causes, &vote.cause, change);
        if vote.overdue {
            tally(&mut self.overdue, &vote.cause, change);
        }
        if vote.cause.weight >= Weight::Weak {
            tally(&mut self.namespaces, namespace, change);
        }
    }

    pub fn succeed(&mut self, target: &Target, cx: &mut Context<'_>) {
        (self.last_success, self.held_until) = (Some(cx.now.boot), BootTime::default());
        self.unwedge(target, cx);
    }

    pub fn unwedge(&mut self, target: &Target, cx: &mut Context<'_>) {
        self.stop_clock();
        if self.wedged.take().is_some() {
            self.expired = false;
            cx.clear(&SANDBOX_WEDGED, &Subject::whole(target.clone()));
        }
    }

    pub fn stop_clock(&mut self) {
        self.clock = None;
    }

    /// An operator has cleared the warning. The next review raises it again if its cause stands.
    pub fn release_warning(&mut self) {
        (self.failing, self.held_until) = (None, BootTime::default());
    }

    /// Keeps only the alerts. What went unseen is not known to have been quiet.
    pub fn start_afresh(&mut self, now: BootTime, hold: Span) {
        *self = Self {
            split: self.split.take(),
            last_attempt: now,
            failing: self.failing.take(),
            wedged: self.wedged.take(),
            expired: self.expired,
            held_until: now + hold,
            ..Self::default()
        };
    }

    pub fn is_idle(&self) -> bool {
        self.pods == 0 && self.failing.is_none() && self.wedged.is_none()
    }

    /// Whether several pods are on their way to a verdict.
    pub fn is_deciding(&self) -> bool {
        self.clock.is_some() && self.wedged.is_none() && self.pods > 1
    }

    pub fn ring(&mut self) {
        self.alarm = Alarm::default();
    }

    fn weighing(&self, least: Weight) -> u32 {
        let heavy = self.causes.iter().filter(|(c, _)| c.weight >= least);
        heavy.map(|(_, count)| count).sum()
    }

    fn blames_node(&self, config: &Config) -> bool {
        let floor = config.sandbox.min_pods;
        self.weighing(Weight::Strong) >= floor
            || self.namespaces.len() >= 2 && self.weighing(Weight::Weak) >= floor
    }

    /// Brings the clock, the alerts and the timer in line with the tally.
    pub fn review(&mut self, target: &Target, cx: &mut Context<'_>) {
        let (now, config) = (cx.now.boot, cx.config);
        let runs = self.blames_node(config) && cx.node_ready != Some(false);
        self.clock = runs.then(|| self.clock.unwrap_or(now));
        let warn_at = self.clock.map(|since| since + config.span(FAILING_AFTER));
        let wedge_at = self.clock.map(|since| since + config.sandbox.window);
        let expire_at = (config.sandbox.expire_after)
            .filter(|_| self.running == 0)
            .map(|quiet| self.last_attempt + quiet);
        let come = |time: Option<BootTime>| time.is_some_and(|time| time <= now);
        let subject = || Subject::whole(target.clone());

        let failing = match come(warn_at) {
            true => leader(&self.causes),
            false => leader(&self.overdue),
        };
        if failing.is_some() {
            self.held_until = BootTime::default();
        }
        if failing != self.failing.as_ref() && now >= self.held_until {
            self.failing = failing.cloned();
            match failing {
                Some(cause) => cx.raise(&SANDBOX_FAILING, &subject(), warning(target, cause)),
                None => cx.clear(&SANDBOX_FAILING, &subject()),
            }
        }

        // Once in doubt, it takes the node's own failures to make it certain again.
        let expired = come(expire_at)
            || self.expired && self.clock.is_none() && config.sandbox.expire_after.is_some();
        // A signature that is heard late may call for another action than the guess did.
        let named = |cause: &Cause| cause.weight == Weight::Strong && !cause.excerpt.is_empty();
        let newly = match &self.wedged {
            None => come(wedge_at),
            Some(cause) => !named(cause) && leader(&self.causes).is_some_and(named),
        };
        if newly {
            self.wedged = leader(&self.causes).cloned();
        }
        if let Some(cause) = &self.wedged
            && (newly || expired != self.expired)
        {
            self.expired = expired;
            let finding = wedge(target, cause, expired, config);
            cx.raise(&SANDBOX_WEDGED, &subject(), finding);
        }

        let held = self.failing.as_ref().map(|_| self.held_until);
        let verdict = self.wedged.as_ref().map_or(wedge_at, |_| expire_at);
        self.alarm.set([warn_at, held, verdict], subject, cx);
    }

    /// Why it is not yet wedged, if any pod has failed on it.
    pub fn pending(&self, now: BootTime, config: &Config) -> Option<String> {
        let cause = leader(&self.causes).filter(|_| self.wedged.is_none())?;
        let (window, floor) = (config.sandbox.window, config.sandbox.min_pods);
        let (counted, strong) = (self.weighing(Weight::Weak), self.weighing(Weight::Strong));
        let state = match self.clock {
            Some(since) => {
                let run = now.since(since).rounded();
                format!("{counted} of {floor} pods stuck, for {run} of {window}")
            }
            None if self.blames_node(config) => {
                format!("{counted} of {floor} pods stuck, but the Node is not Ready")
            }
            None if strong > 0 => format!("{strong} of {floor} pods stuck"),
            None if counted > 0 => format!(
                "{counted} of {floor} pods stuck, from {} of the 2 namespaces that this failure takes",
                self.namespaces.len()
            ),
            None => format!(
                "0 of {floor} pods stuck; {} failing, but not by the node's fault",
                self.weighing(Weight::Ignored)
            ),
        };
        let success = match self.last_success.map(|at| now.since(at).0.as_secs()) {
            Some(seconds @ ..60) => format!("last success {seconds}s ago"),
            Some(seconds) => {
                let minutes = Span(Duration::from_secs(seconds / 60 * 60));
                format!("last success {minutes} ago")
            }
            None => "no success seen".into(),
        };
        Some(format!("{state}; {success}; {}", describe(cause)))
    }
}

fn tally<K: Clone + Ord>(counts: &mut BTreeMap<K, u32>, key: &K, change: i32) {
    let count = counts.entry(key.clone()).or_default();
    *count = count.saturating_add_signed(change);
    if *count == 0 {
        counts.remove(key);
    }
}

/// The heaviest cause, and of those the commonest. In a tie, a signature says more than a hang.
fn leader(causes: &BTreeMap<Cause, u32>) -> Option<&Cause> {
    let best = causes
        .iter()
        .max_by_key(|(c, count)| (c.weight, **count, **c != Cause::HANG));
    best.map(|(cause, _)| cause)
}

fn describe(cause: &Cause) -> String {
    if !cause.excerpt.is_empty() {
        format!("{}: \"{}\"", cause.name, cause.excerpt)
    } else if *cause == Cause::HANG {
        "the plugin hangs".into()
    } else if *cause == Cause::RETRIES {
        "no plugin fails, yet the runtime starts each sandbox again".into()
    } else {
        "the failure matches no signature".into()
    }
}

fn advice(target: &Target, cause: &Cause) -> &'static str {
    match (cause.weight, cause.action) {
        (Weight::Cluster, _) => "the fault is the cluster's, so draining this node will not help",
        _ if target == RUNTIME => "read the container runtime's log, then restart it or reboot",
        _ if cause.name == "address-pool-empty" => "free leaked addresses or enlarge the pool",
        (_, Action::Reboot) => "restart the node's network agent, or reboot",
        (_, Action::Repair) => "the node needs repair",
        (_, Action::None) => "`node-health explain` shows the errors",
    }
}

/// It holds no count or time, since each change of a message is a write to the Node.
fn finding(severity: Severity, lead: &str, target: &Target, cause: &Cause) -> Finding {
    let message = format!("{lead} ({}); {}", describe(cause), advice(target, cause));
    Finding {
        signature: Some(cause.name.clone()),
        ..Finding::new(severity, cause.action, message)
    }
}

fn warning(target: &Target, cause: &Cause) -> Finding {
    let lead = format!("pod sandboxes are failing on {target}");
    Finding {
        action: Action::None,
        ..finding(Severity::Warning, &lead, target, cause)
    }
}

fn wedge(target: &Target, cause: &Cause, expired: bool, config: &Config) -> Finding {
    let lead = match config.sandbox.expire_after.filter(|_| expired) {
        Some(quiet) => format!("{target} was wedged, and then no pod tried it for {quiet}"),
        None => format!(
            "no pod got a network on {target} for {}",
            config.sandbox.window
        ),
    };
    let mut finding = finding(Severity::Critical, &lead, target, cause);
    finding.doubtful = expired;
    finding.message += &format!(
        ". A pod that starts on this path clears it, as does `node-health alert clear {id}` or \
         the Node annotation {}clear={id}",
        config.kubernetes.prefix(),
        id = SANDBOX_WEDGED.id,
    );
    finding
}
