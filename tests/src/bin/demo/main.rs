//! `cargo xtask demo`: real faults, the real agent and a real API server, in a network of their own.

mod cable;
mod pool;
mod screen;
mod stage;

use node_health_tests::Lab;

fn main() {
    screen::heading("Setting up, in a network namespace that ends with the demo");
    let lab = Lab::new();
    let nic = lab.cable(cable::NIC);
    let config = format!(
        "{{links: {{include: [{}]}}, sandbox: {{window: {}}}}}",
        cable::NIC,
        pool::WINDOW
    );
    let mut stage = stage::Stage::new(&lab, &config);

    cable::show(&mut stage, &nic);
    pool::show(&mut stage, &lab);

    screen::heading("What the cluster remembers");
    stage.show_events();
    screen::note(
        "Times run from just before the program that causes a fault starts, until a watching \
         client has printed the news. They include both programs' own time, and \
         the agent is an unoptimised build.",
    );
}
