//! The labels of the pods on this node, for `sandbox.paths`.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    core::PartialObjectMeta,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use smol_str::SmolStr;

use super::{Cluster, connect, describe};

/// Pods that have one of the labels. A node runs a few hundred pods at most.
const MAX_PODS: usize = 4096;

type Metadata = PartialObjectMeta<Pod>;
type Labels = BTreeMap<SmolStr, SmolStr>;

/// By namespace and name, since a static pod has another UID in the API than in its sandbox.
type Table = HashMap<(SmolStr, SmolStr), Labels>;

/// Watches only this node's pods, only their metadata, and only if there is a key to look for.
pub struct PodLabels {
    keys: BTreeSet<SmolStr>,
    events: BoxStream<'static, Result<Event<Metadata>, String>>,
    known: Table,
    /// Takes the place of `known` once a listing is complete.
    listing: Table,
    full: bool,
    trouble: Option<String>,
}

impl PodLabels {
    pub fn new(cluster: Option<&Cluster>, keys: BTreeSet<SmolStr>) -> Self {
        let (events, trouble) = match cluster {
            _ if keys.is_empty() => (stream::empty().boxed(), None),
            None => (stream::empty().boxed(), Some("give the agent --node-name")),
            Some(cluster) => (
                stream::once(watch(cluster.clone())).flatten().boxed(),
                Some("the API server has not listed them yet"),
            ),
        };
        Self {
            keys,
            events: events.chain(stream::pending()).boxed(),
            known: Table::new(),
            listing: Table::new(),
            full: false,
            trouble: trouble.map(String::from),
        }
    }

    pub fn keys(&self) -> &BTreeSet<SmolStr> {
        &self.keys
    }

    pub fn of(&self, namespace: &SmolStr, name: &SmolStr) -> Labels {
        let labels = self.known.get(&(namespace.clone(), name.clone()));
        labels.cloned().unwrap_or_default()
    }

    /// Why labels may be missing, with the fix.
    pub fn trouble(&self) -> Option<String> {
        let full = || format!("over {MAX_PODS} pods have them; delete finished pods");
        let cause = self.trouble.clone().or_else(|| self.full.then(full))?;
        Some(format!("sandbox.paths lacks pod labels: {cause}"))
    }

    /// Takes in the next piece of news. Cancel-safe.
    pub async fn update(&mut self) {
        match self.events.next().await {
            Some(Ok(Event::Init)) => {
                self.listing.clear();
                self.full = false;
            }
            Some(Ok(Event::InitApply(pod))) => {
                self.full |= !remember(&mut self.listing, &pod, &self.keys);
            }
            Some(Ok(Event::InitDone)) => {
                (self.known, self.trouble) = (mem::take(&mut self.listing), None);
            }
            Some(Ok(Event::Apply(pod))) => {
                self.full |= !remember(&mut self.known, &pod, &self.keys);
                self.trouble = None;
            }
            Some(Ok(Event::Delete(pod))) => {
                self.known.remove(&name(&pod));
                self.trouble = None;
            }
            Some(Err(trouble)) => self.trouble = Some(trouble),
            None => {}
        }
    }
}

async fn watch(cluster: Cluster) -> BoxStream<'static, Result<Event<Metadata>, String>> {
    let client = match connect(cluster.kubeconfig.as_deref()).await {
        Ok(client) => client,
        Err(error) => return stream::iter([Err(format!("{error:#}"))]).boxed(),
    };
    let here = format!("spec.nodeName={}", cluster.node_name);
    // From the API server's cache: a consistent list would read every pod of the cluster.
    let config = watcher::Config::default().fields(&here).any_semantic();
    let events = watcher(Api::<Metadata>::all(client), config).default_backoff();
    // A broken watch resumes where it was, and says nothing when it has. So only what needs the
    // operator, or a listing that failed, is trouble.
    let refused = "grant the agent list and watch on pods";
    let sort = move |event| {
        std::future::ready(match event {
            Ok(event) => Some(Ok(event)),
            Err(
                watcher::Error::InitialListFailed(kube::Error::Api(status))
                | watcher::Error::WatchStartFailed(kube::Error::Api(status))
                | watcher::Error::WatchFailed(kube::Error::Api(status))
                | watcher::Error::WatchError(status),
            ) if status.code == 403 => Some(Err(refused.into())),
            Err(watcher::Error::InitialListFailed(error)) => Some(Err(describe(&error))),
            Err(error) => {
                tracing::debug!("the watch on pods broke: {error}");
                None
            }
        })
    };
    events.filter_map(sort).boxed()
}

fn name(pod: &Metadata) -> (SmolStr, SmolStr) {
    let text = |text: &Option<String>| text.as_deref().unwrap_or_default().into();
    (text(&pod.metadata.namespace), text(&pod.metadata.name))
}

/// False if there was no room.
fn remember(table: &mut Table, pod: &Metadata, keys: &BTreeSet<SmolStr>) -> bool {
    let value = |key: &SmolStr| pod.metadata.labels.as_ref()?.get(key.as_str());
    let label = |key: &SmolStr| Some((key.clone(), value(key)?.into()));
    let labels: Labels = keys.iter().filter_map(label).collect();
    table.remove(&name(pod));
    labels.is_empty() || table.len() < MAX_PODS && table.insert(name(pod), labels).is_none()
}
