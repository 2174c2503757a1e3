//! The engine as a whole, in simulated time.

mod expected;
mod flapping;
mod hardware;
mod links;
mod operator;
mod redundancy;
mod verdicts;

use serde_json::Value;

use crate::sim::{Sim, nic};

const PCI0: &str = "0000:84:00.0";
const PCI1: &str = "0000:84:00.1";
const NONE: [&str; 0] = [];
const ETH0_DOWN: [&str; 1] = ["critical LinkDown 0000:84:00.0"];

/// A node with a dual-port NIC, `eth0` and `eth1`, both up.
fn node(config: Value) -> Sim {
    Sim::with_links(config, vec![nic("eth0", PCI0), nic("eth1", PCI1)])
}
