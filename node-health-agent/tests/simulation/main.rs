//! Drives the engine and the Node's planner through random faults, and checks their output
//! against a simple model of the machine.
//!
//! `SIMULATION_SEED=n` runs one seed. `SIMULATION_SECONDS=n` runs fresh seeds for that long.

#![allow(clippy::unwrap_used, reason = "the helpers are test code too")]

mod api;
mod checks;
mod events;
mod machine;
mod order;
mod rare;
mod world;

use std::{
    collections::BTreeMap,
    env,
    time::{Duration, Instant},
};

use world::World;

const QUICK_SEEDS: u64 = 100;
const EVENTS: usize = 150;

/// Some seed must reach each of these, or the checks would pass without testing it.
const SITUATIONS: [&str; 16] = [
    "LinkDown",
    "LinkFlapping",
    "LinkMissing",
    "PCIeFatalError",
    "PCIeDeviceUnresponsive",
    "SandboxWedged",
    "no data",
    "unsaved kill",
    "lost reply",
    "converged",
    "switched off",
    "paused past a deadline",
    "stale clear",
    "deaf watch",
    "silenced by annotation",
    "dead cable over a reboot",
];

fn number(variable: &str) -> Option<u64> {
    let text = env::var(variable).ok()?;
    Some(text.parse().expect("a whole number"))
}

#[test]
fn the_agent_tells_the_truth_whatever_befalls_it() {
    if let Some(seed) = number("SIMULATION_SEED") {
        World::new(seed).run(EVENTS);
        return;
    }
    let long = number("SIMULATION_SECONDS").map(Duration::from_secs);
    let first = long.map_or(0, |_| fastrand::u32(..).into());
    let (began, mut seeds) = (Instant::now(), 0);
    let (mut met, mut simulated) = (BTreeMap::<_, u64>::new(), Duration::ZERO);
    while seeds < QUICK_SEEDS || long.is_some_and(|long| began.elapsed() < long) {
        let mut world = World::new(first + seeds);
        world.run(EVENTS);
        for situation in &world.reached {
            *met.entry(situation.clone()).or_default() += 1;
        }
        simulated += world.now;
        seeds += 1;
    }
    let hours = simulated.as_secs() / 3600;
    println!(
        "simulation: {seeds} seeds from {first}, {hours} simulated hours; seeds that met {met:?}"
    );
    for situation in SITUATIONS {
        assert!(met.contains_key(situation), "no seed met: {situation}");
    }
}

/// In this seed, a GPU comes back while the agent is paused and still waits for a sensor.
#[test]
fn a_pause_during_the_start_confirms_no_fault_that_has_ended() {
    World::new(3_469_972_861).run(EVENTS);
}
