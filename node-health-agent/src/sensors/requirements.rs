//! What the sensors need of the machine, for `doctor`.

use std::{fs, path::Path};

use aya::{
    maps::MapType,
    programs::ProgramType,
    sys::{is_map_supported, is_program_supported},
};
use node_health_core::sensor::Sensor;
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use super::{
    btf::{self, Btf},
    pcie, probe,
};
use crate::checkup::Check;

/// Where each sensor listens.
pub fn hooks(sensor: Sensor) -> &'static [&'static str] {
    match sensor {
        Sensor::Link => &["socket filter on rtnetlink"],
        Sensor::Carrier => &["fentry linkwatch_fire_event"],
        Sensor::Transmit => &["tracepoint net_dev_xmit_timeout"],
        Sensor::Devlink => &["devlink's config group"],
        Sensor::Rdma => &["/sys/class/infiniband"],
        Sensor::Sandbox => &[
            "tracepoint sched_process_exec",
            "tracepoint sched_process_fork",
            "tracepoint sched_process_exit",
        ],
        Sensor::Pcie => &["tracepoint aer_event"],
        Sensor::Topology => &["uevents", "/sys/bus/pci"],
    }
}

pub fn check_all() -> Vec<Check> {
    let btf = Btf::of_kernel();
    vec![
        kernel(),
        held_capabilities(),
        memlock(),
        lockdown(),
        has_btf(&btf),
        text_hook(&btf),
        tracefs(),
        aer(),
    ]
}

fn kernel() -> Check {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let features = [
        ("ring buffers", is_map_supported(MapType::RingBuf).ok()),
        (
            "socket filters",
            is_program_supported(ProgramType::SocketFilter).ok(),
        ),
        (
            "raw tracepoints",
            is_program_supported(ProgramType::RawTracePoint).ok(),
        ),
    ];
    let names = |answer| {
        let chosen = features.iter().filter(|feature| feature.1 == answer);
        chosen
            .map(|feature| feature.0)
            .collect::<Vec<_>>()
            .join(", ")
    };
    match (names(Some(true)), names(Some(false)), names(None)) {
        (_, _, refused) if !refused.is_empty() => Check::problem(
            "kernel",
            format!("Linux {release} would not let us try {refused}"),
            "run as root, and allow the bpf call in any seccomp or LSM policy",
        ),
        (_, absent, _) if !absent.is_empty() => Check::problem(
            "kernel",
            format!("Linux {release} has no eBPF {absent}"),
            "use Linux 5.8 or later, built with CONFIG_BPF_SYSCALL and CONFIG_BPF_EVENTS",
        ),
        (present, ..) => Check::ok("kernel", format!("Linux {release} has eBPF {present}")),
    }
}

fn held_capabilities() -> Check {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let for_pods = [
        (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
        (CapabilitySet::NET_BROADCAST, "CAP_NET_BROADCAST"),
    ];
    let for_pods = for_pods
        .iter()
        .filter(|(capability, _)| !held.contains(*capability))
        .map(|needed| needed.1);
    let for_probes = probe::missing_capabilities();
    let missing = for_probes
        .iter()
        .copied()
        .chain(for_pods)
        .collect::<Vec<_>>()
        .join(", ");
    let fix = format!("run as root, or grant {missing}");
    if missing.is_empty() {
        Check::ok("capabilities", "all that the sensors need")
    } else if for_probes.is_empty() {
        Check::warning(
            "capabilities",
            format!("without {missing}, links in pods are not followed"),
            fix,
        )
    } else {
        Check::problem(
            "capabilities",
            format!("without {missing}, probes cannot load"),
            fix,
        )
    }
}

fn memlock() -> Check {
    match getrlimit(Resource::Memlock).current {
        None => Check::ok("memlock", "unlimited"),
        Some(bytes) => Check::ok(
            "memlock",
            format!("{} KiB; it matters only before Linux 5.11", bytes / 1024),
        ),
    }
}

fn lockdown() -> Check {
    match probe::is_locked_down() {
        true => Check::problem(
            "lockdown",
            "confidentiality mode keeps probes from reading kernel memory",
            "boot with lockdown=integrity",
        ),
        false => Check::ok("lockdown", "confidentiality mode is not seen to be on"),
    }
}

fn has_btf(btf: &anyhow::Result<Btf>) -> Check {
    match btf {
        Ok(_) => Check::ok("btf", btf::PATH),
        Err(error) => Check::problem(
            "btf",
            format!("{}: {}", btf::PATH, error.root_cause()),
            "use a kernel built with CONFIG_DEBUG_INFO_BTF, and mount /sys",
        ),
    }
}

/// It is attached only while pods fail, so no sensor's state shows whether it can be.
fn text_hook(btf: &anyhow::Result<Btf>) -> Check {
    match btf
        .as_ref()
        .map(|btf| btf.offset("trace_event_raw_sys_enter.id"))
    {
        Ok(Ok(_)) => Check::ok("error text", "the kernel has the tracepoint sys_enter"),
        _ => Check::warning(
            "error text",
            "the tracepoint sys_enter was not found, so no sandbox signature can match",
            "use a kernel with BTF and syscall tracepoints",
        ),
    }
}

fn tracefs() -> Check {
    let mounted =
        fs::read_to_string("/proc/self/mounts").is_ok_and(|mounts| mounts.contains(" tracefs "));
    let state = if mounted { "mounted" } else { "not mounted" };
    Check::ok(
        "tracefs",
        format!("{state}, and not needed: the probes use raw tracepoints"),
    )
}

fn aer() -> Check {
    match pcie::coverage(Path::new("/sys")) {
        Ok(owner) => Check::ok("aer", owner),
        Err(why) => Check::warning(
            "aer",
            why,
            "on bare metal, enable AER in the firmware and the kernel, or boot with pcie_ports=native",
        ),
    }
}
