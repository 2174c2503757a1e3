//! `NodeOutOfMemory`: the OOM killer ran for the whole node.
//!
//! It reads the log, since neither the tracepoint `mark_victim` nor the counter `oom_kill` tells the
//! node's shortage from a cgroup's limit.

use crate::signals::{
    kernel::{Report, TENANT_MESSAGE},
    kmsg::{LogLine, SENSOR},
    prelude::*,
};

const ID: &str = "NodeOutOfMemory";

/// Our own choice.
const CLEAR_AFTER: Threshold = Threshold::span(ID, "clearAfter", Span::mins(10));

const NODE_OUT_OF_MEMORY: &AlertKind = &AlertKind {
    id: ID,
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[CLEAR_AFTER],
    fires: "when the OOM killer runs for the node, and not for a cgroup at its limit",
    clears: "{clearAfter} without a kill",
    advice: "Give memory limits to the pods that lack them, and raise the kubelet's reserved memory \
             and eviction threshold, so that it evicts before the kernel kills.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutOfMemory {}

impl Detector for OutOfMemory {
    fn kinds() -> &'static [&'static AlertKind] {
        &[NODE_OUT_OF_MEMORY]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match LogLine::parsed(fact, Report::parse) {
            Some((line, Report::CgroupOutOfMemory)) => {
                cx.count("cgroup-oom-kill", "", line.count())
            }
            Some((line, Report::NodeOutOfMemory(victim))) => {
                cx.count("node-oom-kill", "", line.count());
                let (node, time) = (Subject::default(), line.time(cx.now.boot));
                if cx.hold_until(&node, time + cx.config.span(CLEAR_AFTER)) {
                    return cx.clear(NODE_OUT_OF_MEMORY, &node);
                }
                let message = format!(
                    "the node ran out of memory, and the kernel killed {victim}; \
                     look for pods without a memory limit"
                );
                cx.add_evidence(&node.target);
                cx.recur_at(NODE_OUT_OF_MEMORY, &node.target, time);
                cx.raise(
                    NODE_OUT_OF_MEMORY,
                    &node,
                    Finding::warning(Action::None, message),
                );
            }
            _ => {}
        }
    }

    fn on_timer(&mut self, node: &Subject, cx: &mut Context<'_>) {
        cx.clear(NODE_OUT_OF_MEMORY, node);
    }
}
