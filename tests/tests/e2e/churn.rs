//! A step of the cluster's test: pods come and go under load, and no alert may fire.

use std::{
    env,
    time::{Duration, Instant},
};

use node_health_core::model::Span;
use node_health_tests::{
    Health, Lab, Run, faults,
    guest::Builder,
    node::{Cluster, DEADLINE, SLEEPER},
};
use serde_json::json;

/// Such as `1h`. Without it there is one round.
const LENGTH: &str = "NODE_HEALTH_CHURN";

fn length() -> Duration {
    env::var(LENGTH).map_or(Duration::ZERO, |it| it.parse::<Span>().unwrap().0)
}

/// Puts the kubelet's folder on a real disk.
pub fn prepare(guest: Builder) -> Builder {
    guest
        .disk("kubelet", "ext4", "virtio-blk-pci,addr=0x18")
        .modules(&["virtio_blk"])
        .at_boot("mkdir -p /var/lib/kubelet; mount -t ext4 /dev/vda /var/lib/kubelet")
        .time_limit(4 * DEADLINE + length())
}

pub fn pods_that_come_and_go_under_load_raise_nothing(_: &Lab, cluster: &Cluster) {
    let load = "until [ -e /calm ]; do
            dd if=/dev/urandom of=/var/lib/kubelet/load bs=64k count=64 conv=fsync
        done";
    cluster
        .guest
        .sh(&format!("nice sh -c '{load}' >/dev/null 2>&1 &"))
        .ok();
    let (start, mut rounds) = (Instant::now(), 0);
    while rounds == 0 || start.elapsed() < length() {
        round(cluster, rounds);
        rounds += 1;
    }
    cluster.guest.sh("touch /calm").ok();
    let status = cluster.status();
    eprintln!("{rounds} rounds of two pods in {:.0?}", start.elapsed());
    assert_eq!(faults::ever_raised(cluster), [""; 0]);
    assert_eq!(status["state"], "healthy", "{status:?}");
}

/// One pod is killed at its memory limit, and the other writes to a volume and fails.
fn round(cluster: &Cluster, number: u32) {
    let pods = [
        ("greedy", "tail /dev/zero", 137),
        (
            "failing",
            "dd if=/dev/zero of=/data/x bs=64k count=16 conv=fsync; exit 1",
            1,
        ),
    ];
    let pods = pods.map(|(name, script, code)| (format!("{name}-{number}"), script, code));
    for (name, script, _) in &pods {
        let container = json!({
            "name": "work",
            "image": SLEEPER,
            "command": ["/usr/bin/sh", "-c", script],
            "resources": {"limits": {"memory": "32Mi"}},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        });
        let spec = json!({
            "containers": [container],
            "volumes": [{"name": "data", "emptyDir": {}}],
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
        });
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        cluster.api.apply(&pod.to_string());
    }
    for (name, _, code) in &pods {
        let path = format!("/api/v1/namespaces/default/pods/{name}");
        let pod = cluster.wait_object("the pod to end", &path, |it| {
            it["status"]["phase"] == "Failed"
        });
        let end = &pod["status"]["containerStatuses"][0]["state"]["terminated"];
        assert_eq!(end["exitCode"], *code, "{end}");
    }
    let names = pods.map(|it| it.0);
    cluster
        .api
        .kubectl_command()
        .args(["delete", "pod", "--wait=false"])
        .args(names)
        .run()
        .ok();
    let path = "/api/v1/namespaces/default/pods";
    cluster.wait_object("the pods to go", path, |it| it["items"] == json!([]));
}
