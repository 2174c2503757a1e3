//! No workload can condemn a node.

use node_health_tests::{
    Guest, GuestAgent, Health, Kernel,
    faults::{self, AS_THE_FIRST_RELEASE, REPORT_HUNG_TASKS, kernel_events, wait_fault},
    wait,
};
use serde_json::json;

use crate::guest_kernel::{LISTEN, SENSORS, node};

const VOLUME: &str = "/var/lib/kubelet/pods/0a1b/volumes/kubernetes.io~csi/data/mount";

/// Each way in which a workload differs from a service of the host, alone.
const POD_LIKE: [&str; 4] = [
    "setpriv --reuid 1000",
    "setpriv --bounding-set -sys_admin",
    "unshare --pid --fork",
    "sh -c 'echo $$ >/sys/fs/cgroup/kubepods/cgroup.procs; exec \"$@\"' -",
];

#[test]
fn nothing_that_a_pod_does_is_ever_critical() {
    let guest = node(&Kernel::newest())
        .modules(&["loop"])
        .qemu("-device pcie-root-port,id=port1,chassis=1,addr=0x11")
        .disk("volume", "ext4", "virtio-blk-pci,id=attached,bus=port1")
        .programs(&["mkfs.ext4"])
        .boot();
    let script = format!(
        "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir -p kubepods {VOLUME}
        echo 32M >kubepods/memory.max; chmod 777 /var/lib/kubelet; {REPORT_HUNG_TASKS}"
    );
    guest.sh(&script).ok();
    let agent = GuestAgent::start_with(&guest, SENSORS, "", LISTEN);
    agent.wait_state("healthy");

    guest
        .sh(&format!("{} workload memory || true", POD_LIKE[3]))
        .ok();
    wait::until(
        "the kill",
        || kernel_events(&guest, "cgroup-oom-kill", ""),
        |it| *it == 1,
    );
    programs_crash_under_the_names_of_faults(&guest);
    a_volume_is_detached_amid_reads(&guest);
    assert_eq!(faults::ever_raised(&agent), [""; 0]);

    a_loop_image_breaks(&guest, &agent);
    imitations_of_the_kubelet_hang(&guest, &agent);
    a_fuse_mount_hangs_a_pod_and_the_kubelet(&guest, &agent);
    assert!(!faults::was_ever_critical(&agent), "{}", agent.log());
    assert_eq!(kernel_events(&guest, "service-start", "containerd"), 0);
}

fn programs_crash_under_the_names_of_faults(guest: &Guest) {
    let names = [
        "Oops: 0000 [#1]",
        "kernel BUG at a",
        "Out of memory: ",
        "XFS (vda): ",
        "EXT4-fs (vda): ",
    ];
    for name in names {
        let program = format!("'/tmp/{name}'");
        guest
            .sh(&format!(
                "ln -s /usr/local/bin/workload {program}; {program} crash || true"
            ))
            .ok();
    }
    assert_eq!(
        guest.sh("dmesg | grep -c 'segfault at'").ok(),
        names.len().to_string()
    );
}

fn a_volume_is_detached_amid_reads(guest: &Guest) {
    let script = format!(
        "mount -t ext4 /dev/vdb {VOLUME}; workload write {VOLUME}/a; umount {VOLUME}
        while dd if=/dev/vdb of=/dev/null iflag=direct bs=4k count=999; do :; done >/dev/null 2>&1 &"
    );
    guest.sh(&script).ok();
    guest.qmp("device_del", json!({"id": "attached"}));
    wait::ok("the disk to go", || {
        guest.sh("test ! -e /sys/block/vdb").result()
    });
    // An alert for its last errors would have come by then.
    guest.sh("sleep 4").ok();
}

fn a_loop_image_breaks(guest: &Guest, agent: &GuestAgent) {
    let script = format!(
        "truncate -s 16M /tmp/image; mkfs.ext4 -q /tmp/image; losetup /dev/loop0 /tmp/image
        mount -t ext4 /dev/loop0 {VOLUME}; mkdir {VOLUME}/a; umount {VOLUME}
        mount -t ext4 /dev/loop0 {VOLUME}; truncate -s 0 /tmp/image
        ls {VOLUME}/a || true; dmesg | grep -q 'EXT4-fs error'"
    );
    guest.sh(&script).ok();
    wait_fault(agent, "warning", "FilesystemFailed", &["loop0"]);
    assert_eq!(agent.status().alert_ids(), ["FilesystemFailed"]);
    guest.sh(&format!("umount {VOLUME}")).ok();
    agent.wait_state("healthy");
}

fn imitations_of_the_kubelet_hang(guest: &Guest, agent: &GuestAgent) {
    guest.sh("fsfreeze --freeze /var/lib/kubelet").ok();
    for wrapper in POD_LIKE {
        guest
            .sh(&format!("{wrapper} containerd write /var/lib/kubelet/a &"))
            .ok();
    }
    let hung = || kernel_events(guest, "hung-task", "");
    wait::until("each to be reported", hung, |it| {
        *it >= POD_LIKE.len() as u64
    });
    wait_fault(
        agent,
        "warning",
        "TaskHung",
        &["the task containerd", "percpu_rwsem_wait", "others"],
    );
    guest
        .sh("sleep 2; fsfreeze --unfreeze /var/lib/kubelet")
        .ok();
    agent.wait_state("healthy");
}

fn a_fuse_mount_hangs_a_pod_and_the_kubelet(guest: &Guest, agent: &GuestAgent) {
    // Once it is killed, a task whose request was taken waits for the answer and cannot end.
    let script = format!(
        "workload fuse {VOLUME} & echo $! >/fuse.pid
        until grep -q stuck /proc/mounts; do sleep 0.1; done
        cat {VOLUME}/a & sleep 1; kill -9 $!"
    );
    guest.sh(&script).ok();
    wait_fault(agent, "warning", "TaskHung", &["FUSE"]);
    guest.sh(&format!("kubelet write {VOLUME}/a &")).ok();
    wait_fault(agent, "warning", "TaskHung", &["kubelet (task", "FUSE"]);
    guest.sh("kill $(cat /fuse.pid)").ok();
    agent.wait_state("healthy");
}

#[test]
fn with_the_first_releases_rights_check_passes_and_the_probes_still_see() {
    let guest = node(&Kernel::oldest()).modules(&["nvme"]);
    let guest = guest.disk("drive", "ext4", "nvme,serial=NVME-7").boot();
    guest.sh("sysctl -qw kernel.dmesg_restrict=1").ok();
    let agent = GuestAgent::start_with(&guest, "{}", AS_THE_FIRST_RELEASE, "");
    let status = agent.wait_state("healthy");
    agent.cli(&["check"]).ok();
    let verdicts = [
        "KernelProblem",
        "StorageProblem",
        "MemoryProblem",
        "RebootRecommended",
    ]
    .map(|kind| &status.condition(kind)["status"]);
    assert_eq!(verdicts, ["Unknown", "False", "False", "False"]);
    let detail = status.sensor("nvme")["detail"].to_string();
    assert!(detail.contains("CAP_SYS_ADMIN"), "{detail}");

    let hang = "fsfreeze --freeze /var/lib/kubelet; kubelet write /var/lib/kubelet/a &";
    guest.sh(&format!("{REPORT_HUNG_TASKS}; {hang}")).ok();
    wait_fault(&agent, "critical", "TaskHung", &["kubelet"]);
    guest
        .sh("fsfreeze --unfreeze /var/lib/kubelet; echo test >/sys/fs/ext4/vda/trigger_fs_error")
        .ok();
    wait_fault(&agent, "critical", "FilesystemFailed", &["SYSTEM-1"]);
    guest.sh("sh -c 'echo oops >/proc/fault' || true").ok();
    wait_fault(&agent, "critical", "KernelOops", &[]);
}
