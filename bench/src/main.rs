//! The benchmarks. `docs/performance.md` gives the method of each, and the present figures.

mod churn;
mod client;
mod controller;
mod engine;
mod fleet;
mod helper;
mod idle;
mod large;
mod latency;
mod network;
mod plugin;
mod probes;
mod replay;
mod report;
mod samples;
mod tax;
mod usage;
mod workload;
mod writes;

use std::{path::PathBuf, process::ExitCode, thread, time::Instant};

use anyhow::{Result, anyhow};
use clap::{Parser, ValueEnum};

use crate::helper::Helper;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", disable_help_subcommand = true)]
struct Options {
    /// Benchmarks to run [default: all]
    names: Vec<Name>,
    /// A tenth of the trials and of the time, for a rough look
    #[arg(long)]
    quick: bool,
    /// Where `latency` draws its plot
    #[arg(long, value_name = "FILE", default_value = "target/latency.svg")]
    plot: PathBuf,
    #[command(subcommand)]
    helper: Option<Helper>,
}

impl Options {
    /// `full`, or a tenth of it with `--quick`.
    fn trials(&self, full: usize) -> usize {
        if self.quick { full.div_ceil(10) } else { full }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    /// Carrier loss to a Watch client and to a Node watcher, quiet and under load
    Latency,
    /// A logged Xid to a Node watcher, in a guest
    Xid,
    /// Memory and CPU at rest
    Idle,
    /// Time to the first verdict, and peak memory
    Start,
    /// Memory and CPU with 8 GPUs, 16 RDMA ports, 256 VFs and 8 drives, and with ten times those
    Large,
    /// What other processes pay for syscalls, block I/O and spawns
    Tax,
    /// Each probe's time per event
    Probes,
    /// Wake-ups while pods' veths come and go
    Churn,
    /// Events a second on one core
    Engine,
    /// Time and memory against the number of devices and of stuck pods
    Growth,
    /// Writes to the API server for one fault, and for a flapping link
    Writes,
    /// 500 Node publishers against one API server
    Fleet,
    /// The controller, with 500 and 5,000 Nodes
    Controller,
    /// `kubectl node-health status`, with 5,000 Nodes
    Plugin,
    /// Memory of `replay` over ten million events
    Replay,
}

fn run(name: Name, options: &Options) -> Result<()> {
    match name {
        Name::Latency => latency::run(options),
        Name::Xid => latency::xid::run(options),
        Name::Idle => idle::at_rest(options),
        Name::Start => idle::start(options),
        Name::Large => large::run(options),
        Name::Tax => tax::run(options),
        Name::Probes => probes::run(options),
        Name::Churn => churn::run(options),
        Name::Engine => engine::speed(options),
        Name::Growth => engine::growth(options),
        Name::Writes => writes::run(options),
        Name::Fleet => fleet::run(options),
        Name::Controller => controller::run(options),
        Name::Plugin => plugin::run(options),
        Name::Replay => replay::run(options),
    }
}

/// Exits 1 only if a benchmark cannot measure. A missed target is just a result.
fn main() -> ExitCode {
    let options = Options::parse();
    let mut code = ExitCode::SUCCESS;
    let mut check = |result: Result<()>| {
        if let Err(error) = result {
            eprintln!("error: {error:#}");
            code = ExitCode::FAILURE;
        }
    };
    if let Some(helper) = &options.helper {
        check(helper.run());
        return code;
    }
    let names = match options.names.as_slice() {
        [] => Name::value_variants(),
        names => names,
    };
    report::machine();
    for &name in names {
        report::heading(&format!("{name:?}"));
        let began = Instant::now();
        // A lab, and all that runs in it, ends with its thread.
        let result = thread::scope(|scope| scope.spawn(|| run(name, &options)).join());
        check(result.unwrap_or_else(|_| Err(anyhow!("a rig failed"))));
        eprintln!("({name:?} took {:.0?})", began.elapsed());
    }
    code
}
