//! Watches our own Node, and sends the patches that the planner decides on.

use std::pin::pin;

use futures_util::StreamExt;
use kube::{
    Api, Client,
    runtime::watcher::{self, Event, watcher},
};
use node_health_core::{
    config::Mode,
    facts::{Fact, NodeView},
    operator::Command,
    text,
    time::Span,
};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use super::{
    Backoff, describe,
    marks::{CLEAR, SILENCE_UNTIL},
    node::{self, Node},
    plan::{Decision, Planner},
};
use crate::{clock, hub::Handle};

/// The Node as last seen; `None` if it does not exist, or before the first answer.
type Seen = watch::Sender<Option<Node>>;

/// Alert ids taken from one `clear` annotation.
const MAX_CLEARED: usize = 64;

pub async fn run(client: Client, name: String, hub: Handle) {
    let (nodes, seen) = (Api::all(client), Seen::new(None));
    tokio::join!(
        follow(&nodes, &name, &seen, &hub),
        write(&nodes, &name, &seen, &hub),
        inform(&seen, &hub),
        obey_clear(&nodes, &name, &seen, &hub),
    );
}

async fn follow(nodes: &Api<Node>, name: &str, seen: &Seen, hub: &Handle) {
    // From the API server's cache, so that a fleet's restart does not reach etcd.
    let config = watcher::Config::default()
        .fields(&format!("metadata.name={name}"))
        .any_semantic();
    let mut backoff = Backoff::default();
    loop {
        let mut events = pin!(watcher(nodes.clone(), config.clone()));
        let mut listed = None;
        let error = loop {
            match events.next().await {
                Some(Ok(Event::Init)) => listed = None,
                Some(Ok(Event::InitApply(node))) => listed = Some(node),
                Some(Ok(Event::Apply(node))) => {
                    backoff = Backoff::default();
                    if seen.borrow().is_none() {
                        hub.warn("node", None).await;
                    }
                    update(seen, node);
                }
                Some(Ok(Event::InitDone | Event::Delete(_))) => {
                    let absent = format!("there is no Node {name:?} yet; check --node-name");
                    hub.warn("node", listed.is_none().then_some(absent)).await;
                    seen.send_replace(listed.take());
                }
                Some(Err(error)) => break error,
                None => return,
            }
        };
        let cause = match error {
            watcher::Error::InitialListFailed(error)
            | watcher::Error::WatchStartFailed(error)
            | watcher::Error::WatchFailed(error) => Some(describe(&error)),
            // Such as a version that has expired, which a new list cures.
            _ => None,
        };
        hub.warn(
            "node",
            cause.map(|cause| format!("cannot watch the Node, and will try again: {cause}")),
        )
        .await;
        sleep(backoff.next()).await;
    }
}

/// The watch and the answers to our own writes overtake each other.
fn update(seen: &Seen, node: Node) {
    seen.send_if_modified(|seen| {
        let newer = seen
            .as_ref()
            .and_then(Node::version)
            .zip(node.version())
            .is_none_or(|(old, new)| new > old);
        if newer {
            *seen = Some(node);
        }
        newer
    });
}

async fn write(nodes: &Api<Node>, name: &str, seen: &Seen, hub: &Handle) {
    let mut snapshots = hub.snapshots().await;
    let mut snapshot = snapshots.next().await;
    let mut node = seen.subscribe();
    let mut planner = Planner::new(fastrand::Rng::new());
    let mut failing: Option<Backoff> = None;
    loop {
        let decision = node
            .borrow_and_update()
            .as_ref()
            .map(|node| planner.decide(&snapshot, node, clock::now()));
        let Some(Decision::Write { patch, news }) = decision else {
            if failing.take().is_some() {
                hub.warn("nodeWrite", None).await;
            }
            tokio::select! {
                next = snapshots.next() => snapshot = next,
                _ = node.changed() => {}
                () = clock::sleep_until(if let Some(Decision::Wait(until)) = decision { until } else { None }) => {}
            }
            continue;
        };
        let result = node::patch(nodes, name, &patch).await;
        let latency = (news && result.is_ok()).then(|| clock::boot().since(snapshot.cause).0);
        hub.metrics.node_write(result.is_ok(), latency);
        match result {
            Ok(written) => {
                planner.written(clock::boot());
                update(seen, written);
            }
            Err(error) => {
                let warning = format!(
                    "cannot write to the Node, and will try again: {}",
                    describe(&error)
                );
                hub.warn("nodeWrite", Some(warning)).await;
                sleep(failing.get_or_insert_default().next()).await;
            }
        }
        snapshot = snapshots.latest();
    }
}

/// Tells the engine whether the Node is Ready, and of a silence set on it.
async fn inform(seen: &Seen, hub: &Handle) {
    let (mut node, mut config) = (seen.subscribe(), hub.config());
    let mut told = None;
    loop {
        tokio::select! {
            _ = node.changed() => {}
            _ = config.changed() => {}
        }
        let key = format!("{}{SILENCE_UNTIL}", config.borrow().kubernetes.prefix());
        let read = |node: &Node| {
            let ready = node.condition("Ready").map(|ready| ready.status == "True");
            (ready, node.annotation(&key).map(str::to_owned))
        };
        let Some(now) = node
            .borrow()
            .as_ref()
            .map(read)
            .filter(|now| told.as_ref() != Some(now))
        else {
            continue;
        };
        let (ready, until) = told.insert(now);
        let parsed = until.as_deref().map(|until| {
            until.trim().parse().map_err(|_| {
                format!(
                    "{key}={:?} is ignored: write a time such as 2030-01-31T18:00:00Z",
                    text::clean(until, 64)
                )
            })
        });
        hub.warn("silence", parsed.clone().and_then(Result::err))
            .await;
        hub.tell(Fact::Node(NodeView {
            ready: *ready,
            silence_until: parsed.and_then(Result::ok),
        }))
        .await;
    }
}

/// Clears the alerts that the `clear` annotation names, and then removes it.
async fn obey_clear(nodes: &Api<Node>, name: &str, seen: &Seen, hub: &Handle) {
    hub.snapshots().await;
    let (mut node, mut config) = (seen.subscribe(), hub.config());
    let (mut obeyed, mut backoff) = (None, Backoff::default());
    loop {
        let (key, mode) = {
            let config = config.borrow_and_update();
            (
                format!("{}{CLEAR}", config.kubernetes.prefix()),
                config.mode(),
            )
        };
        let read = |node: &Node| {
            Some((
                node.annotation(&key)?.to_owned(),
                node.metadata.resource_version.clone(),
            ))
        };
        // Switched off, we could not remove it, and would obey it again at every start.
        let asked = node
            .borrow_and_update()
            .as_ref()
            .and_then(read)
            .filter(|_| mode == Mode::Active);
        let ids = asked.as_ref().map(|(ids, _)| ids.clone());
        if std::mem::replace(&mut obeyed, ids) != obeyed {
            for id in obeyed
                .iter()
                .flat_map(|ids| ids.split(','))
                .take(MAX_CLEARED)
            {
                let id = text::clean(id.trim(), 64).into();
                // An alert that this node does not have is no error: the annotation may go to a whole rack.
                let (reply, _) = hub.command(Command::Clear { id, target: None }).await;
                tracing::info!(
                    "{key}: {}",
                    reply.map_or_else(|refusal| refusal.to_string(), |done| done.message)
                );
            }
        }
        let mut retry = None;
        if let Some((_, version)) = asked {
            // With the version, so that a request made meanwhile is not removed unread.
            let patch =
                json!({"metadata": {"resourceVersion": version, "annotations": {key: null}}});
            match node::patch(nodes, name, &patch).await {
                Ok(written) => {
                    (obeyed, backoff) = (None, Backoff::default());
                    update(seen, written);
                }
                Err(_) => retry = Some(clock::boot() + Span(backoff.next())),
            }
        }
        tokio::select! {
            _ = node.changed() => {}
            _ = config.changed() => {}
            () = clock::sleep_until(retry) => {}
        }
    }
}
