//! Sends the patches that the planner decides on.

use kube::{Api, Client};
use node_health_api::Status;
use smol_str::SmolStr;
use tokio::time::sleep;

use super::{
    Backoff, answers, cause, describe,
    marks::MAX_DEVICE_LABELS,
    node::{self, Node},
    obsolete,
    plan::{Decision, Planner},
    requests,
    watch::{NodeWatch, follow, update},
};
use crate::{clock, hub::Handle};

const RIVAL: &str = "another agent runs for this Node with another state folder, and only one of \
                     the two writes its verdicts; stop one, or correct its --node-name";

pub async fn run(client: Client, name: String, id: SmolStr, hub: Handle, stored: Vec<SmolStr>) {
    let (nodes, watch) = (Api::all(client), NodeWatch::new(None));
    tokio::join!(
        follow(&nodes, &name, &watch, &hub),
        write(&nodes, &name, id.clone(), &watch, &hub),
        obsolete::remove(&nodes, &name, &watch, &hub, stored),
        requests::forward(&nodes, &name, &watch, &hub),
        answers::run(&nodes, &name, &id, &watch, &hub),
    );
}

async fn write(nodes: &Api<Node>, name: &str, id: SmolStr, watch: &NodeWatch, hub: &Handle) {
    let mut snapshots = hub.snapshots().await;
    let mut snapshot = snapshots.next().await;
    let mut node = watch.subscribe();
    let mut planner = Planner::new(fastrand::Rng::new(), id);
    let mut failing: Option<Backoff> = None;
    loop {
        let decision = match &*node.borrow_and_update() {
            Some(node) => planner.decide(&snapshot, node, clock::now()),
            None => Decision::Wait(None),
        };
        let (patch, changed) = match decision {
            Decision::Write { patch, changed } => (patch, changed),
            Decision::Wait(until) => {
                if failing.take().is_some() {
                    hub.warn("nodeWrite", None).await;
                }
                let rival = planner.has_rival(clock::boot()).then(|| RIVAL.to_owned());
                for (topic, warning) in [
                    ("labels", label_limit_warning(&snapshot.status)),
                    ("otherAgent", rival),
                    ("conditions", planner.denied.warning()),
                ] {
                    if warning.as_ref() != snapshot.status.warnings.get(topic) {
                        hub.warn(topic, warning).await;
                    }
                }
                tokio::select! {
                    next = snapshots.next() => snapshot = next,
                    _ = node.changed() => {}
                    () = clock::sleep_until(until) => {}
                }
                continue;
            }
        };
        let result = node::patch(nodes, name, &patch).await;
        let latency = (changed && result.is_ok()).then(|| clock::boot().since(snapshot.cause).0);
        hub.metrics.node_write(result.is_ok(), latency);
        match result {
            Ok(written) => {
                planner.written(clock::boot());
                update(watch, written);
            }
            // A policy denies with 403 or 422, by its `reason`.
            Err(ref error @ kube::Error::Api(ref status))
                if [403, 422].contains(&status.code)
                    && planner.denied.add(&patch, &cause(error), clock::boot()) => {}
            Err(error) => {
                let cause = describe(&error);
                let warning = format!("cannot write to the Node, and will try again: {cause}");
                hub.warn("nodeWrite", Some(warning)).await;
                sleep(failing.get_or_insert_default().next()).await;
            }
        }
        snapshot = snapshots.latest();
    }
}

fn label_limit_warning(status: &Status) -> Option<String> {
    let faulty = status.devices.iter().filter(|device| device.at_fault);
    (faulty.count() > MAX_DEVICE_LABELS).then(|| {
        format!("only {MAX_DEVICE_LABELS} of the devices at fault are labelled on the Node")
    })
}
