//! `node-health events`.

mod filter;
mod print;
mod record;
mod source;

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use futures_util::{FutureExt, StreamExt};
use node_health_api::terminal::{self, Format};
use node_health_core::{
    model::Span,
    signals::{Fact, catalog},
};
use tokio::io::{Interest, unix::AsyncFd};

use self::{filter::Filter, record::Recording};
use super::client::AgentArgs;
use crate::{agent, recorder::recording::Line};

#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    /// Only the events of these sensors
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(catalog::sensors().map(|sensor| sensor.name)))]
    kind: Vec<String>,
    /// Only this interface or PCI address; * matches anything
    #[arg(long)]
    device: Option<String>,
    /// Only this pod, as NAME or NAMESPACE/NAME; * matches anything
    #[arg(long)]
    pod: Option<String>,
    /// Only failures
    #[arg(long)]
    failures: bool,
    /// Start this far back, such as 10m
    #[arg(long, value_name = "DURATION")]
    since: Option<Span>,
    /// Stop at the present
    #[arg(long, requires = "since", conflicts_with = "record")]
    no_follow: bool,
    /// Also write all that happens from now on, unfiltered, to a new file for `replay`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let runtime = agent::runtime()?;
    let result = runtime.block_on(async {
        let stop = agent::stop_signal()?;
        tokio::select! {
            result = show(&args) => result,
            () = stop => Ok(()),
            () = reader_gone() => Ok(()),
        }
    });
    runtime.shutdown_background();
    result
}

/// Returns when the reader of standard output closes the pipe, even if nothing is being written.
async fn reader_gone() {
    // SAFETY: nothing in this process closes or replaces standard output.
    match unsafe { AsyncFd::register_with_interest(io::stdout(), Interest::ERROR) } {
        Ok(out) => drop(out.ready(Interest::ERROR).await),
        Err(_) => std::future::pending().await,
    }
}

async fn show(args: &Args) -> anyhow::Result<()> {
    let (mut lines, devices) = source::open(args).await?;
    let filter = Filter::new(args, &devices);
    let mut recording = args.record.as_deref().map(Recording::create).transpose()?;
    let mut out = BufWriter::new(terminal::out());
    // The past events of `--since` come first. A header marks the start of the live ones.
    let mut live = false;
    loop {
        // Flush when no line is waiting: a storm takes few writes, and a lone event shows at once.
        let line = match lines.next().now_or_never() {
            Some(line) => line,
            None => {
                recording.iter_mut().try_for_each(Recording::flush)?;
                out.flush()?;
                lines.next().await
            }
        };
        let line = line.context("the agent went away")??;
        live |= matches!(line, Line::Header(_));
        if live && args.no_follow {
            return Ok(out.flush()?);
        }
        if live && let Some(recording) = &mut recording {
            recording.write(&line)?;
        }
        match &line {
            Line::Observation(observation) => {
                let summary = observation.fact.summary();
                if matches!(observation.fact, Fact::Lost { .. }) || filter.passes(&summary) {
                    print::event(&mut out, args.output, observation, &summary)?;
                }
            }
            Line::Header(header) if header.missed > 0 => {
                let missed = header.missed;
                let text = format!("LOST {missed} observations: this reader fell behind");
                print::gap(&mut out, args.output, header.state.now().wall, &text)?;
            }
            Line::Forgotten { before } => {
                let text = "LOST all earlier events: the agent keeps no more";
                print::gap(&mut out, args.output, before.wall, text)?;
            }
            Line::Header(_) => {}
        }
    }
}
