//! Answers the requests of `kubectl node-health`. [`node_health_api::request`] describes the exchange.

use std::{collections::BTreeMap, time::Duration};

use anstream::adapter::strip_str;
use jiff::{SignedDuration, Timestamp};
use kube::Api;
use node_health_api::{
    request::{Answer, NO_SUCH_ALERT, Question, REPLY, REQUEST, Request},
    summary::{self, Summary},
    terminal::Format,
};
use node_health_core::{
    model::{Command, Refusal},
    signals::Fact,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    Backoff, describe,
    node::{self, Node},
    requests::Reading,
    watch::{NodeWatch, update},
};
use crate::{hub::Handle, reports};

/// The plugin has given up on an older `clear`, or was killed, and the fault may be a new one by now.
const MAX_AGE: SignedDuration = SignedDuration::from_mins(2);

const STALE: &str = "the request is from before the agent's start, or over 2 min old by the node's clock; \
    try again, or compare the clocks";

/// Of two agents on a Node, the one that does not write lets the other answer first.
const STANDBY_WAIT: Duration = Duration::from_secs(3);

/// Bounds the writes and the work that requests can cause.
const PAUSE: Duration = Duration::from_millis(200);

/// It answers in every mode: a person has asked, and nothing acts on the reply.
pub async fn run(nodes: &Api<Node>, name: &str, id: &str, watch: &NodeWatch, hub: &Handle) {
    let started = Timestamp::now();
    hub.snapshots().await;
    let (mut changes, mut backoff) = (watch.subscribe(), Backoff::default());
    // Kept until it is written, so that a failed write does not carry a request out twice.
    let mut unsent: Option<Value> = None;
    loop {
        let prefix = hub.config().borrow().kubernetes.prefix();
        let has_work = |node: &&Node| {
            waiting(node, &prefix).is_some() || node.annotation(&(prefix.clone() + REPLY)).is_some()
        };
        let node = changes
            .borrow_and_update()
            .as_ref()
            .filter(has_work)
            .cloned();
        if let Some(node) = node.as_ref().filter(|it| is_anothers(it, &prefix, id)) {
            sleep(STANDBY_WAIT).await;
            if changes
                .borrow()
                .as_ref()
                .and_then(|it| waiting(it, &prefix))
                != waiting(node, &prefix)
            {
                continue;
            }
        }
        if let Some(node) = node.filter(|_| unsent.is_none()) {
            unsent = Some(
                json!({"metadata": {"annotations": reply(&node, name, &prefix, started, hub).await}}),
            );
        }
        let Some(patch) = &unsent else {
            let _ = changes.changed().await;
            continue;
        };
        match node::patch(nodes, name, patch).await {
            Ok(written) => {
                (unsent, backoff) = (None, Backoff::default());
                update(watch, written);
                sleep(PAUSE).await;
            }
            Err(error) => {
                if !backoff.is_at_limit() {
                    tracing::warn!(
                        "cannot answer kubectl node-health yet: {}",
                        describe(&error)
                    );
                }
                // A reply that was refused, as for its size, would be refused again.
                if matches!(error, kube::Error::Api(ref status) if status.code < 500 && status.code != 429)
                {
                    unsent.iter_mut().for_each(|it| {
                        it["metadata"]["annotations"][prefix.clone() + REPLY] = Value::Null
                    });
                }
                sleep(backoff.next()).await;
            }
        }
    }
}

/// Whether the Node's summary is that of another agent than `id`.
fn is_anothers(node: &Node, prefix: &str, id: &str) -> bool {
    let summary = node.annotation(&format!("{prefix}{}", summary::ANNOTATION));
    summary
        .and_then(|it| Summary::parse(it).ok()?.agent)
        .is_some_and(|writer| writer != id)
}

/// The key and value of the first request.
fn waiting<'a>(node: &'a Node, prefix: &str) -> Option<(&'a String, &'a String)> {
    let mut annotations = node.metadata.annotations.iter().flatten();
    annotations.find(|(key, _)| {
        key.strip_prefix(prefix)
            .is_some_and(|it| it.starts_with(REQUEST))
    })
}

/// The annotations that answer the first request and remove it, or else remove the last reply.
async fn reply(
    node: &Node,
    name: &str,
    prefix: &str,
    started: Timestamp,
    hub: &Handle,
) -> BTreeMap<String, Option<String>> {
    let mut annotations = BTreeMap::from([(format!("{prefix}{REPLY}"), None)]);
    let Some((key, value)) = waiting(node, prefix) else {
        return annotations;
    };
    annotations.insert(key.clone(), None);
    if let Some(request) = Request::parse(value) {
        // The API server's time for it moves with any later request, and the plugin's clock may be ahead.
        let written = node
            .written
            .get(key)
            .and_then(|at| at.checked_add(Duration::from_secs(1)).ok());
        let made = written.map_or(request.at, |at| at.min(request.at));
        let is_stale = made < started || Timestamp::now().duration_since(made) > MAX_AGE;
        let answer = match is_stale && matches!(request.question, Question::Clear { .. }) {
            true => Err(STALE.into()),
            false => answer(&request.question, node, name, prefix, hub).await,
        };
        annotations.insert(format!("{prefix}{REPLY}"), request.reply(&answer));
    }
    annotations
}

async fn answer(
    question: &Question,
    node: &Node,
    name: &str,
    prefix: &str,
    hub: &Handle,
) -> Answer {
    let mut text = Vec::new();
    let printed = match question {
        Question::Explain { alert } => {
            reports::explain::print(&mut text, &hub.explain().await, alert.as_deref())
        }
        Question::History { json } => {
            let format = if *json { Format::Json } else { Format::Text };
            reports::history::print(
                &mut text,
                &hub.visit(|hub| hub.engine.history()).await,
                format,
            )
        }
        Question::Ticket => reports::ticket::print(&mut text, name, hub)
            .await
            .map_err(Into::into),
        Question::Silence => {
            // The annotation first, so that there is no moment without a silence.
            hub.send(Fact::Node(Reading::of(node, prefix).view)).await;
            execute(
                Command::Silence {
                    until: Timestamp::UNIX_EPOCH,
                },
                hub,
            )
            .await?;
            return Ok(
                match hub.visit(|hub| hub.engine.status().silenced_until).await {
                    Some(until) => format!("new alerts stay warnings until {until:.0}"),
                    None => "the node is not silenced".into(),
                },
            );
        }
        Question::Clear { id, target } => {
            let (id, target) = (id.into(), target.as_ref().map(Into::into));
            return execute(Command::Clear { id, target }, hub).await;
        }
        Question::Unknown(_) => {
            return Err("the agent is older than this plugin, and lacks that command".into());
        }
    };
    printed.map_err(|error| error.to_string())?;
    Ok(strip_str(&String::from_utf8_lossy(&text)).to_string())
}

async fn execute(command: Command, hub: &Handle) -> Answer {
    match hub.command(command).await {
        (Err(Refusal::NotFound(_)), _) => Err(NO_SUCH_ALERT.into()),
        (Err(refusal), _) => Err(refusal.to_string()),
        (Ok(done), Err(why)) => Err(format!(
            "{}, but a restart would undo that: {why}",
            done.message
        )),
        (Ok(done), Ok(())) => Ok(done.message),
    }
}
