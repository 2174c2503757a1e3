//! A cable is pulled, and plugged in again.

use std::time::Instant;

use node_health_tests::Cable;

use crate::{screen, stage::Stage};

pub const NIC: &str = "eth0";

const CONDITION: &str = "NetworkLinkProblem";
const LABEL: &str = "node-health/network";

pub fn show(stage: &mut Stage, cable: &Cable) {
    screen::heading(&format!("Pulling the cable of {NIC}"));
    let pulled = Instant::now();
    cable.pull();
    stage.await_event(pulled, NIC, "carrier down");
    stage.await_condition(pulled, CONDITION, "True");
    stage.show_node(LABEL, true);

    screen::heading("Plugging it in again: carrier must hold a while before the agent trusts it");
    let plugged = Instant::now();
    cable.plug();
    stage.await_event(plugged, NIC, "carrier up");
    stage.await_condition(plugged, CONDITION, "False");
    stage.show_node(LABEL, false);
}
