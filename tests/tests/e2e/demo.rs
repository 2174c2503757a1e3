//! The demo is the first thing that a newcomer runs.

use node_health_tests::{Lines, command};

#[test]
fn the_demo_shows_each_fault_and_its_recovery() {
    let mut demo = Lines::spawn(&mut command(env!("CARGO_BIN_EXE_demo")));
    for text in [
        "carrier down",
        "NetworkLinkProblem=True, reason LinkDown",
        "carrier up",
        "NetworkLinkProblem=False, reason",
        "ADD bridge eth0",
        "PodSandboxProblem=True, reason SandboxWedged",
        "PodSandboxProblem=False, reason",
        r#""word":"shared""#,
        "warning: ",
        "demo     False",
        "node-1   False",
        "node-2   False",
        "node-3   False",
        "LinkDownCleared",
        "SandboxWedgedCleared",
        "Times run from",
        "eth2 has no carrier; it was on leaf-7 port Ethernet12",
        "4 nodes: 2 unhealthy",
        "node-1 node-2",
    ] {
        demo.wait_line(text);
    }
}
