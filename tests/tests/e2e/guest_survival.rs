//! The agent outlives what it reports: each fault must still reach the Node.

use std::net::UdpSocket;

use node_health_tests::{
    ApiServer, GuestAgent, Health, Kernel, Lab,
    api_server::Node,
    faults::{REPORT_HUNG_TASKS, cause},
};

use serde_json::Value;

use crate::guest_kernel::{SENSORS, node};

const WORKLOAD: &str = "192.0.2.2:7";
const DISK: &str = "/var/lib/kubelet";

#[test]
fn without_memory_pids_files_or_its_own_disk_the_agent_still_tells_the_node() {
    let lab = Lab::new();
    let api = ApiServer::for_guest(&lab, &[]);
    api.create_node("n1");
    let guest = api.connect(node(&Kernel::newest()).memory(320));
    // The agent's program, config, state and log are all on the disk that is to fail.
    let script = format!(
        "cd {DISK}; mkdir bin state config log; cp /usr/local/bin/node-health /kubeconfig bin
        mkdir -p /etc/node-health {0}; mount --bind config /etc/node-health
        mount --bind state {0}; mount --bind log /var/log; sync; {REPORT_HUNG_TASKS}",
        GuestAgent::STATE_DIR
    );
    guest.sh(&script).ok();
    let config =
        format!("{SENSORS}detectors: {{KernelTableFull: {{criticalAfter: 1s, clearAfter: 1s}}}}");
    let args = format!("--node-name n1 --kubeconfig {DISK}/bin/kubeconfig");
    let agent = GuestAgent::start_with(&guest, &config, &format!("env PATH={DISK}/bin"), &args);
    let pid = agent.pid();
    let wait = |kind: &str, status: &str, words: &str| {
        api.wait_node(
            "n1",
            &format!("{kind} to be {status} with {words:?}"),
            |node: &Node| {
                let condition = node.condition(kind);
                condition["status"] == status && condition.to_string().contains(words)
            },
        )
    };
    wait("KernelProblem", "False", "");
    wait("StorageProblem", "False", "");

    let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
    let exhaust = |sysctl: &str, limit: u32, workload: &str, words: &str| {
        let before = guest.sh(&format!("sysctl -n {sysctl}")).ok();
        let script = format!(
            "sysctl -qw {sysctl}={limit}; {workload} {WORKLOAD} &
            until grep -q :0007 /proc/net/udp; do sleep 0.1; done"
        );
        guest.sh(&script).ok();
        for (status, words) in [("True", words), ("False", "")] {
            socket.send_to(b"x", WORKLOAD).unwrap();
            wait("KernelProblem", status, words);
        }
        guest.sh(&format!("sysctl -qw {sysctl}={before}")).ok();
    };
    exhaust(
        "fs.file-max",
        600,
        "setpriv --bounding-set -sys_admin workload files",
        "file handles",
    );
    exhaust("kernel.pid_max", 500, "workload threads", "PIDs");

    guest
        .sh(&format!(
            "fsfreeze --freeze {DISK}; kubelet write {DISK}/a &"
        ))
        .ok();
    wait("KernelProblem", "True", "kubelet");
    guest.sh(&format!("fsfreeze --unfreeze {DISK}")).ok();
    wait("KernelProblem", "False", "");

    // This is forced, though the agent has its log open.
    guest.sh("echo u >/proc/sysrq-trigger").ok();
    wait("StorageProblem", "True", "read-only");
    guest.sh(&format!("mount -o remount,rw {DISK}")).ok();
    wait("StorageProblem", "False", "");

    // The shortage has the kernel drop each page of the program that it may.
    guest.hmp("drive_del system");
    let eat = "until [ -e /calm ]; do workload memory || true; done >/dev/null 2>&1 &";
    guest.sh(&format!("workload write {DISK}/b; {eat}")).ok();
    wait("StorageProblem", "True", "SYSTEM-1");
    api.wait_node("n1", "the warning", |node| {
        node.annotation("node-health/summary")
            .to_string()
            .contains("NodeOutOfMemory")
    });
    cause(&guest, "uncorrected 0 1");
    wait("MemoryProblem", "True", "DIMM_A0");
    guest.sh(&format!("touch /calm; kill -0 {pid}")).ok();
    let status = agent.wait_for("a warning of the state", |now| {
        now["warnings"]["state"].is_string()
    });
    let is_failed = |sensor: &&Value| sensor["state"] == "failed";
    assert_eq!(status.list("sensors").iter().find(is_failed), None);
}
