//! The benchmarks, against the binary that we ship.

use std::{env, ffi::OsString, os::unix::process::CommandExt};

use anyhow::{Context, Result};

use crate::{build, setup, shell::as_root, tasks, tools};

pub fn run(args: &[OsString]) -> Result<()> {
    let mut root = as_root()?;
    setup::for_tests()?;
    let agent = build::static_release(env::consts::ARCH)?;
    // Built as the agent is, since it holds the engine, and the clients that are timed.
    let bench = build::static_binary("node-health-bench", "bench", env::consts::ARCH)?;
    let plugin = build::static_binary(
        "kubectl-node-health",
        "kubectl-node_health",
        env::consts::ARCH,
    )?;
    root.arg(build::plugin_variable(&plugin));
    root.current_dir(tools::checkout());
    root.args(tasks::rig_variables(&agent)?).arg(bench);
    Err(root.args(args).exec()).context("cannot start the benchmarks")
}
