//! `kubectl node-health`. The Rust API is internal to node-health and may change in any release.

mod ask;
mod cluster;
mod complete;
mod fleet;
mod node;
mod screen;
mod status;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use jiff::Timestamp;
use node_health_api::{
    request::Question,
    terminal::{self, Format},
};

use self::{ask::Targets, cluster::ClusterArgs};

const NAME: &str = "kubectl node-health";

/// Shows which nodes are broken and why, and talks to their node-health agents.
#[derive(Parser)]
#[command(name = "kubectl-node_health", bin_name = NAME, version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Show the fleet on one screen, grouped by cause and then by switch
    Status(status::Args),
    /// Show why a node's alerts fired, or why none has yet
    Explain {
        node: String,
        /// An alert's id or target; this also finds one that has cleared [default: all active alerts]
        alert: Option<String>,
    },
    /// List a node's last 1,000 alerts
    History {
        node: String,
        #[arg(short, long, value_enum, default_value = "text")]
        output: Format,
    },
    /// Print the faults of nodes as text for the data centre
    Ticket(Targets),
    /// Keep new alerts as warnings during planned work
    Silence {
        /// Such as 2h. 0s ends a silence
        #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
        duration: Duration,
        #[command(flatten)]
        targets: Targets,
    },
    /// Clear an alert, as after a repair
    #[command(
        override_usage = "kubectl node-health clear [OPTIONS] <ALERT> <NODE>...|--selector <SELECTOR>"
    )]
    Clear {
        alert: String,
        /// Only the alert on this device or path, not all with the id
        #[arg(long)]
        target: Option<String>,
        #[command(flatten)]
        targets: Targets,
    },
    /// Print a shell's completions for calling kubectl-node_health directly
    Completion { shell: clap_complete::Shell },
}

/// A bare 0 is allowed, as in kubectl.
fn duration(text: &str) -> Result<Duration> {
    // The parser reads `10M` as ten months, which nobody means here.
    anyhow::ensure!(!text.contains('M'), "write minutes as m, such as 10m");
    humantime::parse_duration(text.trim()).context("give a duration with a unit, such as 30s or 2h")
}

pub fn main() -> ExitCode {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let words: Vec<_> = std::env::args_os()
            .skip(1)
            .map(|it| it.to_string_lossy().into_owned())
            .collect();
        match words.split_first() {
            Some((first, rest)) if first == "__complete" => runtime.block_on(complete::run(rest)),
            _ => runtime.block_on(run(Cli::parse())),
        }
    };
    run().map_or_else(
        |error| terminal::report("error", &error),
        |()| ExitCode::SUCCESS,
    )
}

async fn run(Cli { command, cluster }: Cli) -> Result<()> {
    let connect = async || cluster.connect().await;
    match command {
        Command::Status(args) => status::run(&connect().await?, args).await,
        Command::Explain { node, alert } => {
            ask::one(&connect().await?, &node, Question::Explain { alert }).await
        }
        Command::History { node, output } => {
            let json = output == Format::Json;
            ask::one(&connect().await?, &node, Question::History { json }).await
        }
        Command::Ticket(targets) => {
            ask::each(&connect().await?, targets, Question::Ticket, None).await
        }
        Command::Silence { duration, targets } => {
            let until = Timestamp::now()
                .checked_add(duration)
                .ok()
                .context("--for is too long")?;
            let until = (!duration.is_zero()).then_some(until);
            ask::each(&connect().await?, targets, Question::Silence, until).await
        }
        Command::Clear {
            alert: id,
            target,
            targets,
        } => {
            ask::each(
                &connect().await?,
                targets,
                Question::Clear { id, target },
                None,
            )
            .await
        }
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut Cli::command(),
                "kubectl-node_health",
                &mut script,
            );
            Ok(io::stdout().write_all(&script)?)
        }
    }
}
