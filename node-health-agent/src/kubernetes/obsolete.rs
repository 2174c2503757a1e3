//! Removes the marks that another release or a former rule has left on the Node.
//!
//! After a rollback, a condition of the newer release would otherwise keep its last status for ever.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kube::Api;
use node_health_api::conditions;
use node_health_core::config::DEFAULT_PREFIX;
use serde_json::Value;
use smol_str::SmolStr;
use tokio::time::{Instant, sleep};

use super::{
    describe,
    marks::{self, Marks},
    node::{self, Node},
    watch::{NodeWatch, update},
};
use crate::hub::Handle;

/// The pause after each removal doubles up to the longest. An admission policy may deny it for
/// good, or another writer may put the mark back.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(10);

/// The obsolete marks on `node`. A mark is ours if `managedFields` has our field manager as its
/// writer. A Node may lack that record, as after a restore from a backup. So the conditions that
/// `stored` names are ours too, and while one of them lacks the record, so is what looks like its label.
/// `site` are the conditions that the config's rules maintain.
pub fn find(node: &Node, prefix: &str, stored: &[SmolStr], site: &BTreeSet<SmolStr>) -> Marks {
    let lacks_record =
        |name: &SmolStr| !node.ours.conditions.contains(name.as_str()) && !site.contains(name);
    let by_value = stored.iter().any(lacks_record) && prefix == DEFAULT_PREFIX;
    let mut marks = Marks::select(
        node,
        |name| node.ours.conditions.contains(name) || stored.iter().any(|it| it == name),
        |key, value| node.ours.labels.contains(key) || by_value && value == marks::UNHEALTHY,
        |key| node.ours.annotations.contains(key),
    );
    marks
        .conditions
        .retain(|it| conditions::find(&it.kind).is_none() && !site.contains(it.kind.as_str()));
    marks.labels.retain(|key, _| {
        key.strip_prefix(prefix)
            .is_some_and(|it| !marks::is_label(it))
    });
    marks.annotations.retain(|key, _| {
        let is_known = |name| marks::is_annotation(name) || marks::is_message(name);
        key.strip_prefix(prefix).is_some_and(|name| !is_known(name))
    });
    marks
}

/// It writes apart from the verdicts, so that a denial here holds up none of those.
pub async fn remove(
    nodes: &Api<Node>,
    name: &str,
    watch: &NodeWatch,
    hub: &Handle,
    mut stored: Vec<SmolStr>,
) {
    let (mut node, mut config) = (watch.subscribe(), hub.config());
    let (mut pause, mut rested_at) = (FIRST_PAUSE, Instant::now());
    loop {
        let current = config.borrow_and_update().clone();
        let (prefix, site) = (
            current.kubernetes.prefix(),
            marks::site_conditions(&current),
        );
        let found = node.borrow_and_update().as_ref().map(|node| {
            // A condition that comes back after it was gone is someone else's.
            stored.retain(|name| node.condition(name).is_some());
            find(node, &prefix, &stored, &site)
        });
        let mut metadata = found.unwrap_or_default();
        // The policy of the first release lets labels and annotations go, but no condition.
        let conditions = Marks {
            conditions: std::mem::take(&mut metadata.conditions),
            ..Marks::default()
        };
        let removal = |marks: &Marks| Marks::default().patch(marks, Timestamp::now(), false);
        let (patches, mut warning) = ([removal(&metadata), removal(&conditions)], None);
        for patch in patches.iter().flatten() {
            match node::patch(nodes, name, patch).await {
                Ok(written) => update(watch, written),
                Err(error) => {
                    warning = Some(advice(name, patch, &describe(&error)));
                    // The condition stays, since it may be all that shows whose the labels are.
                    break;
                }
            }
        }
        hub.warn("obsoleteMarks", warning).await;
        if patches == [None, None] {
            tokio::select! {
                _ = node.changed() => {}
                _ = config.changed() => {}
            }
            continue;
        }
        if rested_at.elapsed() > LONGEST_PAUSE {
            pause = FIRST_PAUSE;
        }
        sleep(pause).await;
        (pause, rested_at) = ((pause * 2).min(LONGEST_PAUSE), Instant::now());
    }
}

/// `cleanup` would not do: it does not know the stored names, and it ends silences too.
fn advice(node: &str, patch: &Value, cause: &str) -> String {
    // JSON's own escape for the one character that would end the shell's quotes.
    let patch = patch.to_string().replace('\'', r"\u0027");
    format!(
        "cannot remove the marks of another release, or of a former rule, from the Node: {cause}. As an administrator, \
         run: kubectl patch node {node} --subresource=status -p '{patch}'"
    )
}
