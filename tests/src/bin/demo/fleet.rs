//! A switch fails, and two commands find it and write the ticket.

use node_health_tests::{wait, worker::Worker};

use crate::{node::DemoNode, screen};

const NIC: &str = "eth2";

pub fn show(node: &DemoNode, workers: &[Worker; 3]) {
    screen::heading("The switch leaf-7, played by a real lldpd, takes the links of two nodes down");
    for (number, (worker, switch)) in workers
        .iter()
        .zip(["leaf-7", "leaf-7", "leaf-8"])
        .enumerate()
    {
        worker.connect(NIC, switch, format!("Ethernet{}", 12 + number));
    }
    workers[..2].iter().for_each(|worker| worker.pull(NIC));
    let status = || node.api.plugin("status").ok();
    wait::until("both links", status, |text| {
        text.contains("Ethernet12 Ethernet13")
    });
    node.show_kubectl(&["node-health", "ticket", &workers[0].name]);

    screen::heading("The fleet on one screen");
    node.show_kubectl(&["node-health", "status"]);
}
