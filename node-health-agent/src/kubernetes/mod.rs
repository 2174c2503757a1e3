//! The code that uses the Kubernetes API. `marks`, `plan` and `event_queue` decide what to write,
//! and do no I/O.

pub mod access;
mod answers;
pub mod cleanup;
mod denied;
pub mod election;
mod event_queue;
mod events;
pub mod marks;
pub mod node;
mod obsolete;
pub mod plan;
pub mod pods;
mod publisher;
pub mod requests;
pub mod resource_slices;
mod summary;
pub mod taint_rules;
#[cfg(test)]
mod tests;
mod throttle;
mod watch;

use std::{
    error::Error,
    iter,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow};
use http::{HeaderValue, header::USER_AGENT};
use kube::{
    Client,
    api::PostParams,
    client::ClientBuilder,
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
    runtime::watcher,
};
use node_health_api::text;
use serde_json::Value;
use smol_str::SmolStr;
use tokio::time::timeout;
use tower::layer::layer_fn;

use self::throttle::Throttle;
use crate::hub::Handle;

/// For each request but a watch. An API server that hangs must not hold a write for ever.
const REQUEST_LIMIT: Duration = Duration::from_secs(10);

/// The API server ends each watch after this many seconds. A watch of a quiet object brings nothing
/// else, so only a missing end, 5 s later, shows that its connection has gone deaf.
pub const WATCH_SECONDS: u32 = 40;

/// Which Node this is, and how to reach its cluster.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub node_name: String,
    pub kubeconfig: Option<PathBuf>,
}

/// Makes a client. It sends no request, so it works while the API server is down.
pub async fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<Client> {
    let mut config = match kubeconfig {
        Some(path) => {
            let read = async {
                let file = Kubeconfig::read_from(path)?;
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await
            };
            read.await.map_err(|error| anyhow!("cannot use the kubeconfig {}: {error}", path.display()))?
        }
        None => kube::Config::infer().await.map_err(|_| {
            anyhow!("found no way to a cluster: give --kubeconfig, or run in a pod with a service account")
        })?,
    };
    // We retry by ourselves, with the newest verdict.
    config.default_retry = false;
    config.connect_timeout = Some(REQUEST_LIMIT);
    let agent = HeaderValue::from_static(concat!("node-health/", env!("CARGO_PKG_VERSION")));
    config.headers.push((USER_AGENT, agent));
    let builder = ClientBuilder::try_from(config).context("cannot make a Kubernetes client")?;
    Ok(builder.with_layer(&layer_fn(Throttle::new)).build())
}

/// Keeps the Node and its Events in step with the hub, on the present runtime. `obsolete`
/// names the conditions that a later release maintained, by the state file. `id` tells this agent
/// from another of the same Node.
pub fn start(client: Client, node_name: String, id: SmolStr, hub: &Handle, obsolete: Vec<SmolStr>) {
    let (name, notices) = (node_name.clone(), hub.notices());
    tokio::spawn(events::run(client.clone(), name, hub.clone(), notices));
    tokio::spawn(publisher::run(client, node_name, id, hub.clone(), obsolete));
}

/// Runs a request within the time limit.
pub(crate) async fn limited<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let late = |_| kube::Error::Service(format!("no answer in {REQUEST_LIMIT:?}").into());
    timeout(REQUEST_LIMIT, request).await.map_err(late)?
}

/// Posts an object that we hold as plain JSON.
async fn create(client: &Client, path: &str, object: &Value) -> kube::Result<Value> {
    let body = object.to_string().into_bytes();
    let request = Request::new(path).create(&PostParams::default(), body);
    limited(client.request(request.map_err(kube::Error::BuildRequest)?)).await
}

/// The cause in a few words, with the fix where there is one.
pub fn describe(error: &kube::Error) -> String {
    let cause = match error {
        kube::Error::Api(status) if status.code == 403 => {
            let message = &status.message;
            format!("{message}; `node-health doctor` lists the permissions that it needs")
        }
        kube::Error::Api(status) => format!("{} ({})", status.message, status.code),
        _ => {
            let causes = iter::successors(Some(error as &dyn Error), |&error| error.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    };
    text::clean(&cause, 512)
}

/// Like [`describe`], but without the advice to run `doctor`, which suits only a running agent.
pub fn cause(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => text::clean(&status.message, 512),
        _ => describe(error),
    }
}

/// The settings of every watch.
pub fn watch_config() -> watcher::Config {
    watcher::Config::default().timeout(WATCH_SECONDS)
}

/// `None` for an error that a new list fixes, such as a version that has expired.
pub fn failed_request(error: watcher::Error) -> Option<kube::Error> {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => Some(error),
        _ => None,
    }
}

/// Pauses between tries: they double up to a limit, and vary so that a fleet falls out of step.
#[derive(Debug, Default)]
pub struct Backoff(u32);

impl Backoff {
    const FIRST: Duration = Duration::from_millis(250);
    const LAST: Duration = Duration::from_secs(10);

    /// Enough tries to reach the longest pause, and then to wait that long a few times.
    const STEPS: u32 = 12;

    fn is_at_limit(&self) -> bool {
        self.0 == Self::STEPS
    }

    pub(crate) fn next(&mut self) -> Duration {
        let pause = (Self::FIRST * (1 << self.0)).min(Self::LAST);
        self.0 = (self.0 + 1).min(Self::STEPS);
        pause.mul_f32(0.5 + fastrand::f32() / 2.0)
    }
}
