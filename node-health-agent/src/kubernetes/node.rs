//! The little of a Node that we read. The full type would cost memory and time at every update.

use std::{borrow::Cow, collections::BTreeMap};

use jiff::Timestamp;
use kube::{
    Api, Resource,
    api::{ObjectMeta, Patch, PatchParams},
    core::ClusterResourceScope,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, from = "Wire")]
pub struct Node {
    pub metadata: ObjectMeta,
    pub conditions: Vec<NodeCondition>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Option<Timestamp>,
    pub last_heartbeat_time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: WireMeta,
    status: WireStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireMeta {
    name: Option<String>,
    resource_version: Option<String>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireStatus {
    conditions: Option<Vec<NodeCondition>>,
}

impl From<Wire> for Node {
    fn from(Wire { metadata, status }: Wire) -> Self {
        let WireMeta {
            name,
            resource_version,
            labels,
            annotations,
        } = metadata;
        Self {
            metadata: ObjectMeta {
                name,
                resource_version,
                labels,
                annotations,
                ..ObjectMeta::default()
            },
            conditions: status.conditions.unwrap_or_default(),
        }
    }
}

impl Node {
    pub fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.conditions
            .iter()
            .find(|condition| condition.kind == kind)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata
            .annotations
            .as_ref()?
            .get(key)
            .map(String::as_str)
    }

    /// Rises with each write to the cluster.
    pub fn version(&self) -> Option<u128> {
        self.metadata.resource_version.as_ref()?.parse().ok()
    }
}

/// A strategic merge into `nodes/status`, which leaves others' conditions be and cannot touch `spec`.
pub async fn patch(nodes: &Api<Node>, name: &str, patch: &Value) -> kube::Result<Node> {
    let params = PatchParams {
        field_manager: Some("node-health".into()),
        ..PatchParams::default()
    };
    super::limited(nodes.patch_status(name, &params, &Patch::Strategic(patch))).await
}

impl Resource for Node {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Node".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "nodes".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
