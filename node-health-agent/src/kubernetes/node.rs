//! The few fields of a Node that we read. The full type would cost memory and time at every update.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::{
    Api,
    api::{ObjectMeta, Patch, PatchParams},
    core::ClusterResourceScope,
};
use node_health_api::{
    fleet::{self, Fleet},
    request::REQUEST,
    summary::FIELD_MANAGER,
};
use serde::{Deserialize, Deserializer, Serialize, de::IgnoredAny};
use serde_json::Value;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, from = "Wire")]
pub struct Node {
    pub metadata: ObjectMeta,
    pub conditions: Vec<NodeCondition>,
    pub ours: Written,
    /// For each annotation named `clear` and each request, under any prefix: when its writer last wrote to the Node.
    pub written: BTreeMap<String, Timestamp>,
}

/// The names of what our field manager has written, by the Node's `managedFields`.
#[derive(Clone, Debug, Default)]
pub struct Written {
    pub conditions: BTreeSet<String>,
    pub labels: BTreeSet<String>,
    pub annotations: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    #[serde(deserialize_with = "time_in_range")]
    pub last_transition_time: Option<Timestamp>,
    #[serde(deserialize_with = "time_in_range")]
    pub last_heartbeat_time: Option<Timestamp>,
}

/// The API server accepts times that we cannot hold, and one such must not spoil a whole list.
fn time_in_range<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    let text = Option::<String>::deserialize(from)?;
    Ok(text.and_then(|text| text.parse().ok()))
}

/// A Node as the API server sends it. Serde skips the fields that are not named here.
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
    managed_fields: Vec<ManagedFields>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ManagedFields {
    manager: String,
    fields_v1: Fields,
    #[serde(deserialize_with = "time_in_range")]
    time: Option<Timestamp>,
}

/// The parts of a writer's tree of fields that we read. The kubelet's whole tree is large.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "f:metadata")]
    metadata: MetaFields,
    #[serde(rename = "f:status")]
    status: StatusFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MetaFields {
    #[serde(rename = "f:labels")]
    labels: BTreeMap<String, IgnoredAny>,
    #[serde(rename = "f:annotations")]
    annotations: BTreeMap<String, IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusFields {
    #[serde(rename = "f:conditions")]
    conditions: BTreeMap<String, ConditionFields>,
}

/// The writer that added a condition owns its type, and one that took it over its heartbeat.
#[derive(Deserialize)]
struct ConditionFields {
    #[serde(rename = "f:type")]
    kind: Option<IgnoredAny>,
    #[serde(rename = "f:lastHeartbeatTime")]
    heartbeat: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireStatus {
    conditions: Option<Vec<NodeCondition>>,
}

impl From<Wire> for Node {
    fn from(Wire { metadata, status }: Wire) -> Self {
        let mut ours = Written::default();
        let entries = metadata.managed_fields.iter();
        for entry in entries.filter(|it| it.manager == FIELD_MANAGER) {
            let Fields { metadata, status } = &entry.fields_v1;
            let name = |key: &String| Some(key.strip_prefix("f:")?.to_owned());
            ours.labels.extend(metadata.labels.keys().filter_map(name));
            ours.annotations
                .extend(metadata.annotations.keys().filter_map(name));
            let conditions = status.conditions.iter();
            let added = conditions.filter(|(_, owned)| owned.kind.or(owned.heartbeat).is_some());
            let names = added
                .filter_map(|(key, _)| key.strip_prefix(r#"k:{"type":""#)?.strip_suffix(r#""}"#));
            ours.conditions.extend(names.map(str::to_owned));
        }
        let written = |key: &String| {
            let field = format!("f:{key}");
            let owns = |it: &&ManagedFields| it.fields_v1.metadata.annotations.contains_key(&field);
            let times = metadata
                .managed_fields
                .iter()
                .filter(owns)
                .map(|it| it.time);
            Some((key.clone(), times.max()??))
        };
        let keys = metadata.annotations.iter().flat_map(BTreeMap::keys);
        let is_command = |name: &str| name == super::marks::CLEAR || name.starts_with(REQUEST);
        let commands = keys.filter(|key| key.rsplit('/').next().is_some_and(is_command));
        Self {
            written: commands.filter_map(written).collect(),
            metadata: ObjectMeta {
                name: metadata.name,
                resource_version: metadata.resource_version,
                labels: metadata.labels,
                annotations: metadata.annotations,
                ..ObjectMeta::default()
            },
            conditions: status.conditions.unwrap_or_default(),
            ours,
        }
    }
}

impl Node {
    pub fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.conditions.iter().find(|it| it.kind == kind)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.metadata.annotations.as_ref()?.get(key)?)
    }

    /// The controller's annotation, unless it cannot be read. `prefix` ends in a slash.
    pub fn fleet(&self, prefix: &str) -> Option<Fleet> {
        Fleet::parse(self.annotation(&format!("{prefix}{}", fleet::ANNOTATION))?).ok()
    }

    /// Rises with each write to the cluster.
    pub fn version(&self) -> Option<u128> {
        self.metadata.resource_version.as_ref()?.parse().ok()
    }
}

/// A strategic merge into `nodes/status`. It keeps others' conditions, and cannot touch `spec`.
pub async fn patch(nodes: &Api<Node>, name: &str, patch: &Value) -> kube::Result<Node> {
    patch_as(FIELD_MANAGER, nodes, name, patch).await
}

pub async fn patch_as(
    manager: &str,
    nodes: &Api<Node>,
    name: &str,
    patch: &Value,
) -> kube::Result<Node> {
    let params = PatchParams {
        field_manager: Some(manager.into()),
        ..PatchParams::default()
    };
    super::limited(nodes.patch_status(name, &params, &Patch::Strategic(patch))).await
}

/// Makes kube accept a type with a `metadata` field in place of the full object of the core API.
macro_rules! slim_resource {
    ($type:ty, $kind:literal, $plural:literal, $scope:ty) => {
        impl k8s_openapi::Resource for $type {
            const API_VERSION: &str = "v1";
            const GROUP: &str = "";
            const KIND: &str = $kind;
            const VERSION: &str = "v1";
            const URL_PATH_SEGMENT: &str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $type {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}
pub(crate) use slim_resource;

slim_resource!(Node, "Node", "nodes", ClusterResourceScope);
