//! Hardware faults to make in a [`Guest`], and what an agent said of them.

use std::path::PathBuf;

use node_health_api::PciAddress;
use serde_json::{Value, json};

use crate::{
    Guest, Health, Status,
    guest::{BAD_SECTOR, quote},
    tools, wait,
};

/// An error for the `aer_inject` module: its uncorrectable and its corrected status. Whether an
/// uncorrectable one is fatal is up to the device's severity register.
#[derive(Clone, Copy)]
pub struct AerError(u32, u32);

impl AerError {
    pub const BAD_TLP: Self = Self(0, 1 << 6);
    pub const POISONED_TLP: Self = Self(1 << 12, 0);
    pub const UNSUPPORTED_REQUEST: Self = Self(1 << 20, 0);
    /// Fatal.
    pub const MALFORMED_TLP: Self = Self(1 << 18, 0);

    /// What to write to `/dev/aer_inject`, for a device in domain 0.
    #[track_caller]
    pub fn request(self, address: &str) -> Vec<u8> {
        let address = address
            .parse::<PciAddress>()
            .expect("a test names the device");
        let text = address.to_string();
        let parts = text.split([':', '.']).skip(1);
        let mut bytes: Vec<_> = parts
            .flat_map(|part| u8::from_str_radix(part, 16))
            .collect();
        bytes.push(0);
        bytes.extend(
            [self.0, self.1, 0, 0, 0, 0, 0]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        bytes
    }

    /// Returns once the root port has taken it, so that the next is not merged with it.
    #[track_caller]
    pub fn inject(self, guest: &Guest, address: &str) {
        let root = format!("$(realpath /sys/bus/pci/devices/{address} | cut -d/ -f1-5)");
        let messages = || {
            guest
                .sh(&format!("cat {root}/aer_rootport_total_err_*"))
                .ok()
        };
        let before = messages();
        guest.write("/dev/aer_inject", self.request(address));
        wait::until("the root port to count the error", messages, |now| {
            *now != before
        });
    }
}

/// Gives a command to the guest's `fault_module`. Its source lists them.
#[track_caller]
pub fn cause(guest: &Guest, command: &str) {
    guest
        .sh(&format!("echo {} >/proc/fault", quote(command)))
        .ok();
}

/// Reads a disk's bad sector, each time with one request. The guest needs `workload`.
#[track_caller]
pub fn read_bad_sector(guest: &Guest, disk: &str, times: u32) {
    let script = format!(
        "for time in $(seq {times}); do workload unreadable /dev/{disk} {BAD_SECTOR}; done"
    );
    guest.sh(&script).ok();
}

/// Has the kernel report a task once it has been blocked for 2 s.
pub const REPORT_HUNG_TASKS: &str = "sysctl -qw kernel.hung_task_timeout_secs=2";

/// The capabilities of the first release's systemd unit, and of its chart without `privileged`.
pub const AS_THE_FIRST_RELEASE: &str = "setpriv --no-new-privs --bounding-set \
    -all,+bpf,+perfmon,+net_admin,+net_broadcast,+sys_resource";

/// A wrapper with which no probe can load.
pub const WITHOUT_PROBES: &str = "setpriv --bounding-set -bpf,-perfmon,-sys_admin";

/// Waits for the alert to have this severity and these words in its message, and returns it.
#[track_caller]
pub fn wait_fault(agent: &impl Health, severity: &str, id: &str, words: &[&str]) -> Value {
    let find = |status: &Status| {
        let is_it = |alert: &&Value| {
            let message = alert["message"].as_str().unwrap_or_default();
            alert["id"] == id
                && alert["severity"] == severity
                && words.iter().all(|word| message.contains(word))
        };
        status.list("alerts").iter().find(is_it).cloned()
    };
    let what = format!("{severity} {id} with {words:?}");
    find(&agent.wait_for(&what, |now| find(now).is_some())).unwrap_or_default()
}

/// Whether any alert has ever been critical, however briefly.
pub fn was_ever_critical(agent: &impl Health) -> bool {
    agent.log().contains(r#""severity":"critical""#)
}

/// The total of one series of `node_health_kernel_events_total`, from an agent that listens on 9464.
#[track_caller]
pub fn kernel_events(guest: &Guest, kind: &str, target: &str) -> u64 {
    let series = format!(r#"kernel_events_total{{kind="{kind}",target="{target}"}} "#);
    let page = guest
        .sh("wget -qO- http://127.0.0.1:9464/metrics | grep kernel_events")
        .ok();
    let value = page.lines().find_map(|line| line.split_once(&series));
    value.map_or(0, |(_, value)| value.parse().expect("it is a count"))
}

/// The address of the fault module's GPU in this slot. Slots count from 1.
pub fn gpu(slot: u8) -> String {
    format!("0001:3b:{slot:02x}.0")
}

/// The command for [`cause`] that logs an Xid as NVIDIA's driver does.
pub fn xid(slot: u8, code: u32, text: &str) -> String {
    format!("log 4 NVRM: Xid (PCI:0001:3b:{slot:02x}): {code}, {text}")
}

/// The text of the Xid 154 by which the driver says that a GPU has recovered.
pub const RECOVERED: &str =
    "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)";

/// Pulls or plugs the cable of the `virtio-net-pci` with this id.
#[track_caller]
pub fn set_cable(guest: &Guest, id: &str, plugged: bool) {
    guest.qmp("set_link", json!({"name": id, "up": plugged}));
}

/// QEMU's words for a virtio NIC that never finishes sending: its hub has no other port.
pub fn stuck_nic(id: &str, options: &str) -> String {
    format!("-netdev hubport,id={id},hubid=9 -device virtio-net-pci,netdev={id},romfile=,{options}")
}

/// A script that fills the queue of a [`stuck_nic`], so that the watchdog fires every few seconds.
/// The guest needs the program `ip`: busybox's cannot add a neighbour.
pub fn fill_queue(interface: &str) -> String {
    format!(
        "ip link set {interface} up
        ip address add 198.51.100.1/24 dev {interface}
        /usr/local/bin/ip neigh add 198.51.100.2 lladdr 02:00:00:00:00:02 dev {interface}
        for socket in 1 2 3 4; do ping -q -i 0.001 -c 100 -W 1 198.51.100.2 >/dev/null 2>&1 & done"
    )
}

/// The agent's recent events of one kind, oldest first.
#[track_caller]
pub fn events(agent: &impl Health, kind: &str) -> Vec<Value> {
    let args = [
        "events",
        "-o",
        "json",
        "--since",
        "1h",
        "--no-follow",
        "--kind",
        kind,
    ];
    let text = agent.cli(&args).ok();
    let lines = text.lines().map(serde_json::from_str);
    lines.collect::<Result<_, _>>().expect("each line is JSON")
}

/// Each alert that the agent has ever raised, however briefly, as "id target".
pub fn ever_raised(agent: &impl Health) -> Vec<String> {
    let log = agent.log();
    let lines = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let raised = lines.filter(|line| line["event"] == "raised");
    let word = |line: &Value, key: &str| line[key].as_str().unwrap_or_default().to_owned();
    raised
        .map(|line| format!("{} {}", word(&line, "id"), word(&line, "target")))
        .collect()
}

/// Calls a method from inside a guest that has `grpcurl`.
#[track_caller]
pub fn grpcurl(guest: &Guest, words: &str) -> Value {
    guest
        .sh(&format!("grpcurl -plaintext -connect-timeout 90 {words}"))
        .json()
}

/// For [`amd_health`], the guest needs this as `/amd.proto`.
pub fn amd_proto() -> PathBuf {
    tools::checkout().join("node-health-api/proto/amd.proto")
}

/// What AMD's device plugin would be told of each NIC.
#[track_caller]
pub fn amd_health<const N: usize>(guest: &Guest, socket: &str, nics: [&str; N]) -> [Value; N] {
    let method = "nicmetricssvc.MetricsService/List";
    let reply = grpcurl(
        guest,
        &format!("-import-path / -proto amd.proto unix://{socket} {method}"),
    );
    nics.map(|address| {
        let mut states = reply["NICState"].as_array().into_iter().flatten();
        let state = states.find(|state| state["Device"] == address);
        state.map_or(Value::Null, |state| state["Health"].clone())
    })
}

/// In a slow guest, the first verdict may come before every sensor has reported.
#[track_caller]
pub fn wait_started(agent: &impl Health) -> Status {
    agent.wait_for("every sensor to start", |now| {
        !now["sensors"].to_string().contains("has not started")
    })
}
