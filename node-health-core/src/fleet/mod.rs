//! The controller's decisions: what to tell each node, and which agents are silent.
//!
//! Everything that a decision rests on is in the API server, and each write is conditional on the
//! Node's version. So a new controller takes over from the last, and two replicas agree.

mod report;
mod silence;
pub mod taints;
#[cfg(test)]
mod tests;
mod words;
mod writes;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use node_health_api::{fleet::Word, summary::Unreadable};
use smol_str::SmolStr;

pub use self::{
    report::{Failures, NodeReport},
    writes::{ROUND, WRITES_PER_ROUND, Write},
};
use self::{
    silence::{Presence, Silence},
    words::{Groups, Starts},
    writes::{Need, Pace},
};
use crate::model::{BootTime, Moment, Span};

/// A pod's start that is further ahead than this comes from a wrong clock.
const MAX_CLOCK_SKEW: Span = Span::secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub silent_after: Span,
    /// Whether the agents' pods are watched. If not, only heartbeats show that an agent runs.
    pub watches_pods: bool,
}

#[derive(Debug)]
pub enum Input {
    Node(SmolStr, NodeReport),
    /// The reply to one of our writes.
    Written(SmolStr, NodeReport),
    NodeGone(SmolStr),
    /// A full list has ended, and these are all the Nodes.
    NodesListed(BTreeSet<SmolStr>),
    /// The watch of the Nodes has failed. Nothing is decided until they are listed again.
    WatchLost,
    /// The nodes that have a Ready agent pod; `None` while that is not known.
    ReadyAgents(Option<BTreeSet<SmolStr>>),
    ReadyAgent(SmolStr, bool),
    /// A pod with a pod network has started on this node.
    PodStarted(SmolStr, Timestamp),
    /// The API server has not answered for a time, so the agents could not write either.
    ContactLost,
}

/// The outcome of one round.
#[derive(Debug, Default)]
pub struct Round {
    pub writes: Vec<Write>,
    pub counts: Counts,
}

/// Numbers of Nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub nodes: usize,
    pub shared: usize,
    pub local: usize,
    /// They fail, and only the start of pods on other nodes can tell whose fault that is.
    pub in_doubt: usize,
    pub silent: usize,
    /// They need a write that is not in this round.
    pub waiting: usize,
    pub unreadable: BTreeMap<Unreadable, usize>,
}

/// Its size is in proportion to the number of Nodes, and bounded for each.
#[derive(Debug)]
pub struct Controller {
    settings: Settings,
    nodes: BTreeMap<SmolStr, Node>,
    has_all_nodes: bool,
    ready_agents: Option<BTreeSet<SmolStr>>,
    starts: Starts,
}

#[derive(Debug)]
struct Node {
    report: NodeReport,
    silence: Silence,
    pace: Pace,
}

impl Controller {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            nodes: BTreeMap::new(),
            has_all_nodes: false,
            ready_agents: None,
            starts: Starts::default(),
        }
    }

    /// Whether it has listed the Nodes and the agents' pods.
    pub fn is_ready(&self) -> bool {
        self.has_all_nodes && !self.is_blind()
    }

    fn is_blind(&self) -> bool {
        self.settings.watches_pods && self.ready_agents.is_none()
    }

    pub fn observe(&mut self, input: Input, now: Moment) {
        match input {
            Input::Node(name, report) => self.update(name, report, now.boot),
            Input::Written(name, report) => {
                // The Node may have been deleted while the reply was on its way.
                if let Some(node) = self.nodes.get_mut(&name) {
                    node.pace.on_success();
                    self.update(name, report, now.boot);
                }
            }
            Input::NodeGone(name) => drop(self.nodes.remove(&name)),
            Input::NodesListed(names) => {
                self.nodes.retain(|name, _| names.contains(name));
                self.has_all_nodes = true;
            }
            Input::WatchLost => {
                self.has_all_nodes = false;
                self.observe(Input::ContactLost, now);
            }
            Input::ReadyAgents(nodes) => self.ready_agents = nodes,
            Input::ReadyAgent(node, is_ready) => match (&mut self.ready_agents, is_ready) {
                (Some(ready), true) => drop(ready.insert(node)),
                (Some(ready), false) => drop(ready.remove(&node)),
                (None, _) => {}
            },
            Input::PodStarted(node, at) => {
                if at <= now.at(now.boot + MAX_CLOCK_SKEW).wall {
                    self.starts.add(node, at);
                }
            }
            Input::ContactLost => self
                .nodes
                .values_mut()
                .for_each(|node| node.silence.restart()),
        }
    }

    fn update(&mut self, name: SmolStr, report: NodeReport, now: BootTime) {
        let Some(node) = self.nodes.get_mut(&name) else {
            let (silence, pace) = (Silence::new(now), Pace::default());
            self.nodes.insert(
                name,
                Node {
                    report,
                    silence,
                    pace,
                },
            );
            return;
        };
        // Watch events and the replies to our writes come in any order.
        let number = |report: &NodeReport| report.version.parse::<u128>().ok();
        let is_older = number(&report)
            .zip(number(&node.report))
            .is_some_and(|(new, old)| new < old);
        if is_older {
            return;
        }
        if report.heartbeat != node.report.heartbeat || report.summary != node.report.summary {
            node.silence.on_write(now);
        }
        node.report = report;
    }

    /// Call it once in each [`ROUND`], while the API server answers.
    pub fn decide(&mut self, now: Moment) -> Round {
        if !self.has_all_nodes {
            return Round::default();
        }
        let presences = self.review_silence(now);
        let mut counts = Counts {
            nodes: self.nodes.len(),
            ..Counts::default()
        };
        // An observe-only agent has no condition to mark, so only its pod shows that it is gone.
        let votes = |(name, node): &(&SmolStr, &Node)| {
            let is_missing = self
                .ready_agents
                .as_ref()
                .is_some_and(|ready| !ready.contains(*name));
            !is_missing || node.report.failures().is_none_or(|it| !it.observe_only)
        };
        let groups = Groups::new(
            self.nodes
                .iter()
                .filter(votes)
                .map(|(_, node)| &node.report),
        );
        let mut answered = Vec::with_capacity(self.nodes.len());
        for (name, Node { report, .. }) in &self.nodes {
            let (answers, is_in_doubt) = groups.answer(name, report, &self.starts);
            let says = |word| usize::from(answers.iter().any(|answer| answer.word == word));
            counts.shared += says(Word::Shared);
            counts.local += says(Word::Local);
            counts.in_doubt += usize::from(is_in_doubt);
            counts.silent += usize::from(report.is_marked_silent);
            if let Some(Err(cause)) = report.summary {
                *counts.unreadable.entry(cause).or_default() += 1;
            }
            answered.push(answers);
        }

        let mut due = Vec::new();
        for (((name, node), answers), presence) in
            self.nodes.iter_mut().zip(answered).zip(presences)
        {
            let report = &node.report;
            let window = report.failures().map(|it| it.window).unwrap_or_default();
            let lifetime = writes::lifetime(window, counts.shared + counts.local);
            let heartbeat = (presence == Presence::Asked).then(|| self.settings.heartbeat_millis());
            let fleet = writes::annotation(answers, heartbeat, lifetime, now.wall);
            let need = writes::need(report.fleet.as_ref(), fleet.as_ref(), now.wall);
            let (need, fleet, silent) = match (presence, need) {
                (Presence::Silent, _) => (Need::Silence, None, report.healthy.clone()),
                (_, Some(need)) => (need, fleet, Vec::new()),
                (_, None) => continue,
            };
            counts.waiting += 1;
            if node.pace.allows(need, now.boot) {
                let write = Write {
                    node: name.clone(),
                    version: report.version.clone(),
                    fleet,
                    silent,
                };
                due.push((need, &mut node.pace, write));
            }
        }
        due.sort_by_key(|(need, pace, _)| (*need, pace.rank()));
        due.truncate(WRITES_PER_ROUND);
        counts.waiting -= due.len();
        let writes = due.into_iter().map(|(_, pace, write)| {
            pace.on_write(now.boot);
            write
        });
        Round {
            writes: writes.collect(),
            counts,
        }
    }

    /// In the order of `nodes`.
    fn review_silence(&mut self, now: Moment) -> Vec<Presence> {
        let is_blind = self.is_blind();
        let review = |(name, node): (&SmolStr, &mut Node)| {
            // Without the pods, a request stays as it is, and no agent comes nearer to `Silent`.
            if is_blind {
                node.silence.restart();
                return if node.report.asks_for_heartbeats() {
                    Presence::Asked
                } else {
                    Presence::Present
                };
            }
            let is_ready = self
                .ready_agents
                .as_ref()
                .is_some_and(|ready| ready.contains(name));
            node.silence
                .review(&node.report, is_ready, &self.settings, now)
        };
        self.nodes.iter_mut().map(review).collect()
    }
}
