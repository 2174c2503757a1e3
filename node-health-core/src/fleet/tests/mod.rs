//! The controller in simulated time, with a store of Nodes in place of the API server.

mod silence;
mod words;
mod writes;

use node_health_api::{fleet::Fleet, summary::Summary};
use serde_json::{Value, json};

use super::*;

const CONDITION: &str = "PodSandboxProblem";
const WITH_PODS: Settings = Settings {
    silent_after: Span::mins(2),
    watches_pods: true,
};
const WITHOUT_PODS: Settings = Settings {
    watches_pods: false,
    ..WITH_PODS
};

struct Cluster {
    nodes: BTreeMap<SmolStr, NodeReport>,
    ready: BTreeSet<SmolStr>,
    /// The nodes whose agents answer a request for heartbeats, and when each last did.
    answering: BTreeMap<SmolStr, BootTime>,
    replicas: Vec<Controller>,
    refusing: BTreeSet<SmolStr>,
    now: Moment,
    version: u64,
    writes: Vec<(BootTime, Write)>,
    counts: Counts,
}

fn name(node: usize) -> SmolStr {
    format!("node-{node}").into()
}

impl Cluster {
    fn new(size: usize, settings: Settings) -> Self {
        let now = Moment {
            boot: BootTime::default() + Span::mins(60),
            wall: "2030-01-01T00:00:00Z".parse().unwrap(),
        };
        let report = NodeReport {
            version: "0".into(),
            healthy: vec![CONDITION.into()],
            heartbeat: Some(now.wall),
            ..NodeReport::default()
        };
        let mut cluster = Self {
            nodes: (0..size).map(|node| (name(node), report.clone())).collect(),
            ready: (0..size).map(name).collect(),
            answering: BTreeMap::new(),
            replicas: Vec::new(),
            refusing: BTreeSet::new(),
            now,
            version: 0,
            writes: Vec::new(),
            counts: Counts::default(),
        };
        cluster.start_replica(settings);
        cluster
    }

    fn start_replica(&mut self, settings: Settings) {
        let mut controller = Controller::new(settings);
        for (name, report) in &self.nodes {
            controller.observe(Input::Node(name.clone(), report.clone()), self.now);
        }
        controller.observe(
            Input::NodesListed(self.nodes.keys().cloned().collect()),
            self.now,
        );
        let ready = settings.watches_pods.then(|| self.ready.clone());
        controller.observe(Input::ReadyAgents(ready), self.now);
        self.replicas.push(controller);
    }

    fn restart(&mut self) {
        let settings = self.replicas.pop().unwrap().settings;
        self.start_replica(settings);
    }

    fn tell(&mut self, input: impl Fn() -> Input) {
        self.replicas
            .iter_mut()
            .for_each(|it| it.observe(input(), self.now));
    }

    fn change(&mut self, name: &SmolStr, change: impl FnOnce(&mut NodeReport)) {
        let report = self.nodes.get_mut(name).unwrap();
        change(report);
        self.version += 1;
        report.version = self.version.to_string().into();
        let report = report.clone();
        self.tell(|| Input::Node(name.clone(), report.clone()));
    }

    fn alert(&self, id: &str, target: &str, signature: &str) -> Value {
        json!({"id": id, "target": target, "severity": "warning", "action": "none",
            "since": format!("{:.0}", self.now.wall), "signature": signature})
    }

    fn publish(&mut self, node: usize, window: u32, alerts: &[Value]) {
        let text = json!({"version": 1, "windowSeconds": window, "alerts": alerts}).to_string();
        self.change(&name(node), |it| {
            it.summary = Some(Summary::parse(&text).map(Failures::of))
        });
    }

    fn fail(&mut self, nodes: impl IntoIterator<Item = usize>, signature: &str) {
        for node in nodes {
            self.publish(
                node,
                600,
                &[self.alert("SandboxFailing", "calico/eth0", signature)],
            );
        }
    }

    /// Adds a wedge to each node's one failure. `softened` is null for a critical one.
    fn wedge(&mut self, nodes: impl IntoIterator<Item = usize>, softened: Value) {
        for node in nodes {
            let path = &self.nodes[&name(node)].failures().unwrap().paths[0];
            let mut alerts = ["SandboxFailing", "SandboxWedged"]
                .map(|id| self.alert(id, &path.target, &path.signature));
            (alerts[0]["since"], alerts[1]["softened"]) = (json!(path.since), softened.clone());
            self.publish(node, 600, &alerts);
        }
    }

    fn start_pods(&mut self, nodes: impl IntoIterator<Item = usize>) {
        let at = self.now.wall;
        nodes
            .into_iter()
            .for_each(|node| self.tell(|| Input::PodStarted(name(node), at)));
    }

    fn set_ready(&mut self, node: usize, is_ready: bool) {
        match is_ready {
            true => self.ready.insert(name(node)),
            false => self.ready.remove(&name(node)),
        };
        self.tell(|| Input::ReadyAgent(name(node), is_ready));
    }

    fn heartbeat(&mut self, name: &SmolStr) {
        let now = self.now.wall;
        self.change(name, |it| {
            (it.heartbeat, it.healthy, it.is_marked_silent) =
                (Some(now), vec![CONDITION.into()], false)
        });
    }

    fn wait(&mut self, span: Span) {
        let end = self.now.boot + span;
        while self.now.boot < end {
            self.now = self.now.at(self.now.boot + ROUND);
            // All decide before any writes, as replicas that run at once do.
            let rounds: Vec<_> = self
                .replicas
                .iter_mut()
                .map(|it| it.decide(self.now))
                .collect();
            for (replica, round) in rounds.into_iter().enumerate() {
                assert!(round.writes.len() <= WRITES_PER_ROUND);
                self.counts = round.counts;
                round
                    .writes
                    .into_iter()
                    .for_each(|write| self.apply(replica, write));
            }
            for (name, last) in self.answering.clone() {
                let asked = self.nodes[&name]
                    .fleet
                    .as_ref()
                    .and_then(|it| it.heartbeat(self.now.wall));
                if asked.is_some_and(|interval| self.now.boot >= last + Span(interval)) {
                    self.answering.insert(name.clone(), self.now.boot);
                    self.heartbeat(&name);
                }
            }
        }
    }

    fn apply(&mut self, replica: usize, write: Write) {
        if self.nodes[&write.node].version != write.version || self.refusing.contains(&write.node) {
            return;
        }
        self.change(&write.node, |report| {
            report.fleet = write
                .fleet
                .as_ref()
                .map(|it| Fleet::parse(&it.encode()).unwrap());
            report.healthy.retain(|it| !write.silent.contains(it));
            report.is_marked_silent |= !write.silent.is_empty();
        });
        let reply = Input::Written(write.node.clone(), self.nodes[&write.node].clone());
        self.replicas[replica].observe(reply, self.now);
        self.writes.push((self.now.boot, write));
    }

    /// One letter a node: `s` for shared, `l` for local, `?` for a silent agent, or else `-`.
    fn shown(&self) -> String {
        let letter = |node| {
            let report = &self.nodes[&name(node)];
            let fleet = report.fleet.as_ref().filter(|it| it.until > self.now.wall);
            match fleet.and_then(|it| it.paths.first()).map(|it| it.word) {
                Some(Word::Shared) => 's',
                Some(Word::Local) => 'l',
                None if report.is_marked_silent => '?',
                None => '-',
            }
        };
        (0..self.nodes.len()).map(letter).collect()
    }

    #[track_caller]
    fn shows_soon(&mut self, expected: &str) {
        self.wait(Span::secs(1));
        assert_eq!(self.shown(), expected);
    }
}
