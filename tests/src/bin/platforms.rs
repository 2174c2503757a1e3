//! `cargo xtask platforms`: the short pass on every platform. The argument is the agent for aarch64.

use std::{env, path::PathBuf, thread};

use node_health_tests::{agent, short_pass, tools::PLATFORMS};

fn main() {
    let foreign = PathBuf::from(env::args_os().nth(1).expect("give the agent for aarch64"));
    for platform in &PLATFORMS {
        let agent = if platform.is_native() {
            agent::binary()
        } else {
            foreign.clone()
        };
        // Each has a lab, and so a thread, of its own.
        let release = thread::spawn(move || short_pass::check(platform, &agent)).join();
        println!("Linux {} passes", release.expect("a platform has failed"));
    }
}
