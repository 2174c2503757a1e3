//! What the agent reads from its Node: whether it is Ready, and the annotations that others set.

use std::sync::Arc;

use kube::Api;
use node_health_api::{AlertId, Mode, request::SILENCE_UNTIL, text};
use node_health_core::{
    model::{ClearRequest, MAX_ID_BYTES, Span},
    signals::{Fact, NodeView, catalog},
};
use serde_json::json;

use super::{
    Backoff, describe,
    marks::CLEAR,
    node::{self, Node},
    watch::{NodeWatch, update},
};
use crate::{clock, hub::Handle};

/// Alert ids taken from one `clear` annotation.
const MAX_CLEARED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub view: NodeView,
    /// Why `silence-until` has no effect.
    bad_silence: Option<String>,
    /// Why some or all of `clear` has none.
    bad_clear: Option<String>,
}

impl Reading {
    pub fn of(node: &Node, prefix: &str) -> Self {
        let mut reading = Self::default();
        reading.view.ready = node.condition("Ready").map(|ready| ready.status == "True");
        let fleet = node.fleet(prefix).filter(|fleet| !fleet.paths.is_empty());
        reading.view.fleet = fleet.map(Arc::new);

        let key = format!("{prefix}{SILENCE_UNTIL}");
        if let Some(value) = node.annotation(&key) {
            reading.view.silence_until = value.trim().parse().ok();
            reading.bad_silence = reading.view.silence_until.is_none().then(|| {
                let value = text::clean(value, 64);
                format!("{key}={value:?} is ignored: write a time such as 2030-01-31T18:00:00Z")
            });
        }
        let key = format!("{prefix}{CLEAR}");
        if let Some(value) = node.annotation(&key) {
            let (ids, problem) = parse_ids(value);
            let written = node.written.get(&key).copied();
            reading.view.clear = Some(ClearRequest { ids, written });
            reading.bad_clear = problem.map(|problem| format!("{key}: {problem}"));
        }
        reading
    }
}

/// The ids that can be used, and what is wrong with the first that cannot.
fn parse_ids(value: &str) -> (Vec<AlertId>, Option<String>) {
    let mut words = value.split(',').map(str::trim).filter(|it| !it.is_empty());
    let (mut ids, mut problem) = (Vec::new(), None);
    for word in words.by_ref().take(MAX_CLEARED) {
        if word.len() > MAX_ID_BYTES || !word.chars().all(text::is_name_character) {
            let word = text::clean(word, 64);
            problem.get_or_insert(format!(
                "{word:?} is ignored: write alert ids, separated by commas"
            ));
            continue;
        }
        // It may still be the id of an operator's alert.
        if let Some(kind) =
            catalog::kinds().find(|it| it.id != word && it.id.eq_ignore_ascii_case(word))
        {
            problem.get_or_insert(format!(
                "{word:?} does not clear {}: letter case counts",
                kind.id
            ));
        }
        ids.push(word.into());
    }
    if words.next().is_some() {
        problem.get_or_insert(format!("only the first {MAX_CLEARED} ids are taken"));
    } else if ids.is_empty() {
        problem.get_or_insert("it names no alert".into());
    }
    (ids, problem)
}

/// Sends the engine each change of its view of the Node, and removes `clear` once it is carried out.
pub async fn forward(nodes: &Api<Node>, name: &str, watch: &NodeWatch, hub: &Handle) {
    let (mut node, mut config) = (watch.subscribe(), hub.config());
    let (mut sent, mut backoff) = (None::<Reading>, Backoff::default());
    loop {
        let current = config.borrow_and_update().clone();
        let prefix = current.kubernetes.prefix();
        let read = |node: &Node| {
            (
                Reading::of(node, &prefix),
                node.metadata.resource_version.clone(),
            )
        };
        let latest = node.borrow_and_update().as_ref().map(read);
        let mut retry = None;
        if let Some((reading, version)) = latest {
            if sent.as_ref() != Some(&reading) {
                send(
                    &reading,
                    &sent.replace(reading.clone()).unwrap_or_default(),
                    hub,
                )
                .await;
            }
            // While the agent is switched off, it neither carries it out nor may write.
            if reading.view.clear.is_some() && current.mode() == Mode::Active {
                // A crash must not lose both the request and its effect. `status` tells of a failed save.
                let _ = hub.save().await;
                let key = format!("{prefix}{CLEAR}");
                // With the version, so that a request made meanwhile is not removed unread.
                let patch =
                    json!({"metadata": {"resourceVersion": version, "annotations": {&key: null}}});
                match node::patch(nodes, name, &patch).await {
                    Ok(written) => {
                        // The watch may go straight on to a new request for the same alerts.
                        let removed = Reading::of(&written, &prefix);
                        send(sent.insert(removed), &reading, hub).await;
                        backoff = Backoff::default();
                        update(watch, written);
                    }
                    Err(error) => {
                        tracing::warn!("cannot remove {key} yet: {}", describe(&error));
                        retry = Some(clock::boot() + Span(backoff.next()));
                    }
                }
            }
        }
        tokio::select! {
            _ = node.changed() => {}
            _ = config.changed() => {}
            () = clock::sleep_until(retry) => {}
        }
    }
}

async fn send(reading: &Reading, before: &Reading, hub: &Handle) {
    hub.send(Fact::Node(reading.view.clone())).await;
    hub.warn("silence", reading.bad_silence.clone()).await;
    for (now, before) in [
        (&reading.bad_silence, &before.bad_silence),
        (&reading.bad_clear, &before.bad_clear),
    ] {
        if let Some(why) = now.clone().filter(|_| now != before) {
            hub.visit(|hub| hub.ignore(why)).await;
        }
    }
}
