//! Asks the API server which of the permissions that the agent needs it has.

use kube::{Api, Client};
use serde_json::{Value, json};

use super::{Cluster, connect, create, describe, limited, node::Node};
use crate::checkup::Check;

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

/// Verb, resource and namespace.
type Permission = (&'static str, &'static str, &'static str);

const ALWAYS: [Permission; 5] = [
    ("get", "nodes", ""),
    ("list", "nodes", ""),
    ("watch", "nodes", ""),
    ("patch", "nodes/status", ""),
    ("create", "events", "default"),
];
const FOR_POD_LABELS: [Permission; 2] = [("list", "pods", ""), ("watch", "pods", "")];

pub async fn check_all(cluster: &Cluster, pod_labels: bool) -> Vec<Check> {
    let unreachable = |cause| {
        vec![Check::problem(
            "kubernetes",
            cause,
            "check --kubeconfig, and the way to the API server",
        )]
    };
    let client = match connect(cluster.kubeconfig.as_deref()).await {
        Ok(client) => client,
        Err(error) => return unreachable(format!("{error:#}")),
    };
    let mut checks = Vec::new();
    for permission in ALWAYS
        .into_iter()
        .chain(FOR_POD_LABELS.into_iter().filter(|_| pod_labels))
    {
        match review(&client, permission, &cluster.node_name).await {
            Ok(check) => checks.push(check),
            Err(error) => return unreachable(describe(&error)),
        }
    }
    checks.push(
        match limited(Api::<Node>::all(client).get(&cluster.node_name)).await {
            Ok(_) => Check::ok("node", format!("{} exists", cluster.node_name)),
            Err(error) => Check::problem(
                "node",
                describe(&error),
                "give --node-name as `kubectl get nodes` shows it",
            ),
        },
    );
    checks
}

async fn review(
    client: &Client,
    (verb, path, namespace): Permission,
    node: &str,
) -> kube::Result<Check> {
    let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
    let attributes = json!({
        "verb": verb,
        "resource": resource,
        "subresource": subresource,
        "namespace": namespace,
        "name": if resource == "nodes" { node } else { "" },
    });
    let answer: Value = create(
        client,
        REVIEWS,
        &json!({"spec": {"resourceAttributes": attributes}}),
    )
    .await?;
    let name = format!("{verb} {path}");
    let role = if namespace.is_empty() {
        "ClusterRole".into()
    } else {
        format!("Role in the namespace {namespace}")
    };
    Ok(match answer["status"]["allowed"].as_bool() {
        Some(true) => Check::ok(name, "allowed"),
        _ => Check::problem(
            &name,
            "forbidden",
            format!("add {name} to the agent's {role}"),
        ),
    })
}
