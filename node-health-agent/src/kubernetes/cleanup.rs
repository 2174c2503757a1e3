//! Removes the agent's conditions, labels and annotations from Nodes. No agent needs to be running.

use std::collections::BTreeSet;

use anyhow::anyhow;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde_json::Value;

use super::{
    Backoff, cause, limited,
    marks::{Marks, Ownership, is_message},
    node::{self, Node},
    obsolete,
};

/// Nodes in one answer. A Node can be 50 KiB, and the job has the agent's memory limit.
const PAGE: u32 = 100;

/// Writes under way at once.
const WRITERS: usize = 8;

/// How many times to try a request that the API server is too busy for, or does not answer.
const TRIES: usize = 4;

#[derive(Debug, Default)]
pub struct Report {
    pub seen: usize,
    pub cleaned: usize,
    /// Each Node's name, with the cause.
    pub failed: Vec<(String, String)>,
}

/// Cleans every Node, or `only` one. A failure on one Node does not stop the others.
pub async fn run(client: Client, prefix: &str, only: Option<&str>) -> anyhow::Result<Report> {
    let nodes = &Api::<Node>::all(client);
    let mut params = ListParams::default().limit(PAGE);
    params.field_selector = only.map(|name| format!("metadata.name={name}"));
    let mut report = Report::default();
    loop {
        let page = retried(|| limited(nodes.list(&params))).await;
        let page = page.map_err(|error| anyhow!("cannot list the Nodes: {}", cause(&error)))?;
        report.seen += page.items.len();
        let patch = |node: &Node| Some((node.name_any(), removal(node, prefix)?));
        let patches = page.items.iter().filter_map(patch);
        let writes = stream::iter(patches).map(async |(name, patch)| {
            let result = retried(|| node::patch(nodes, &name, &patch)).await;
            (name, result)
        });
        let mut writes = std::pin::pin!(writes.buffer_unordered(WRITERS));
        while let Some((name, result)) = writes.next().await {
            match result {
                Ok(_) => report.cleaned += 1,
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                Err(error) => report.failed.push((name, cause(&error))),
            }
        }
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(report);
        }
    }
}

/// `None` if the Node has nothing of ours.
fn removal(node: &Node, prefix: &str) -> Option<Value> {
    let ownership = Ownership {
        prefixes: [prefix.to_owned()].into(),
        ..Ownership::default()
    };
    let mut present = Marks::on(node, &ownership);
    let is_message = |key: &str| key.strip_prefix(prefix).is_some_and(is_message);
    let messages = Marks::select(node, |_| false, |_, _| false, is_message);
    present.annotations.extend(messages.annotations);
    let obsolete = obsolete::find(node, prefix, &[], &BTreeSet::new());
    present.conditions.extend(obsolete.conditions);
    present.labels.extend(obsolete.labels);
    present.annotations.extend(obsolete.annotations);
    Marks::default().patch(&present, Timestamp::now(), false)
}

async fn retried<T>(request: impl AsyncFn() -> kube::Result<T>) -> kube::Result<T> {
    let mut backoff = Backoff::default();
    for _ in 1..TRIES {
        match request().await {
            Err(kube::Error::Api(status)) if status.code < 500 && status.code != 429 => {
                return Err(kube::Error::Api(status));
            }
            Err(_) => tokio::time::sleep(backoff.next()).await,
            done => return done,
        }
    }
    request().await
}
