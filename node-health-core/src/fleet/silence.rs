//! Whether one node's agent is silent.
//!
//! ```text
//!            it is missing          for half the time          for the whole time
//!  Present ───────────────▶ Missing ─────────────────▶ Asked ────────────────────▶ Silent
//! ```
//!
//! An agent is missing while its pod is absent or not Ready, or, if pods are not watched, while its
//! heartbeat is overdue. It is asked for frequent heartbeats before it is called silent, so an agent
//! that runs but is not Ready keeps its conditions. Each write of the agent's starts the time again.
//!
//! Every time here is by the controller's own clock, and runs only while the API server answers.

use super::{Settings, report::NodeReport};
use crate::model::{BootTime, Moment, Span};

/// Agents write a heartbeat at least every 40 minutes.
const HEARTBEAT_OVERDUE: Span = Span(node_health_api::fleet::HEARTBEAT_OVERDUE);

/// How long an agent whose heartbeat is overdue has to answer.
const OVERDUE_PATIENCE: Span = Span::secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Or missing for too short a time to act on.
    Present,
    Asked,
    Silent,
}

#[derive(Debug)]
pub struct Silence {
    /// When the agent was seen to write, or else when the Node was first seen.
    heard_at: BootTime,
    has_written: bool,
    missing_since: Option<BootTime>,
    asked_since: Option<BootTime>,
}

impl Settings {
    fn patience(&self) -> Span {
        match self.watches_pods {
            true => self.silent_after,
            false => self.silent_after.min(OVERDUE_PATIENCE),
        }
    }

    /// The heartbeat interval that a missing agent is asked for.
    pub(super) fn heartbeat_millis(&self) -> u32 {
        let interval = self.patience().0 * 2 / 3;
        interval.as_millis().try_into().unwrap_or(u32::MAX)
    }
}

impl Silence {
    pub fn new(now: BootTime) -> Self {
        Self {
            heard_at: now,
            has_written: false,
            missing_since: None,
            asked_since: None,
        }
    }

    pub fn on_write(&mut self, now: BootTime) {
        (self.heard_at, self.has_written) = (now, true);
        self.restart();
    }

    pub fn restart(&mut self) {
        (self.missing_since, self.asked_since) = (None, None);
    }

    pub fn review(
        &mut self,
        report: &NodeReport,
        is_pod_ready: bool,
        settings: &Settings,
        now: Moment,
    ) -> Presence {
        let is_missing = match settings.watches_pods {
            true => !is_pod_ready,
            false => self.is_overdue(report, now),
        };
        // Only `False` can mislead, so a Node without one needs nothing.
        if !is_missing || report.healthy.is_empty() {
            self.restart();
            return Presence::Present;
        }
        let so_far =
            |since: &mut Option<BootTime>| now.boot.since(*since.get_or_insert(now.boot)).0;
        let (patience, missing) = (settings.patience().0, so_far(&mut self.missing_since));
        if !report.asks_for_heartbeats() {
            self.asked_since = None;
            return if missing >= patience / 2 {
                Presence::Asked
            } else {
                Presence::Present
            };
        }
        // The request may have waited behind those for thousands of other Nodes.
        match so_far(&mut self.asked_since) >= patience / 4 && missing >= patience {
            true => Presence::Silent,
            false => Presence::Asked,
        }
    }

    /// The time on the Node is by the node's clock, so it counts only until we see a write ourselves.
    fn is_overdue(&self, report: &NodeReport, now: Moment) -> bool {
        let age = report
            .heartbeat
            .filter(|_| !self.has_written)
            .map(|at| now.wall.duration_since(at));
        let is_old =
            age.is_some_and(|age| age.is_positive() && age.unsigned_abs() >= HEARTBEAT_OVERDUE.0);
        is_old || now.boot.since(self.heard_at) >= HEARTBEAT_OVERDUE
    }
}
