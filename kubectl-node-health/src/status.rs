//! `kubectl node-health status`.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    pin::pin,
    time::Duration,
};

use anyhow::Result;
use futures_util::StreamExt;
use jiff::Timestamp;
use kube::{
    ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event, watcher},
    },
};
use node_health_api::terminal;
use tokio::time::{MissedTickBehavior, interval};

use crate::{
    cluster::{Cluster, Node, PAGE},
    fleet::Fleet,
    node::NodeReport,
    screen,
};

/// With `--watch`, the most often that the status is made again.
const REDRAW: Duration = Duration::from_secs(1);

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long, value_enum, default_value = "text")]
    output: Output,
    /// Choose the nodes by label, such as rack=r12
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
    /// Go on, and show the status again whenever it changes
    #[arg(short, long)]
    watch: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Output {
    Text,
    /// Text, with every group and name
    Wide,
    Json,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    if args.watch {
        return watch(cluster, &args).await;
    }
    let nodes = cluster
        .list(args.selector.as_deref(), |it| {
            NodeReport::new(&it, &cluster.prefix)
        })
        .await?;
    print(&Fleet::new(nodes.iter(), Timestamp::now()), args.output)
}

fn print(fleet: &Fleet, output: Output) -> Result<()> {
    let out = &mut terminal::out();
    match output {
        Output::Json => writeln!(out, "{}", serde_json::to_string_pretty(fleet)?)?,
        _ => screen::print(out, fleet, output == Output::Wide)?,
    }
    Ok(())
}

async fn watch(cluster: &Cluster, args: &Args) -> Result<()> {
    let mut config = watcher::Config::default().page_size(PAGE).timeout(60);
    config.label_selector.clone_from(&args.selector);
    let mut events = pin!(watcher(cluster.nodes.clone(), config).default_backoff());
    let entry = |node: &Node| (node.name_any(), NodeReport::new(node, &cluster.prefix));
    let (mut listed, mut nodes, mut shown) = (BTreeMap::new(), None, None);
    let mut redraw = interval(REDRAW);
    redraw.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let redraws = io::stdout().is_terminal() && args.output != Output::Json;
    loop {
        tokio::select! {
            Some(event) = events.next() => match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(node)) => listed.extend([entry(&node)]),
                Ok(Event::InitDone) => {
                    nodes = Some(std::mem::take(&mut listed));
                    redraw.reset_immediately();
                }
                Ok(Event::Apply(node)) => nodes.iter_mut().for_each(|it| it.extend([entry(&node)])),
                Ok(Event::Delete(node)) => nodes.iter_mut().for_each(|it| drop(it.remove(&node.name_any()))),
                Err(error) => check(cluster, error)?,
            },
            _ = redraw.tick() => {
                let fleet = nodes.as_ref().map(|it| Fleet::new(it.values(), Timestamp::now()));
                // On a terminal the ages are kept current too.
                if let Some(fleet) = fleet.filter(|it| redraws || shown.as_ref() != Some(it)) {
                    match args.output {
                        _ if redraws => write!(io::stdout(), "{CLEAR_SCREEN}")?,
                        Output::Text | Output::Wide if shown.is_some() => writeln!(io::stdout())?,
                        _ => {}
                    }
                    print(&fleet, args.output)?;
                    shown = Some(fleet);
                }
            }
        }
    }
}

/// A stale screen would look like a quiet fleet, so a cluster that cannot be reached ends the command.
/// After a watch that has merely broken or expired, the watcher starts another.
fn check(cluster: &Cluster, error: watcher::Error) -> Result<()> {
    match error {
        watcher::Error::InitialListFailed(error) => Err(cluster.describe("list", &error)),
        watcher::Error::WatchStartFailed(error) => Err(cluster.describe("watch", &error)),
        watcher::Error::WatchError(status) if status.code != 410 => {
            Err(cluster.describe("watch", &kube::Error::Api(status)))
        }
        _ => Ok(()),
    }
}
