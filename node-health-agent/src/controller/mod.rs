//! `node-health controller`: the I/O around the decisions in [`node_health_core::fleet`].

mod http;
mod nodes;
mod pods;
mod taints;
mod watch;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::future::join_all;
use kube::{Api, Client, api::ListParams};
use node_health_core::{
    fleet::{Controller, Counts, Input, ROUND, Settings},
    model::{BootTime, Span},
};
use tokio::{
    sync::watch::Sender,
    time::{sleep, timeout},
};

use crate::{
    agent, clock,
    kubernetes::{self, node::Node},
    outputs::http::HttpOptions,
};

pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    pub namespace: Option<String>,
    pub silent_after: Span,
    /// With its closing slash.
    pub prefix: String,
    pub taint_devices: bool,
    pub http: HttpOptions,
}

/// What the tasks share. They all run on one thread.
#[derive(Clone)]
struct Shared(Arc<Mutex<State>>);

struct State {
    controller: Controller,
    /// When the API server last answered a check.
    contact: Option<BootTime>,
    /// How old that may be.
    contact_limit: Span,
    counts: Counts,
    writes: nodes::Outcomes,
    devices: nodes::Devices,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn observe(&self, input: Input) {
        self.lock().controller.observe(input, clock::now());
    }
}

impl State {
    fn has_contact(&self) -> bool {
        self.contact
            .is_some_and(|at| clock::boot().since(at) <= self.contact_limit)
    }
}

/// Runs until SIGTERM or SIGINT.
pub fn run(options: Options) -> anyhow::Result<()> {
    agent::end_on_panic();
    let settings = Settings {
        silent_after: options.silent_after,
        watches_pods: options.namespace.is_some(),
    };
    let check_interval = (options.silent_after.0 / 12).clamp(ROUND.0, Duration::from_secs(10));
    let shared = Shared(Arc::new(Mutex::new(State {
        controller: Controller::new(settings),
        contact: None,
        contact_limit: Span(check_interval * 3),
        counts: Counts::default(),
        writes: nodes::Outcomes::default(),
        devices: nodes::Devices::default(),
    })));
    agent::runtime()?.block_on(async {
        let stop_signal = agent::stop_signal()?;
        let client = kubernetes::connect(options.kubeconfig.as_deref()).await?;
        options.http.serve(http::router(&shared)).await?;
        let (nodes, is_in_doubt) = (Api::all(client.clone()), Sender::new(false));
        let taints = async {
            match options.taint_devices {
                true => taints::run(&client, &options.prefix, &shared).await,
                false => taints::remove_old(&client, &options.prefix).await,
            }
        };
        let tasks = async {
            tokio::join!(
                check_contact(&client, check_interval, &shared),
                nodes::follow(&nodes, &options.prefix, &shared),
                pods::follow_agents(&client, options.namespace.as_deref(), &shared),
                pods::follow_starts(&client, &is_in_doubt, &shared),
                decide(&nodes, &options.prefix, &is_in_doubt, &shared),
                taints,
            )
        };
        tokio::select! {
            _ = tasks => {}
            () = stop_signal => {}
        }
        Ok(())
    })
}

async fn decide(nodes: &Api<Node>, prefix: &str, is_in_doubt: &Sender<bool>, shared: &Shared) {
    loop {
        let writes = {
            let mut state = shared.lock();
            if state.has_contact() {
                let round = state.controller.decide(clock::now());
                log_changes(&state.counts, &round.counts);
                state.counts = round.counts;
                let now = state.counts.in_doubt > 0;
                is_in_doubt.send_if_modified(|before| std::mem::replace(before, now) != now);
                round.writes
            } else {
                Vec::new()
            }
        };
        let writes = writes
            .into_iter()
            .map(|it| nodes::write(nodes, prefix, it, shared));
        tokio::join!(sleep(ROUND.0), join_all(writes));
    }
}

fn log_changes(before: &Counts, now: &Counts) {
    let shown = |it: &Counts| {
        (
            it.shared,
            it.local,
            it.silent,
            it.unreadable.values().sum::<usize>(),
        )
    };
    if shown(before) != shown(now) {
        let (nodes, (shared, local, silent, unreadable)) = (now.nodes, shown(now));
        tracing::info!(
            "of {nodes} Nodes, {shared} share a failure, {local} fail alone, {silent} have a silent \
             agent, and {unreadable} have a summary that cannot be read"
        );
    }
}

/// A watch that hears nothing looks the same as a quiet cluster, so contact is checked apart.
async fn check_contact(client: &Client, interval: Duration, shared: &Shared) {
    let nodes = Api::<Node>::all(client.clone());
    // By name, which costs the API server one key. That no Node has this name does not matter.
    let params = ListParams::default().fields("metadata.name=node-health-controller");
    let mut problem = watch::Problem::default();
    loop {
        let answer = timeout(interval * 2, nodes.list(&params)).await;
        let cause = match answer {
            Ok(answer) => answer.err().map(|error| kubernetes::cause(&error)),
            Err(_) => Some(format!("no answer in {}", Span(interval * 2))),
        };
        // After a gap too, as when this process was stopped: it may have missed the agents' writes.
        if cause.is_some() || !shared.lock().has_contact() {
            shared.observe(Input::ContactLost);
        }
        shared.lock().contact = cause.is_none().then(clock::boot);
        problem.report("list the Nodes", cause);
        sleep(interval).await;
    }
}
