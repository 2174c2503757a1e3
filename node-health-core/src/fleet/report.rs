//! What the controller keeps of one Node. Its agent wrote most of it, so none of it is trusted.

use std::time::Duration;

use jiff::Timestamp;
use node_health_api::{
    Softened, Target,
    fleet::Fleet,
    summary::{Summary, Unreadable},
};
use smol_str::SmolStr;

use crate::signals::sandbox::{FAILING, WEDGED, is_secondary};

/// The paths of one node that are answered. A real node fails on two or three.
const MAX_PATHS: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct NodeReport {
    /// The Node's `resourceVersion`. A write takes effect only on that version.
    pub version: SmolStr,
    /// Its `Ready` condition is `Unknown`, so the machine may be off.
    pub is_unreachable: bool,
    /// Those of our conditions that are `False`.
    pub healthy: Vec<SmolStr>,
    /// A condition of ours has the reason `AgentSilent`.
    pub is_marked_silent: bool,
    /// The latest heartbeat of our conditions.
    pub heartbeat: Option<Timestamp>,
    pub summary: Option<Result<Failures, Unreadable>>,
    /// `None` too if it cannot be read: a later release may have written it.
    pub fleet: Option<Fleet>,
}

/// The sandbox alerts of a summary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failures {
    pub(super) window: Duration,
    pub(super) paths: Vec<FailingPath>,
    pub(super) observe_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FailingPath {
    pub target: Target,
    pub signature: SmolStr,
    pub since: Timestamp,
    pub is_secondary: bool,
    /// Pods fail there now. A wedge outlasts its pods.
    pub is_failing: bool,
    pub has_wedge: bool,
    /// Unless the wedge is softened as `shared`.
    pub wedged_since: Option<Timestamp>,
}

impl Failures {
    pub fn of(summary: Summary) -> Self {
        let with_id = |id| summary.alerts.iter().filter(move |alert| alert.id == id);
        let mut paths: Vec<FailingPath> = Vec::new();
        for alert in with_id(FAILING).chain(with_id(WEDGED)) {
            let is_new = paths.iter().all(|path| path.target != alert.target);
            if let (Some(signature), true) = (&alert.signature, is_new && paths.len() < MAX_PATHS) {
                let wedge = with_id(WEDGED).find(|wedge| wedge.target == alert.target);
                let has_wedge = wedge.is_some();
                let wedge = wedge.filter(|wedge| wedge.softened != Some(Softened::Shared));
                paths.push(FailingPath {
                    target: alert.target.clone(),
                    signature: signature.clone(),
                    since: alert.since,
                    is_secondary: is_secondary(&alert.target),
                    is_failing: alert.id == FAILING,
                    has_wedge,
                    wedged_since: wedge.map(|wedge| wedge.since),
                });
            }
        }
        let window = Duration::from_secs(summary.window_seconds.into());
        Self {
            window,
            paths,
            observe_only: summary.observe_only,
        }
    }
}

impl NodeReport {
    /// `None` for a silent agent, whose summary may be out of date.
    pub(super) fn failures(&self) -> Option<&Failures> {
        let failures = self.summary.as_ref()?.as_ref().ok();
        failures.filter(|_| !self.is_marked_silent)
    }

    pub(super) fn asks_for_heartbeats(&self) -> bool {
        self.fleet
            .as_ref()
            .is_some_and(|fleet| fleet.heartbeat_millis.is_some())
    }
}
