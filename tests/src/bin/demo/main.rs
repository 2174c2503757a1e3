//! `cargo xtask demo`: real faults, the real agent and a real API server, in a network of their own.

mod cable;
mod fleet;
mod node;
mod outage;
mod pool;
mod screen;

use node_health_tests::Lab;

fn main() {
    screen::heading("Setting up, in a network namespace that ends with the demo");
    let lab = Lab::new();
    let nic = lab.cable(cable::NIC);
    let config = format!(
        "{{links: {{include: [{}]}}, sandbox: {{window: {}}}, detectors: {{SandboxWedged: {{forgetAfter: {}}}}}}}",
        cable::NIC,
        pool::WINDOW,
        pool::FORGET_AFTER
    );
    let mut node = node::DemoNode::new(&lab, &config);

    cable::show(&mut node, &nic);
    pool::show(&mut node, &lab);
    let (workers, _controller) = outage::show(&node, &lab);

    screen::heading("What the cluster remembers");
    node.show_events();
    screen::note(
        "Times run from just before the program that causes a fault starts, until a watching \
         client has printed the news. They include both programs' own time, and \
         the agent is an unoptimised build.",
    );
    fleet::show(&node, &workers);
}
