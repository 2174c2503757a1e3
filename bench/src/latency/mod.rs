//! The time from the request that pulls a cable until a consumer learns of it.
//!
//! The agent and its baseline each have a network namespace, so that neither wakes for the other's
//! trials, and they take turns. The agent runs with its default thresholds.

pub mod grpc_relay;
mod load;
mod plot;
mod poller;
pub mod same_patch;
pub mod xid;

use std::{
    os::unix::net::UnixListener,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::try_join;
use node_health_agent::agent::runtime;
use node_health_api::proto::v1::{ClearAlertRequest, operator_client::OperatorClient};
use node_health_tests::{Agent, ApiServer, Lab, Process};

use crate::{
    Options,
    client::{self, BARE_NODE, Client, LINK},
    helper,
    network::{self, Cable},
    report::{self, time},
    samples::Samples,
};

const CONFIG: &str = "links: {include: ['eth*']}";

const OUR_NODE: &str = "ours";

/// The other NICs of a GPU node. They flap in the trials under load.
const OTHER_LINKS: usize = 8;

/// By then a new agent has freed the memory that only its start needed.
const REST: Duration = Duration::from_millis(2500);

/// The agent's latencies beside those of a baseline.
pub struct Comparison {
    title: &'static str,
    baseline: &'static str,
    ours: Samples,
    bare: Samples,
}

/// The links of one namespace.
struct Links {
    timed: Cable,
    others: Vec<Cable>,
}

impl Links {
    fn new(lab: &Lab) -> Result<Self> {
        Ok(Self {
            timed: Cable::new(lab, LINK)?,
            others: Cable::many(lab, "eth1", OTHER_LINKS)?,
        })
    }
    /// Makes the baseline's links in a new namespace, and starts its `relay` or `patcher` there.
    fn with_baseline(lab: &Lab, name: &str, to: &Path) -> Result<(Self, Process)> {
        let (links, netlink) =
            network::in_new_namespace(|| Ok((Self::new(lab)?, network::subscribe()?)))?;
        let process = helper::start(lab, name, &links.timed, to, netlink)?;
        Ok((links, process))
    }
}

pub fn run(options: &Options) -> Result<()> {
    let lab = Lab::new();
    let links = Links::new(&lab)?;
    let [watch, loaded_watch] = beside_relay(&lab, &links, |rig| to_watch(rig, options))?;
    grpc_relay::compare(&lab, &links, options)?;
    first_faults(&lab, &links, options)?;
    let [node, loaded_node] = to_node(&lab, &links, options)?;
    plot::draw(&options.plot, &[watch, node, loaded_watch, loaded_node])?;
    eprintln!("(the plot is in {})", options.plot.display());
    Ok(())
}

/// Runs `trials` with a new agent and a new relay.
fn beside_relay<T>(lab: &Lab, links: &Links, trials: impl FnOnce(&Rig) -> Result<T>) -> Result<T> {
    let path = lab.folder("relay").join("socket");
    let listener = UnixListener::bind(&path)?;
    let (bare_links, _relay) = Links::with_baseline(lab, "relay", &path)?;
    let agent = Agent::with_config(lab, CONFIG);
    trials(&Rig {
        baseline: "bare relay",
        agent: &agent,
        sides: [
            (links, Client::watch(&agent.socket())?),
            (&bare_links, Client::relay(listener.accept()?.0)),
        ],
    })
}

/// Times the first fault of each run. It matters most, and none of its code is in the caches yet.
fn first_faults(lab: &Lab, links: &Links, options: &Options) -> Result<()> {
    let mut times = Vec::new();
    for trial in 0..options.trials(16) {
        beside_relay(lab, links, |rig| {
            times.push(rig.pull_both(trial, || REST)?);
            links.timed.set(true)
        })?;
    }
    let title = "To a Watch client, the first fault of a run";
    Comparison::new(title, "bare relay", &times).report("median", 0.5, Some(2.5));
    Ok(())
}

fn to_watch(rig: &Rig, options: &Options) -> Result<[Comparison; 2]> {
    let quiet = rig.compare("To a Watch client", options.trials(1000))?;
    quiet.report("median", 0.5, Some(1.5));
    quiet.report("p99", 0.99, Some(5.0));
    let loaded = rig.compare_under_load("To a Watch client, under load", options.trials(500))?;
    Ok([quiet, loaded])
}

fn to_node(lab: &Lab, links: &Links, options: &Options) -> Result<[Comparison; 2]> {
    // The audit log would slow both sides, and so flatter the ratio.
    let api = ApiServer::with(lab, "192.0.2.1", &["--audit-log-path="]);
    let kubeconfig = api.kubeconfig();
    api.create_node(OUR_NODE);
    api.create_node(BARE_NODE);
    let (bare_links, _patcher) = Links::with_baseline(lab, "patcher", &kubeconfig)?;
    let agent = Agent::builder(lab).config(CONFIG);
    let agent = agent.kubernetes(OUR_NODE, &kubeconfig).start();
    api.wait_condition(OUR_NODE, "NetworkLinkProblem", "False");
    api.wait_condition(BARE_NODE, "LinkDown", "False");
    // Each comparison has new clients, which hold no update of an earlier one.
    let rig = || {
        anyhow::Ok(Rig {
            baseline: "bare PATCH",
            agent: &agent,
            sides: [
                (links, Client::node(&kubeconfig, OUR_NODE)?),
                (&bare_links, Client::node(&kubeconfig, BARE_NODE)?),
            ],
        })
    };
    let quiet = rig()?.compare("To a Node watcher", options.trials(300))?;
    quiet.report("median", 0.5, Some(1.25));
    quiet.report("p99", 0.99, None);
    same_patch::compare(lab, links, &agent, &api, options)?;
    let (ours, polled) = (quiet.ours.median(), poller::measure(lab, &api)?.median());
    report::figure(
        "Lead over a poller at 1 s, median",
        format!("{} sooner ({:.0}×)", time(polled - ours), polled / ours),
        format!("{} (poller)", time(polled)),
    );
    let loaded = rig()?.compare_under_load("To a Node watcher, under load", options.trials(200))?;
    Ok([quiet, loaded])
}

/// The agent and a baseline, each with links to pull and a client that waits for the update.
struct Rig<'a> {
    baseline: &'static str,
    agent: &'a Agent,
    /// The agent's, then the baseline's.
    sides: [(&'a Links, Client); 2],
}

impl Rig<'_> {
    /// Pulls each side's cable after a pause, and returns the seconds until its client knew.
    /// The side that goes first alternates with `trial`.
    fn pull_both(&self, trial: usize, pause: fn() -> Duration) -> Result<[f64; 2]> {
        let mut times = [0.0; 2];
        for side in [trial % 2, 1 - trial % 2] {
            let (links, client) = &self.sides[side];
            sleep(pause());
            let pulled = Instant::now();
            links.timed.set(false)?;
            times[side] = (client.wait_link(LINK, true)? - pulled).as_secs_f64();
        }
        Ok(times)
    }

    fn compare(&self, title: &'static str, trials: usize) -> Result<Comparison> {
        let runtime = runtime()?;
        let channel = runtime.block_on(client::channel(&self.agent.socket()))?;
        // Clearing the alerts spares each trial the 5 s hold and the damping of a flapping link.
        let clear = async |id: &str| {
            let (id, target) = (id.into(), LINK.into());
            let mut operator = OperatorClient::new(channel.clone());
            match operator.clear_alert(ClearAlertRequest { id, target }).await {
                Err(status) if status.code() != tonic::Code::NotFound => Err(status),
                _ => Ok(()),
            }
        };
        // A random pause lets each side start from rest, and out of step with the scheduler's tick.
        let pause = || Duration::from_micros(fastrand::u64(4000..8000));
        let mut times = Vec::new();
        for trial in 0..trials {
            times.push(self.pull_both(trial, pause)?);
            for (links, _) in &self.sides {
                links.timed.set(true)?;
                while !links.timed.has_carrier()? {}
            }
            runtime.block_on(try_join(clear("LinkDown"), clear("LinkFlapping")))?;
            for (_, client) in &self.sides {
                client.wait_link(LINK, false)?;
            }
        }
        Ok(Comparison::new(title, self.baseline, &times))
    }

    fn compare_under_load(&self, title: &'static str, trials: usize) -> Result<Comparison> {
        let storming = self.sides.each_ref().map(|(links, _)| &links.others[..]);
        let (comparison, rate) = load::during(storming, || self.compare(title, trials))?;
        comparison.report("median", 0.5, Some(2.5));
        comparison.report("p99", 0.99, Some(3.0));
        let rate = format!("{rate:.0}");
        report::figure("The storm, in carrier changes a second", &rate, &rate);
        Ok(comparison)
    }
}

impl Comparison {
    fn new(title: &'static str, baseline: &'static str, times: &[[f64; 2]]) -> Self {
        let [ours, bare] = Samples::columns(times);
        Self {
            title,
            baseline,
            ours,
            bare,
        }
    }

    /// Prints one quantile. `most` is the target, if any, for its ratio to the baseline's.
    fn report(&self, name: &str, share: f64, most: Option<f64>) {
        let (ours, bare) = (self.ours.quantile(share), self.bare.quantile(share));
        let (measure, ratio) = (format!("{}, {name}", self.title), ours / bare);
        let ours = format!("{} ({ratio:.2}×)", time(ours));
        let bare = format!("{} ({})", time(bare), self.baseline);
        match most {
            Some(most) => report::judged(&measure, ours, bare, &format!("{most}×"), ratio <= most),
            None => report::figure(&measure, ours, bare),
        }
    }
}
