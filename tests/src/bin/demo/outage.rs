//! A bad rollout breaks the pod network of three more nodes at once, and none of them is blamed.

use std::time::Instant;

use node_health_tests::{
    Controller, Lab,
    api_server::ADMIN_TOKEN,
    worker::{Network, Worker},
};

use crate::{node::DemoNode, screen};

const CONFIG: &str =
    "{links: {include: [eth2]}, sandbox: {window: 15s}, detectors: {SandboxFailing: {after: 1s}}}";

const COLUMNS: &str = "custom-columns=NAME:.metadata.name,\
    PodSandboxProblem:.status.conditions[?(@.type==\"PodSandboxProblem\")].status";

/// Returns the nodes and the controller, with the outage still going on.
pub fn show(node: &DemoNode, lab: &Lab) -> ([Worker; 3], Controller) {
    screen::heading("Three more nodes join, and the controller starts");
    let (api, started) = (&node.api, Instant::now());
    let workers =
        [1, 2, 3].map(|number| Worker::start(api, number, CONFIG, |_| ADMIN_TOKEN.into()));
    let controller = Controller::start(lab, &api.kubeconfig(), 9000, &[]);
    for worker in &workers {
        api.wait_condition(&worker.name, "PodSandboxProblem", "False");
    }
    let ready = format!("each has a real agent, with the config {CONFIG}");
    screen::timed(started.elapsed(), "cluster", &ready);

    screen::heading(
        "A new network config names a plugin that no node has: alone, each would be wedged",
    );
    let started = Instant::now();
    for worker in &workers {
        worker.start_pods(Network::MissingPlugin);
    }
    let answered = api.wait_node(&workers[0].name, "the fleet's word", |node| {
        node.annotation("node-health/fleet").is_string()
    });
    let word = answered.annotation("node-health/fleet").as_str();
    screen::timed(started.elapsed(), "controller", word.unwrap_or_default());
    for worker in &workers {
        let status = worker.wait_shared();
        let [severity, message] = ["severity", "message"].map(|key| {
            status.alert("SandboxWedged")[key]
                .as_str()
                .unwrap_or_default()
        });
        screen::timed(
            started.elapsed(),
            &worker.name,
            &format!("{severity}: {message}"),
        );
    }
    node.show_kubectl(&["get", "nodes", "-o", COLUMNS]);
    (workers, controller)
}
