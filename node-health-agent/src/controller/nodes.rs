//! Reads the Nodes for the controller, and writes its decisions to them.

use std::collections::BTreeSet;

use kube::{
    Api, ResourceExt,
    runtime::watcher::{Config, Event},
};
use node_health_api::{
    conditions,
    fleet::{self, AGENT_SILENT},
    summary::{self, Summary, Unreadable},
};
use node_health_core::{
    fleet::{Failures, Input, NodeReport, Write, taints::Withdrawn},
    model::{BootTime, Span},
};
use serde_json::json;
use smol_str::SmolStr;

use super::{Shared, watch};
use crate::{
    clock,
    kubernetes::{
        self,
        node::{self, Node},
    },
};

/// Not the agents' own, since an agent removes what that manager wrote and it does not know.
const FIELD_MANAGER: &str = "node-health-controller";

/// One cause tends to fail the writes to every Node, so one is logged in this time.
const LOG_INTERVAL: Span = Span::secs(30);

/// Counts of writes.
#[derive(Debug, Default)]
pub struct Outcomes {
    pub ok: u64,
    /// The Node had changed or gone. The next round decides anew.
    pub conflict: u64,
    pub error: u64,
    logged_at: Option<BootTime>,
}

/// What the agents have withdrawn.
#[derive(Debug, Default)]
pub struct Devices {
    pub withdrawn: Withdrawn,
    pub is_listed: bool,
    /// Since the taint rules were last compared with it.
    pub changed: bool,
}

impl Devices {
    fn set(&mut self, node: SmolStr, summary: Option<&Result<Summary, Unreadable>>) {
        let ranges = summary.map(|it| it.as_ref().ok().map(|it| it.withdrawn.clone()));
        let ranges = ranges.filter(|it| it.as_ref().is_none_or(|it| !it.is_empty()));
        self.changed |= self.withdrawn.get(&node) != ranges.as_ref();
        match ranges {
            Some(ranges) => self.withdrawn.insert(node, ranges),
            None => self.withdrawn.remove(&node),
        };
    }
}

pub async fn follow(nodes: &Api<Node>, prefix: &str, shared: &Shared) {
    let name = |node: &Node| SmolStr::from(node.name_any());
    let apply = |node: &Node| {
        let summary = summary_of(node, prefix);
        shared.lock().devices.set(name(node), summary.as_ref());
        shared.observe(Input::Node(name(node), report(node, prefix, summary)));
    };
    let mut listed = BTreeSet::new();
    let handle = |event| match event {
        Some(Event::Init) => {
            listed.clear();
            shared.lock().devices = Devices::default();
        }
        Some(Event::InitApply(node)) => {
            listed.insert(name(&node));
            apply(&node);
        }
        Some(Event::InitDone) => {
            shared.observe(Input::NodesListed(std::mem::take(&mut listed)));
            let devices = &mut shared.lock().devices;
            (devices.is_listed, devices.changed) = (true, true);
        }
        Some(Event::Apply(node)) => apply(&node),
        Some(Event::Delete(node)) => {
            shared.lock().devices.set(name(&node), None);
            shared.observe(Input::NodeGone(name(&node)));
        }
        None => {
            shared.lock().devices.is_listed = false;
            shared.observe(Input::WatchLost);
        }
    };
    watch::follow(nodes.clone(), Config::default(), "watch the Nodes", handle).await;
}

fn summary_of(node: &Node, prefix: &str) -> Option<Result<Summary, Unreadable>> {
    let key = format!("{prefix}{}", summary::ANNOTATION);
    node.annotation(&key).map(Summary::parse)
}

fn report(node: &Node, prefix: &str, summary: Option<Result<Summary, Unreadable>>) -> NodeReport {
    // A rule's condition is known by its writer.
    let is_ours =
        |kind: &str| conditions::find(kind).is_some() || node.ours.conditions.contains(kind);
    let ours = || node.conditions.iter().filter(|it| is_ours(&it.kind));
    NodeReport {
        version: node
            .metadata
            .resource_version
            .as_deref()
            .unwrap_or_default()
            .into(),
        is_unreachable: node
            .condition("Ready")
            .is_some_and(|it| it.status == "Unknown"),
        healthy: ours()
            .filter(|it| it.status == "False")
            .map(|it| it.kind.as_str().into())
            .collect(),
        is_marked_silent: ours().any(|it| it.reason == AGENT_SILENT),
        heartbeat: ours().filter_map(|it| it.last_heartbeat_time).max(),
        summary: summary.map(|it| it.map(Failures::of)),
        fleet: node.fleet(prefix),
    }
}

pub async fn write(nodes: &Api<Node>, prefix: &str, write: Write, shared: &Shared) {
    let (name, now) = (write.node, clock::now());
    let annotations =
        json!({format!("{prefix}{}", fleet::ANNOTATION): write.fleet.map(|it| it.encode())});
    let mut patch =
        json!({"metadata": {"resourceVersion": write.version, "annotations": annotations}});
    if !write.silent.is_empty() {
        // The heartbeat stays, and so shows when the agent last wrote.
        let unknown = |kind| {
            json!({"type": kind, "status": "Unknown", "reason": AGENT_SILENT,
                "message": "the node-health agent on this node is not running, or cannot write to its Node",
                "lastTransitionTime": format!("{:.0}", now.wall)})
        };
        patch["status"]["conditions"] = write.silent.iter().map(unknown).collect();
    }
    let result = node::patch_as(FIELD_MANAGER, nodes, &name, &patch).await;
    let mut state = shared.lock();
    match result {
        Ok(node) => {
            if !write.silent.is_empty() {
                tracing::warn!("the agent on {name} is silent, so its conditions are now Unknown");
            }
            state.writes.ok += 1;
            state.controller.observe(
                Input::Written(name, report(&node, prefix, summary_of(&node, prefix))),
                clock::now(),
            );
        }
        Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {
            state.writes.conflict += 1
        }
        Err(error) => {
            state.writes.error += 1;
            if state
                .writes
                .logged_at
                .is_none_or(|at| now.boot >= at + LOG_INTERVAL)
            {
                state.writes.logged_at = Some(now.boot);
                tracing::warn!(
                    "cannot write to {name}, and will try again: {}",
                    kubernetes::cause(&error)
                );
            }
        }
    }
}
