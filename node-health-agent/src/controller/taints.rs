//! Keeps a DeviceTaintRule for each DRA device that an agent has withdrawn.

use std::{cell::RefCell, collections::BTreeMap, fmt::Debug, mem, time::Duration};

use futures_util::future::join_all;
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::watcher::{Config, Event},
};
use node_health_core::fleet::{
    ROUND, WRITES_PER_ROUND,
    taints::{self, Rule, Slice},
};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::{
    Shared,
    watch::{self, Problem},
};
use crate::kubernetes::{
    Backoff, cause, resource_slices,
    taint_rules::{self, Rules, Served},
};

/// An upgrade of the cluster may add the API, or change its version.
const DISCOVER_EVERY: Duration = Duration::from_secs(60);

const NO_API: &str = "--taint-devices has no effect, since this cluster does not serve DeviceTaintRules; \
    turn on the feature gate DRADeviceTaints in the API server and the scheduler, and their version of \
    resource.k8s.io in the API server's --runtime-config";

/// Without `--taint-devices`: nothing else would delete the rules of an earlier run.
pub async fn remove_old(client: &Client, prefix: &str) {
    let (mut backoff, mut problem) = (Backoff::default(), Problem::default());
    loop {
        match taint_rules::remove_all(client, prefix, None).await {
            Ok(0) => return,
            Ok(count) => {
                return tracing::info!(
                    "--taint-devices is off, so {count} DeviceTaintRules were deleted"
                );
            }
            Err(error) => problem.report("look for old DeviceTaintRules", Some(cause(&error))),
        }
        sleep(backoff.next()).await;
    }
}

pub async fn run(client: &Client, prefix: &str, shared: &Shared) {
    let mut served = discover(client, None).await;
    loop {
        let work = async {
            match &served {
                Some(served) => maintain(client, served, prefix, shared).await,
                None => tracing::warn!("{NO_API}"),
            }
            std::future::pending().await
        };
        served = tokio::select! {
            other = discover(client, Some(&served)) => other,
            never = work => never,
        };
    }
}

/// Waits until the cluster serves something else than `known`.
async fn discover(client: &Client, known: Option<&Option<Served>>) -> Option<Served> {
    let (mut backoff, mut problem) = (Backoff::default(), Problem::default());
    loop {
        let found = Served::find(client).await;
        problem.report("find the DRA API", found.as_ref().err().map(cause));
        match found {
            Ok(served) if known != Some(&served) => return served,
            Ok(_) => sleep(DISCOVER_EVERY).await,
            Err(_) => sleep(backoff.next()).await,
        }
    }
}

/// What matters of each object of a watch, by name.
struct Mirror<T> {
    /// `None` until the first list has ended, and after a failure.
    objects: Option<BTreeMap<String, T>>,
    changed: bool,
}

impl<T> Mirror<T> {
    fn new() -> RefCell<Self> {
        RefCell::new(Self {
            objects: None,
            changed: false,
        })
    }

    async fn follow<K>(
        this: &RefCell<Self>,
        api: Api<K>,
        config: Config,
        what: &str,
        read: impl Fn(K) -> T,
    ) where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut listed = BTreeMap::new();
        let handle = |event: Option<Event<K>>| {
            let Self { objects, changed } = &mut *this.borrow_mut();
            *changed = true;
            match (event, objects.as_mut()) {
                (Some(Event::Init), _) => listed.clear(),
                (Some(Event::InitApply(it)), _) => drop(listed.insert(it.name_any(), read(it))),
                (Some(Event::InitDone), _) => *objects = Some(mem::take(&mut listed)),
                (Some(Event::Apply(it)), Some(all)) => drop(all.insert(it.name_any(), read(it))),
                (Some(Event::Delete(it)), Some(all)) => drop(all.remove(&it.name_any())),
                _ => *objects = None,
            }
        };
        watch::follow(api, config, what, handle).await;
    }
}

async fn maintain(client: &Client, served: &Served, prefix: &str, shared: &Shared) {
    tracing::info!(
        "faulty DRA devices get DeviceTaintRules of {}",
        served.rules.api_version
    );
    let (rules, slices, present) = (
        Rules::new(client, served, prefix),
        Mirror::new(),
        Mirror::new(),
    );
    let (slice_api, ours) = (
        Api::all_with(client.clone(), &served.slices),
        Config::default().labels(&rules.selector()),
    );
    tokio::join!(
        Mirror::follow(
            &slices,
            slice_api,
            Config::default(),
            "watch the ResourceSlices",
            resource_slices::read
        ),
        Mirror::follow(
            &present,
            rules.api.clone(),
            ours,
            "watch the DeviceTaintRules",
            |it| rules.read(&it)
        ),
        write(&rules, &slices, &present, shared),
    );
}

async fn write(
    rules: &Rules<'_>,
    slices: &RefCell<Mirror<Slice>>,
    present: &RefCell<Mirror<Option<Rule>>>,
    shared: &Shared,
) {
    let (mut backoff, mut problem) = (Backoff::default(), Problem::default());
    loop {
        sleep(ROUND.0).await;
        let Some((missing, stale)) = differences(
            rules,
            &mut slices.borrow_mut(),
            &mut present.borrow_mut(),
            shared,
        ) else {
            continue;
        };
        let created = join_all(
            missing
                .iter()
                .take(WRITES_PER_ROUND)
                .map(|it| rules.create(it)),
        )
        .await;
        let deleted = join_all(
            stale
                .iter()
                .take(WRITES_PER_ROUND)
                .map(|it| rules.delete(it)),
        )
        .await;
        let error = created.into_iter().chain(deleted).find_map(Result::err);
        problem.report("write a DeviceTaintRule", error.as_ref().map(cause));
        // What was written comes back through the watch, which starts the next round.
        if error.is_some() {
            present.borrow_mut().changed = true;
            sleep(backoff.next()).await;
        } else {
            backoff = Backoff::default();
        }
    }
}

/// The rules to create, and the names of those to delete. `None` if nothing has changed, or not all is known.
fn differences(
    rules: &Rules<'_>,
    slices: &mut Mirror<Slice>,
    present: &mut Mirror<Option<Rule>>,
    shared: &Shared,
) -> Option<(Vec<Rule>, Vec<String>)> {
    let devices = &mut shared.lock().devices;
    let (all, objects) = slices
        .objects
        .as_ref()
        .zip(present.objects.as_ref())
        .filter(|_| devices.is_listed)?;
    let changes = [
        &mut devices.changed,
        &mut slices.changed,
        &mut present.changed,
    ]
    .map(mem::take);
    changes.contains(&true).then_some(())?;
    let wanted = taints::wanted(&devices.withdrawn, all.values(), objects.values().flatten());
    let stale = objects
        .iter()
        .filter(|(_, rule)| rule.as_ref().is_none_or(|it| !wanted.contains(it)));
    let stale = stale.map(|(name, _)| name.clone()).collect();
    let missing = wanted
        .into_iter()
        .filter(|it| !objects.contains_key(&rules.name(it)));
    Some((missing.collect(), stale))
}
