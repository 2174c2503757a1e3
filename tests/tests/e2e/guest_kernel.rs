//! The kernel's own faults, each caused for real in a guest.

use std::path::Path;

use node_health_tests::{
    Guest, GuestAgent, Health, Kernel,
    faults::{self, REPORT_HUNG_TASKS, WITHOUT_PROBES, cause, kernel_events, wait_fault},
    guest::Builder,
    wait,
};

/// The other sensors' probes take seconds to load in a guest.
pub const SENSORS: &str = "sensors: {disabled: [carrier, transmit, sandbox, pcie]}\n";

pub const LISTEN: &str = "--listen 127.0.0.1:9464";

const THRESHOLDS: &str = "
detectors:
  KernelTableFull: {criticalAfter: 4s, clearAfter: 5s}
  ClockUnsynchronized: {after: 1s}
  NetdevStuck: {after: 3s, clearAfter: 4s}
";

/// A guest with `workload`, also under the names of two services, and a disk for the kubelet.
pub fn node(kernel: &Kernel) -> Builder {
    let workload = Path::new(env!("CARGO_BIN_EXE_workload"));
    Guest::builder(kernel)
        .with_agent()
        .fault_module()
        .programs(&["setpriv"])
        .program_at(workload, "/usr/local/bin/workload")
        .modules(&["virtio_pci", "virtio_blk"])
        .disk("system", "ext4", "virtio-blk-pci,addr=0x10,serial=SYSTEM-1")
        .at_boot(
            "ln -s workload /usr/local/bin/kubelet; ln -s workload /usr/local/bin/containerd
            mkdir -p /var/lib/kubelet; mount -t ext4 /dev/vda /var/lib/kubelet",
        )
}

/// Starts recording what the agent sees, for [`assert_replays`].
pub fn record(guest: &Guest) {
    guest
        .sh("node-health events --record /recording >/dev/null 2>&1 &")
        .ok();
    wait::ok("the recording", || guest.sh("test -s /recording").result());
}

/// The recording leads to the alerts that stand now, and each of those has its evidence.
pub fn assert_replays(guest: &Guest, agent: &GuestAgent) {
    let both = || {
        let replayed = guest
            .sh("node-health replay /recording -o json | tail -n 1")
            .json();
        (replayed["alerts"].clone(), agent.status()["alerts"].clone())
    };
    wait::until("the replay to agree", both, |(replayed, live)| {
        replayed == live
    });
    for id in agent.status().alert_ids() {
        let explained = agent.cli(&["explain", id]).ok();
        assert!(explained.contains("Timeline"), "{explained}");
    }
}

#[test]
fn each_fault_of_the_oldest_kernel_raises_its_alert() {
    each_fault_raises_its_alert(&Kernel::oldest());
}

#[test]
fn each_fault_of_the_newest_kernel_raises_its_alert() {
    each_fault_raises_its_alert(&Kernel::newest());
}

fn each_fault_raises_its_alert(kernel: &Kernel) {
    let guest = node(kernel).modules(&["veth", "nf_conntrack enable_hooks=1"]);
    let guest = guest.programs(&["ip"]).memory(256).boot();
    guest.sh("workload clock synchronized").ok();
    let agent = GuestAgent::start_with(&guest, &format!("{SENSORS}{THRESHOLDS}"), "", LISTEN);
    let status = agent.wait_state("healthy");
    for sensor in ["kernel", "tasks", "storage", "memory"] {
        assert_eq!(status.sensor(sensor)["state"], "active", "{status:?}");
    }
    record(&guest);

    // Only the probe can tell of these.
    guest.sh("sysctl -qw kernel.hung_task_warnings=0").ok();
    a_hung_task_warns_and_a_hung_kubelet_is_critical(&guest, &agent);
    five_starts_of_a_service_warn(&guest, &agent);
    tables_overflow_and_the_clock_is_lost(&guest, &agent);
    a_leaked_interface_asks_for_a_reboot(&guest, &agent);
    lockups_warn_and_the_third_is_critical(&guest, &agent);

    guest.sh("workload memory || true").ok();
    wait_fault(&agent, "warning", "NodeOutOfMemory", &["killed workload"]);

    cause(&guest, "warn");
    wait::until(
        "the WARN",
        || kernel_events(&guest, "warn", ""),
        |it| *it > 0,
    );
    assert!(agent.status().alert("KernelOops").is_null());
    guest.sh("sh -c 'echo oops >/proc/fault' || true").ok();
    let oops = wait_fault(
        &agent,
        "critical",
        "KernelOops",
        &["NULL pointer", "[fault]"],
    );
    assert_eq!(oops["action"], "reboot");
    assert_replays(&guest, &agent);
    assert_eq!(kernel_events(&guest, "oops", ""), 1);
}

fn a_hung_task_warns_and_a_hung_kubelet_is_critical(guest: &Guest, agent: &GuestAgent) {
    let freeze = "fsfreeze --freeze /var/lib/kubelet; workload write /var/lib/kubelet/a &";
    guest.sh(&format!("{REPORT_HUNG_TASKS}; {freeze}")).ok();
    wait_fault(
        agent,
        "warning",
        "TaskHung",
        &["workload", "percpu_rwsem_wait"],
    );
    guest.sh("kubelet write /var/lib/kubelet/b &").ok();
    assert_eq!(
        wait_fault(agent, "critical", "TaskHung", &["kubelet"])["target"],
        "kubelet"
    );
    guest.sh("fsfreeze --unfreeze /var/lib/kubelet").ok();
    agent.wait_state("healthy");
}

fn five_starts_of_a_service_warn(guest: &Guest, agent: &GuestAgent) {
    guest
        .sh("for start in 1 2 3 4; do containerd; containerd --version; done")
        .ok();
    let starts = || kernel_events(guest, "service-start", "containerd");
    wait::until("four starts", starts, |it| *it == 4);
    assert!(agent.status().alert_ids().is_empty());
    guest.sh("containerd").ok();
    wait_fault(agent, "warning", "ServiceRestarting", &["containerd"]);
    agent.cli(&["alert", "clear", "ServiceRestarting"]).ok();
}

fn tables_overflow_and_the_clock_is_lost(guest: &Guest, agent: &GuestAgent) {
    // No neighbour answers. Each ping is a new connection, and to a new address.
    let script = "ip link add nic0 type veth peer name far; ip link set far up; ip link set nic0 up
        ip address add 198.51.100.1/24 dev nic0
        workload clock lost
        cd /proc/sys/net; echo 6 >ipv4/neigh/default/gc_thresh3
        until [ -e /calm ]; do
            for host in $(seq 2 20); do ping -c 1 -W 1 198.51.100.$host & done; wait
        done >/dev/null 2>&1 &";
    guest.sh(script).ok();
    wait_fault(
        agent,
        "critical",
        "KernelTableFull",
        &["IPv4 neighbour", "gc_thresh3"],
    );
    wait_fault(agent, "warning", "ClockUnsynchronized", &[]);
    guest
        .sh("echo 8 >/proc/sys/net/netfilter/nf_conntrack_max")
        .ok();
    wait_fault(agent, "critical", "KernelTableFull", &["conntrack"]);
    let script = "touch /calm; workload clock synchronized; cd /proc/sys/net
        echo 1024 >ipv4/neigh/default/gc_thresh3; echo 65536 >netfilter/nf_conntrack_max";
    guest.sh(script).ok();
    agent.wait_state("healthy");
}

fn a_leaked_interface_asks_for_a_reboot(guest: &Guest, agent: &GuestAgent) {
    cause(guest, "hold far");
    guest
        .sh("sysctl -qw net.core.netdev_unregister_timeout_secs=1; ip link delete far &")
        .ok();
    assert_eq!(
        wait_fault(agent, "critical", "NetdevStuck", &["far"])["action"],
        "reboot"
    );
    cause(guest, "put");
    agent.wait_state("healthy");
}

fn lockups_warn_and_the_third_is_critical(guest: &Guest, agent: &GuestAgent) {
    let rcu_timeout =
        |seconds| format!("echo {seconds} >/sys/module/rcupdate/parameters/rcu_cpu_stall_timeout");
    // The timeout applies from the next grace period, which the unmount begins and the hog holds up.
    let busy = "while [ ! -e /stalled ]; do unshare -m true; done >/dev/null 2>&1 &";
    guest
        .sh(&format!("{}; {busy} sleep 1", rcu_timeout(3)))
        .ok();
    wait::ok("an RCU stall", || {
        guest
            .sh("echo lockup 4 >/proc/fault; dmesg | grep -q 'INFO: rcu.*detected stall'")
            .result()
    });
    wait_fault(agent, "warning", "KernelLockup", &["RCU"]);
    guest
        .sh(&format!(
            "touch /stalled; {}; sysctl -qw kernel.watchdog_thresh=1; sleep 1",
            rcu_timeout(21)
        ))
        .ok();
    // It is reported more than once.
    cause(guest, "lockup 6");
    wait_fault(agent, "warning", "KernelLockup", &["soft lockup"]);
    cause(guest, "lockup 4");
    guest.sh("sysctl -qw kernel.watchdog_thresh=10").ok();
    wait_fault(agent, "critical", "KernelLockup", &["CPU 0"]);
}

#[test]
fn without_probes_the_log_and_polls_serve_and_a_panic_is_told_after_the_reboot() {
    // The firmware leaves this memory as it is at a reset.
    let guest = node(&Kernel::newest())
        .command_line("memmap=1M$0x8000000 panic=0")
        .modules(&["ramoops mem_address=0x8000000 mem_size=0x100000 record_size=0x20000"])
        .at_boot("mount -t pstore pstore /sys/fs/pstore")
        .boot();
    let config = format!("{SENSORS}detectors: {{ServiceRestarting: {{starts: 1}}}}");
    let agent = GuestAgent::start_with(&guest, &config, WITHOUT_PROBES, "");
    let status = agent.wait_state("healthy");
    assert_eq!(status.sensor("tasks")["state"], "degraded");
    let hang = "fsfreeze --freeze /var/lib/kubelet; kubelet write /var/lib/kubelet/a &";
    guest.sh(&format!("{REPORT_HUNG_TASKS}; {hang}")).ok();
    let before = wait_fault(&agent, "critical", "TaskHung", &["kubelet"]);
    wait_fault(&agent, "warning", "ServiceRestarting", &["kubelet"]);
    agent.restart();
    assert_eq!(faults::wait_started(&agent).alert("TaskHung"), &before);
    guest.sh("fsfreeze --unfreeze /var/lib/kubelet").ok();
    agent.wait_no_alert("TaskHung");

    faults::read_bad_sector(&guest, "vda", 3);
    wait_fault(&agent, "critical", "DiskErrors", &["SYSTEM-1"]);
    guest
        .sh("echo test >/sys/fs/ext4/vda/trigger_fs_error")
        .ok();
    wait_fault(
        &agent,
        "critical",
        "FilesystemFailed",
        &["/var/lib/kubelet"],
    );
    cause(&guest, "corrected 1 100");
    wait_fault(&agent, "warning", "MemoryErrors", &["DIMM_A1"]);

    agent.stop();
    guest.reboot(&[GuestAgent::STATE_DIR]);
    let agent = GuestAgent::start_with(&guest, SENSORS, WITHOUT_PROBES, "");
    agent.wait_state("healthy");
    // The command waits for the state to be saved.
    agent.cli(&["silence", "--for", "1s"]).ok();
    guest.panic_and_reboot(&[GuestAgent::STATE_DIR]);
    let agent = GuestAgent::start_with(&guest, SENSORS, WITHOUT_PROBES, "");
    wait_fault(
        &agent,
        "warning",
        "UncleanReboot",
        &["sysrq triggered crash"],
    );
}
