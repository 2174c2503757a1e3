//! Development tasks: `cargo xtask --help`.

mod ebpf;
mod packages;
mod shell;
#[path = "../../tests/src/tools.rs"]
mod tools;

use std::{env, process::ExitCode};

use anyhow::Result;
use clap::Parser;

/// Development tasks for node-health
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the eBPF probes into node-health-agent/probes
    BuildEbpf {
        /// Probes to build [default: all]
        names: Vec<String>,
        /// Write nothing, and fail if an object differs from its source
        #[arg(long)]
        check: bool,
    },
}

fn dispatch() -> Result<()> {
    if env::var_os(ebpf::wrapper::MARK).is_some() {
        return ebpf::wrapper::exec();
    }
    match Task::parse() {
        Task::BuildEbpf { names, check } => ebpf::build(&names, check),
    }
}

fn main() -> ExitCode {
    match dispatch() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
