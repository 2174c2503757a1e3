//! `node-health events`.

mod filter;
mod record;

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use futures_util::{
    FutureExt, StreamExt,
    stream::{self, LocalBoxStream},
};
use jiff::Timestamp;
use node_health_core::{
    config::Config,
    facts::{Fact, Observation, Summary},
    sensor::{Sensor, SensorState},
    status::{Device, Status},
    text,
    time::Span,
};
use serde_json::json;
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::{SignalKind, signal},
};

use self::{filter::Filter, record::Recording};
use super::{
    client::{self, AgentArgs, NoAgent},
    terminal::{self, BAD, Format, json_line, paint, stamped},
};
use crate::{
    agent,
    proto::internal::{EventsRequest, Nothing},
    recorder::{self, recording::Line},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    /// Only these kinds: link, carrier, transmit, devlink, rdma, sandbox, pcie, topology
    #[arg(long, value_delimiter = ',')]
    kind: Vec<Sensor>,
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

type Lines = LocalBoxStream<'static, anyhow::Result<Line>>;

pub fn run(args: Args) -> anyhow::Result<()> {
    let runtime = agent::runtime()?;
    let result = runtime.block_on(async {
        let (mut interrupt, mut terminate) = (
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        );
        tokio::select! {
            result = show(&args) => result,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
            () = reader_gone() => Ok(()),
        }
    });
    runtime.shutdown_background();
    result
}

/// Ends when standard output is a pipe whose reader has closed it, with no need for another event.
async fn reader_gone() {
    // SAFETY: nothing in this process closes or replaces standard output.
    match unsafe { AsyncFd::register_with_interest(io::stdout(), Interest::ERROR) } {
        Ok(out) => drop(out.ready(Interest::ERROR).await),
        Err(_) => std::future::pending().await,
    }
}

async fn show(args: &Args) -> anyhow::Result<()> {
    let (mut lines, devices) = match from_agent(args).await {
        Err(error) if error.is::<NoAgent>() && args.since.is_none() => from_own_probes().await?,
        result => result?,
    };
    let filter = Filter::new(args, &devices);
    let mut recording = args.record.as_deref().map(Recording::create).transpose()?;
    let mut out = BufWriter::new(terminal::out());
    let mut live = false;
    loop {
        // Flushed whenever there is a pause, so that a storm costs few writes and a lone event none of its time.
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
        recording
            .iter_mut()
            .filter(|_| live)
            .try_for_each(|recording| recording.write(&line))?;
        match &line {
            Line::Observation(observation) => {
                let summary = observation.fact.summary();
                if matches!(observation.fact, Fact::Lost { .. }) || filter.passes(&summary) {
                    print(&mut out, args.output, observation, &summary)?;
                }
            }
            Line::Header(header) if header.missed > 0 => {
                let text = format!(
                    "LOST {} observations: this reader fell behind",
                    header.missed
                );
                mark(&mut out, args.output, header.state.now().wall, &text)?;
            }
            Line::Forgotten { before } => {
                mark(
                    &mut out,
                    args.output,
                    before.wall,
                    "LOST all earlier events: the agent keeps no more",
                )?;
            }
            Line::Header(_) => {}
        }
    }
}

async fn from_agent(args: &Args) -> anyhow::Result<(Lines, Vec<Device>)> {
    let mut agent = client::internal(args.agent.connect().await?);
    let since_millis = args.since.map_or(0, |since| {
        u64::try_from(since.0.as_millis()).unwrap_or(u64::MAX)
    });
    let lines = agent
        .events(EventsRequest { since_millis })
        .await
        .map_err(client::refusal)?
        .into_inner();
    let status = agent.status(Nothing {}).await.map_err(client::refusal)?;
    let status: Status = client::decode(status.get_ref())?;
    let lines = lines.map(|line| Line::parse(&line.map_err(client::refusal)?.json));
    Ok((lines.boxed_local(), status.devices))
}

/// Runs the sensors in this process, on every link, and writes to no state file or Node.
async fn from_own_probes() -> anyhow::Result<(Lines, Vec<Device>)> {
    let mut config = Config::default();
    config
        .links
        .include
        .push("*".parse().map_err(anyhow::Error::msg)?);
    let hub = agent::start_alone(config, None).await?;
    let lines = recorder::follow(hub.clone(), Span::default()).await;
    let snapshot = hub.snapshots().await.latest();
    let sensors = &snapshot.status.sensors;
    let (seeing, blind): (Vec<_>, Vec<_>) = sensors.iter().partition(|sensor| sensor.state.sees());
    for sensor in blind
        .iter()
        .filter(|sensor| sensor.state == SensorState::Failed)
    {
        eprintln!("no {} events: {}", sensor.name, sensor.detail);
    }
    ensure!(
        !seeing.is_empty(),
        "no agent is running, and no sensor works here; run `node-health doctor`"
    );
    let names: Vec<_> = seeing.iter().map(|sensor| sensor.name.as_str()).collect();
    eprintln!(
        "no agent is running; listening with sensors of our own: {}",
        names.join(", ")
    );
    Ok((
        lines.map(Ok).chain(stream::pending()).boxed_local(),
        snapshot.status.devices.clone(),
    ))
}

fn print(
    out: &mut impl Write,
    format: Format,
    observation: &Observation,
    summary: &Summary,
) -> anyhow::Result<()> {
    let Summary {
        kind,
        device,
        pod,
        text,
        failure,
        ..
    } = summary;
    let time = observation.at.wall;
    if format == Format::Json {
        let fields = &observation.fact;
        let line = json!({
            "time": time, "kind": kind, "device": device, "pod": pod, "failure": failure, "text": text, "fact": fields,
        });
        return json_line(out, &line);
    }
    let subject = text::clean(pod.as_deref().or(device.as_deref()).unwrap_or("-"), 320);
    let text = text::clean(text, 4096);
    let text = if *failure { paint(BAD, text) } else { text };
    let line = format!("{kind:<8}  {subject:<15}  {text}");
    Ok(writeln!(out, "{}", stamped(time, &line))?)
}

fn mark(out: &mut impl Write, format: Format, time: Timestamp, text: &str) -> anyhow::Result<()> {
    match format {
        Format::Json => json_line(
            out,
            &json!({"time": time, "kind": "lost", "failure": true, "text": text}),
        ),
        Format::Text => Ok(writeln!(out, "{}", stamped(time, &paint(BAD, text)))?),
    }
}
