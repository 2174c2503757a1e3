//! Decides when to write to the Node. Each write wakes every Node watcher in the cluster.

use std::collections::BTreeMap;

use node_health_api::{
    Alert, AlertId, Mode, Status, Target, conditions,
    summary::{ANNOTATION, Summary},
};
use node_health_core::{
    model::{BootTime, Moment, Span},
    signals::link::LINK_FLAPPING,
};
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::{
    denied::Denied,
    election::{Election, Rank, STANDBY, Turn},
    marks::{self, Marks, Ownership},
    node::Node,
    summary,
};
use crate::hub::{AMD_WARNING, Snapshot};

/// Over half an hour, so that a quiet hour has at most two writes. Random, so that the nodes
/// of a fleet do not all write at once.
const HEARTBEAT_SECONDS: std::ops::Range<u64> = 31 * 60..40 * 60;

/// A change to wording alone is written no sooner than this after the last write.
const REWORDING_DELAY: Span = Span::secs(60);

/// The same for a change to the summary alone, such as a new warning.
const SUMMARY_DELAY: Span = Span::secs(4);

/// The controller cannot ask for heartbeats more often than this.
const FASTEST_HEARTBEAT: Span = Span::millis(500);

/// How long the Node still shows a flapping link's fault after it clears, to save a write per flap.
const FLAP_HOLD: Span = Span::secs(60);

/// Repairs of what someone else changed come at once, then ever further apart, up to this.
/// Two writers that disagree must not flood the API server.
const SLOWEST_REPAIR: Span = Span::secs(60);

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// `changed` is true for a new verdict, and false for the first write, a heartbeat, a repair, a
    /// new summary or new wording.
    Write { patch: Value, changed: bool },
    /// Until this time, if any, or until something changes.
    Wait(Option<BootTime>),
}

#[derive(Debug, Default)]
pub struct Planner {
    random: fastrand::Rng,
    ownership: Ownership,
    election: Election,
    pub denied: Denied,
    /// Set if the last write that was decided on does not carry the marks.
    side_write: Option<SideWrite>,
    /// The faults of flapping links. Each that has cleared has the time at which its hold ends.
    held: BTreeMap<(Target, AlertId), (Alert, Option<BootTime>)>,
    /// The wanted marks when the Node last agreed with them. If the Node differs while these are
    /// still wanted, another writer has changed it, and the write is a repair.
    agreed: Option<Marks>,
    writing: Option<PendingWrite>,
    last_write: Option<BootTime>,
    /// With the pause before the next repair.
    last_repair: Option<(BootTime, Span)>,
    /// When the next is due, unless the controller asks for one sooner.
    heartbeat: Option<BootTime>,
    last_heartbeat: Option<BootTime>,
}

#[derive(Debug)]
enum SideWrite {
    /// The election's question.
    Question,
    /// Only this condition, which was denied before.
    Denied(String),
}

#[derive(Debug)]
struct PendingWrite {
    marks: Marks,
    repair: bool,
    heartbeat: bool,
}

impl Planner {
    /// `id` tells this agent from another of the same Node.
    pub fn new(random: fastrand::Rng, id: SmolStr) -> Self {
        Self {
            random,
            election: Election::new(id),
            ..Self::default()
        }
    }

    /// Whether another agent runs for this Node.
    pub fn has_rival(&self, now: BootTime) -> bool {
        self.election.other_until(now).is_some()
    }

    pub fn decide(&mut self, snapshot: &Snapshot, node: &Node, now: Moment) -> Decision {
        self.side_write = None;
        if !snapshot.knows_node {
            return Decision::Wait(None);
        }
        match self.plan(snapshot, node, now) {
            Decision::Wait(until) => {
                let times = until.into_iter().chain(self.election.other_until(now.boot));
                Decision::Wait(times.min())
            }
            write => write,
        }
    }

    fn plan(&mut self, snapshot: &Snapshot, node: &Node, now: Moment) -> Decision {
        let Snapshot { status, config, .. } = snapshot;
        let prefix = config.kubernetes.prefix();
        self.ownership.amd =
            config.amd.socket.is_some() && !status.warnings.contains_key(AMD_WARNING);
        self.ownership.prefixes.insert(prefix.clone());
        self.ownership.site_conditions = marks::site_conditions(config);
        let mut present = Marks::on(node, &self.ownership);
        let active = status.mode == Mode::Active;
        let alerts = self.alerts(status, now.boot);
        let mut wanted = match active {
            true => Marks::new(status, &alerts, &prefix, self.ownership.amd, now.wall),
            false => Marks::default(),
        };
        if config.publishes_summary() {
            let key = format!("{prefix}{ANNOTATION}");
            let shown = node.annotation(&key).and_then(|it| Summary::parse(it).ok());
            let rank = Rank {
                is_active: active,
                has_fault: wanted
                    .conditions
                    .iter()
                    .any(|it| it.status == "True" && conditions::find(&it.kind).is_some()),
            };
            let standby = format!("{prefix}{STANDBY}");
            let question = node.annotation(&standby);
            match self
                .election
                .turn(node, shown.as_ref(), question, rank, now.boot)
            {
                Turn::Write => {}
                Turn::Wait(until) => return Decision::Wait(Some(until)),
                Turn::Ask => {
                    self.side_write = Some(SideWrite::Question);
                    let patch = json!({"metadata": {"annotations": {standby: self.election.id}}});
                    return Decision::Write {
                        patch,
                        changed: false,
                    };
                }
            }
            let summary = summary::encode(
                &alerts,
                &status.devices,
                config,
                &self.election.id,
                shown.as_ref(),
                now.wall,
            );
            wanted.annotations.insert(key, summary);
        }
        self.denied.set_apart(&mut wanted, &mut present, now);
        match (
            self.plan_write(snapshot, node, wanted, &present, now),
            self.denied.next(),
        ) {
            (Decision::Wait(_), Some((due, name, patch))) if due <= now.boot => {
                self.side_write = Some(SideWrite::Denied(name.clone()));
                Decision::Write {
                    patch: patch.clone(),
                    changed: false,
                }
            }
            (Decision::Wait(until), Some((due, ..))) => {
                Decision::Wait(Some(until.unwrap_or(due).min(due)))
            }
            (decision, _) => decision,
        }
    }

    /// Whether and when to turn the `present` marks into the `wanted` ones.
    fn plan_write(
        &mut self,
        snapshot: &Snapshot,
        node: &Node,
        wanted: Marks,
        present: &Marks,
        now: Moment,
    ) -> Decision {
        let Snapshot { status, config, .. } = snapshot;
        let (prefix, active) = (config.kubernetes.prefix(), status.mode == Mode::Active);
        let is_off = !active && !config.publishes_summary();
        let unchanged = matches!(&self.agreed, Some(agreed) if agreed.agrees_with(&wanted));
        // When switched off, also undo a write that got no reply: it may have taken effect.
        let changed = !unchanged || !active && self.writing.is_some();
        if is_off && !changed {
            return Decision::Wait(None);
        }

        let asked = node
            .fleet(&prefix)
            .and_then(|fleet| fleet.heartbeat(now.wall));
        let heartbeat = active.then(|| self.heartbeat_time(present, asked.map(Span), now));
        let agrees = wanted.agrees_with(present);
        let due = if agrees {
            self.agreed = Some(wanted.clone());
            self.ownership.prefixes.retain(|other| *other == prefix);
            self.last_write.map_or(now.boot, |at| at + REWORDING_DELAY)
        } else if !changed && let Some((last, pause)) = self.last_repair {
            last + pause
        } else if wanted.has_verdicts_of(present) {
            self.last_write.map_or(now.boot, |at| at + SUMMARY_DELAY)
        } else {
            now.boot
        };
        let heartbeat_due = heartbeat.is_some_and(|at| now.boot >= at);
        let with_heartbeat = heartbeat_due || active && present.conditions.is_empty();
        let patch = wanted.patch(present, now.wall, with_heartbeat);
        let next_write = patch.is_some().then_some(due);
        if let Some(patch) = patch.filter(|_| heartbeat_due || due <= now.boot) {
            let is_new_verdict =
                changed && self.agreed.is_some() && !wanted.has_verdicts_of(present);
            self.writing = Some(PendingWrite {
                marks: wanted,
                repair: !agrees && !changed,
                heartbeat: with_heartbeat,
            });
            return Decision::Write {
                patch,
                changed: is_new_verdict,
            };
        }
        let hold_ends = self.held.values().filter_map(|(_, until)| *until);
        let wake = hold_ends.chain(next_write).chain(heartbeat).min();
        Decision::Wait(wake.filter(|_| !is_off))
    }

    /// The last write that was decided on has succeeded.
    pub fn written(&mut self, now: BootTime) {
        match self.side_write.take() {
            Some(SideWrite::Question) => return self.election.asked(now),
            Some(SideWrite::Denied(name)) => return self.denied.remove(&name),
            None => {}
        }
        let Some(write) = self.writing.take() else {
            return;
        };
        (self.agreed, self.last_write) = (Some(write.marks), Some(now));
        if write.heartbeat {
            self.last_heartbeat = Some(now);
            self.heartbeat = Some(now + Span::secs(self.random.u64(HEARTBEAT_SECONDS)));
        }
        if write.repair {
            let pause = match self.last_repair {
                // The other writer has undone the last repair at once, so back off.
                Some((last, pause)) if now < last + pause + Span::secs(10) => Span(pause.0 * 2),
                _ => Span::millis(250),
            };
            self.last_repair = Some((now, pause.min(SLOWEST_REPAIR)));
        }
    }

    /// When the next heartbeat is due. The first counts from the heartbeat times on the Node, so
    /// that a restart of the agent causes no write. `asked` is the interval that the controller
    /// asks for while our pod is not Ready.
    fn heartbeat_time(&mut self, present: &Marks, asked: Option<Span>, now: Moment) -> BootTime {
        let usual = *self.heartbeat.get_or_insert_with(|| {
            let conditions = present.conditions.iter();
            let oldest = conditions.filter_map(|it| it.last_heartbeat_time).min();
            let age = oldest.map_or(0, |oldest| now.wall.duration_since(oldest).as_secs().max(0));
            let interval = self.random.u64(HEARTBEAT_SECONDS);
            now.boot + Span::secs(interval.saturating_sub(age.unsigned_abs()))
        });
        let next = |interval: Span| {
            self.last_heartbeat
                .map_or(now.boot, |at| at + interval.max(FASTEST_HEARTBEAT))
        };
        asked.map_or(usual, |interval| next(interval).min(usual))
    }

    /// The alerts that the Node is to show: the active ones, and the held faults of flapping links.
    fn alerts(&mut self, status: &Status, now: BootTime) -> Vec<Alert> {
        let is_flap = |alert: &&Alert| alert.id == LINK_FLAPPING.id && alert.is_built_in();
        let flaps = status.alerts.iter().filter(is_flap);
        let flapping: Vec<_> = flaps.map(|alert| &alert.target).collect();
        // Start each fault's hold. The loop below cancels it again if the fault is still active.
        self.held.retain(|(target, _), (_, until)| {
            flapping.contains(&target) && now < *until.get_or_insert(now + FLAP_HOLD)
        });
        let mut alerts = Vec::new();
        for mut alert in status.alerts.iter().cloned() {
            let key = (alert.target.clone(), alert.id.clone());
            let old = self.held.remove(&key);
            let is_fault =
                alert.id != LINK_FLAPPING.id && alert.withdraws_device() && alert.is_built_in();
            if is_fault && flapping.contains(&&alert.target) {
                // Keep the first start time, so that the condition's reason does not flap either.
                alert.since = old.map_or(alert.since, |(old, _)| old.since);
                self.held.insert(key, (alert, None));
            } else {
                alerts.push(alert);
            }
        }
        alerts.extend(self.held.values().map(|(alert, _)| alert.clone()));
        alerts.sort_by_key(Alert::rank);
        alerts
    }
}
