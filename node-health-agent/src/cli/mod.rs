//! The command line. Each command has a file with its arguments and its `run`.

mod alert;
mod check;
mod cleanup;
mod client;
mod controller;
mod doctor;
mod events;
mod explain;
mod history;
mod import;
mod install;
mod nico;
mod replay;
mod run;
mod status;
mod suggest;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use node_health_api::terminal;

/// Detects from kernel events that a Kubernetes node is broken, and reports it.
#[derive(Parser)]
#[command(name = "node-health", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent
    Run(run::Args),
    /// Run the controller, which tells one node's fault from the cluster's, and notices silent agents
    Controller(controller::Args),
    /// Show conditions, alerts, devices and sensors
    Status(status::Args),
    /// Answer in one line, for SLURM and node-problem-detector: exit 0 fine, 1 problem, 2 cannot tell
    Check(check::Args),
    /// Compare a Prometheus metric with a threshold, for node-problem-detector
    #[command(subcommand)]
    Query(node_health_query::Query),
    /// Raise an operator alert, or clear any alert
    #[command(subcommand)]
    Alert(alert::Args),
    /// Keep new alerts as warnings during planned work
    Silence(alert::SilenceArgs),
    /// Show kernel events as they happen
    Events(events::Args),
    /// Run a recording through the detectors
    Replay(replay::Args),
    /// Show why an alert fired, or why none has yet
    Explain(explain::Args),
    /// List the last 1,000 alerts, of this boot and earlier ones
    History(history::Args),
    /// Check what works on this machine, and say how to fix what does not
    Doctor(doctor::Args),
    /// Remove our conditions, labels and annotations from Nodes
    Cleanup(cleanup::Args),
    /// Print a config with the rules of another tool
    #[command(subcommand)]
    Import(import::Args),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Copy this binary to a folder, atomically
    #[command(hide = true)]
    Install(install::Args),
}

pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => {
            // node-problem-detector shows only standard output.
            let name = std::env::args_os().nth(1).unwrap_or_default();
            if error.use_stderr() && (name == "check" || name == "query") {
                node_health_query::Outcome::usage(&error).report();
            }
            error.exit();
        }
    };
    let result = match command {
        Command::Run(args) => run::run(args),
        Command::Controller(args) => controller::run(args),
        Command::Status(args) => status::run(args),
        Command::Check(args) => return check::run(args),
        Command::Query(query) => return node_health_query::run(query).report(),
        Command::Alert(args) => alert::run(args),
        Command::Silence(args) => alert::silence(args),
        Command::Events(args) => events::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Explain(args) => explain::run(args),
        Command::History(args) => history::run(args),
        Command::Doctor(args) => return doctor::run(args).unwrap_or_else(report),
        Command::Cleanup(args) => cleanup::run(args),
        Command::Import(args) => import::run(args),
        Command::Completions { shell } => completions(shell),
        Command::Install(args) => install::run(args),
    };
    result.map_or_else(report, |()| ExitCode::SUCCESS)
}

fn report(error: anyhow::Error) -> ExitCode {
    terminal::report("node-health", &error)
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "node-health", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
