//! The short pass that each supported kernel and architecture gets: the probes load, and the agent
//! sees a link fault, a sandbox failure and an Xid.

use std::{collections::BTreeMap, path::Path};

use serde_json::json;

use crate::{Guest, GuestAgent, Health, Kernel, Lab, faults, tools::Platform, wait};

const CONFIG: &str = "sandbox: {window: 1s, minPods: 1}";
const PLUGIN: &str = "/usr/lib/cni/host-local";
const NIC: &str = "0000:00:09.0";

/// `agent` is a static binary for the platform. Returns the kernel's release.
#[track_caller]
pub fn check(platform: &Platform, agent: &Path) -> String {
    let _lab = Lab::new();
    let netfilter: &[_] = match platform.series {
        "5.10" => &["crc32c_generic", "nf_log_ipv4"],
        "6.12" => &["crc32c_generic", "nf_log_syslog"],
        _ => &["nf_log_syslog"],
    };
    let guest = Guest::builder(&Kernel::of(platform))
        .program_at(agent, "/usr/local/bin/node-health")
        .debian_program(PLUGIN)
        .debian_program("/usr/sbin/nft")
        .modules(&["virtio_pci", "virtio_net"])
        .modules(netfilter)
        .modules(&["nf_tables", "nft_log", "ext4"])
        // The root port has AER.
        .qemu("-device virtio-net-pci,id=nic,addr=9,romfile= -device pcie-root-port,chassis=1,addr=10")
        .boot();
    guest.sh("dmesg -n 1; ip link set eth0 up").ok();
    let agent = GuestAgent::start(&guest, CONFIG);
    every_probe_is_attached(platform, &guest, &agent);

    faults::set_cable(&guest, "nic", false);
    agent.wait_device(NIC, "unhealthy");
    wait::until(
        "the carrier probe's edge",
        || agent.cli(&["explain"]).ok(),
        |it| it.contains("edge down"),
    );
    a_plugins_error_is_read(&guest, &agent);

    // The prefix of a netfilter rule starts a line of the kernel's own, and needs no module of ours.
    guest
        .sh(r#"nft 'add table ip log4; add chain ip log4 out { type filter hook output priority 0; };
                add rule ip log4 out icmp type echo-request log prefix "NVRM: Xid (PCI:0000:3b:00): 48, pid=1, name=a, "'
            ping -c 1 127.0.0.1"#)
        .ok();
    assert_eq!(
        agent.wait_alert("GpuFault").alert("GpuFault")["signature"],
        "xid-48"
    );
    guest.sh("uname -rm").ok()
}

fn every_probe_is_attached(platform: &Platform, guest: &Guest, agent: &GuestAgent) {
    let status = agent.wait_state("healthy");
    let sensors = status.list("sensors").iter();
    let states: BTreeMap<_, _> = sensors
        .map(|it| (it["name"].as_str().unwrap_or_default(), &it["state"]))
        .collect();
    for sensor in [
        "link", "carrier", "lldp", "transmit", "sandbox", "pcie", "kmsg", "tasks", "kernel",
        "storage", "memory",
    ] {
        // Linux 5.10 has neither `rcu_stall_warning` nor `block_rq_error`, so the log stands in.
        let falls_back = platform.series == "5.10" && ["kernel", "storage"].contains(&sensor);
        let expected = if falls_back { "degraded" } else { "active" };
        assert_eq!(states[sensor], expected, "{}", status.sensor(sensor));
    }
    let links = guest
        .sh(&format!(
            "cat /proc/{}/fdinfo/* 2>/dev/null | grep tp_name",
            agent.pid()
        ))
        .ok();
    for tracepoint in [
        "net_dev_xmit_timeout",
        "aer_event",
        "sched_process_exec",
        "sched_process_hang",
        "mc_event",
    ] {
        assert!(
            links.contains(tracepoint),
            "{tracepoint} is not in:\n{links}"
        );
    }
}

/// That takes the probe on system calls, whose registers differ between the architectures.
fn a_plugins_error_is_read(guest: &Guest, agent: &GuestAgent) {
    let ipam = json!({"type": "host-local", "subnet": "10.9.0.0/30"});
    guest.write(
        "/cni.json",
        json!({"cniVersion": "1.0.0", "name": "net0", "ipam": ipam}).to_string(),
    );
    let mut serial = 0;
    let add = || {
        serial += 1;
        guest.sh(&format!(
            "CNI_COMMAND=ADD CNI_CONTAINERID=c{serial} CNI_NETNS=/none CNI_IFNAME=eth0 CNI_PATH=/cni \
             CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web' {PLUGIN} </cni.json"
        ));
        agent.status().alert("SandboxWedged")["signature"].clone()
    };
    wait::until("the wedge", add, |name| name == "address-pool-empty");
}
