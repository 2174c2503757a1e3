//! Development tasks: `cargo xtask --help`.

mod bench;
mod build;
mod cycles;
mod ebpf;
mod image;
mod kernels;
mod licences;
mod lint;
mod oci;
mod package;
mod packages;
mod setup;
mod shell;
mod tasks;
mod test;
#[path = "../../tests/src/tools.rs"]
mod tools;

use std::{env, ffi::OsString, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Parser;

/// Development tasks for node-health
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the agent and start it on this host, through sudo if there is one
    #[command(disable_help_flag = true)]
    Run {
        /// Arguments for `node-health run`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Show faults being detected, in a network of its own
    Demo,
    /// Get what the tests need, and run them against the static release binary
    Test(test::Args),
    /// Run a short pass in a guest of each kernel and architecture that we support
    Platforms,
    /// Run the simulation beside the live agent under churn, and report memory and open files
    Soak {
        #[arg(long = "for", value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
        length: Duration,
    },
    /// Package the crates, install them outside the checkout, and run the demo on that binary
    Package,
    /// Make this version's fixtures of the state file and a recording
    Fixtures,
    /// Measure the static release binary beside its baselines; `--help` lists the benchmarks
    #[command(disable_help_flag = true)]
    Bench {
        /// Benchmarks to run, and their options [default: all]
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Only get what the tests need
    Setup,
    /// Run rustfmt and clippy on all code with warnings denied, and check imports and licences
    Lint,
    /// Format every Rust file of the checkout
    Fmt,
    /// Update the files in deploy that are made from the table of conditions and from the chart
    Generate,
    /// Write the container image as an OCI archive
    Image(image::Args),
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
        Task::Run { args } => tasks::run(&args),
        Task::Demo => tasks::demo(),
        Task::Test(args) => test::run(&args),
        Task::Platforms => tasks::platforms(),
        Task::Soak { length } => tasks::soak(length),
        Task::Package => tasks::package(),
        Task::Fixtures => tasks::fixtures(),
        Task::Bench { args } => bench::run(&args),
        Task::Setup => setup::for_tests(),
        Task::Lint => lint::run(),
        Task::Fmt => lint::rustfmt(&[]),
        Task::Generate => tasks::generate(),
        Task::Image(args) => image::write(args),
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
