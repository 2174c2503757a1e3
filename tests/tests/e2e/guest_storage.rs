//! Emulated disks that fail under real drivers and filesystems.

use node_health_tests::{
    Guest, GuestAgent, Health, Kernel,
    faults::{kernel_events, read_bad_sector, wait_fault},
    wait,
};
use serde_json::{Value, json};

use crate::guest_kernel::{LISTEN, assert_replays, node, record};

const CONFIG: &str = "
sensors: {disabled: [carrier, transmit, sandbox, pcie]}
detectors: {PCIeDeviceUnresponsive: {confirm: 1s}}
";

const PORT: &str = "0000:00:11.0";
const DRIVE: &str = "0000:01:00.0";
const RUNTIME: &str = "/var/lib/containerd";

#[test]
fn disks_fail_on_the_oldest_kernel() {
    disks_fail(&Kernel::oldest());
}

#[test]
fn disks_fail_on_the_newest_kernel() {
    disks_fail(&Kernel::newest());
}

fn disks_fail(kernel: &Kernel) {
    // A drive that may share its namespace gets NVMe's multipath, with its hidden disks.
    let guest = node(kernel)
        .modules(&["nvme"])
        .qemu(
            "-device pcie-root-port,id=port1,chassis=1,addr=0x11 -device nvme-subsys,id=subsystem",
        )
        .qemu("-device nvme,id=ssd,bus=port1,serial=NVME-7,subsys=subsystem")
        .disk("runtime", "xfs", "nvme-ns,bus=ssd")
        .disk("volume", "ext4", "virtio-blk-pci,addr=0x12,serial=VOLUME-3")
        .boot();
    let script = format!(
        "until [ -e /dev/nvme0n1 ]; do sleep 0.1; done; test -e /sys/block/nvme0c0n1
        mkdir /fast /volume; mount -t xfs /dev/nvme0n1 /fast; mount -t ext4 /dev/vdb /volume
        mkdir /fast/containerd; ln -s /fast/containerd {RUNTIME}"
    );
    guest.sh(&script).ok();
    let agent = GuestAgent::start_with(&guest, CONFIG, "", LISTEN);
    assert_eq!(
        agent.wait_state("healthy").sensor("nvme")["state"],
        "active"
    );
    record(&guest);

    a_pods_volume_only_warns_until_it_is_unmounted(&guest, &agent);
    the_kubelets_disk_is_critical(&guest, &agent);
    a_drives_warning_is_critical_but_for_its_temperature(&guest, &agent);
    a_failing_drive_is_one_fault(&guest, &agent);
    assert_replays(&guest, &agent);
}

fn a_pods_volume_only_warns_until_it_is_unmounted(guest: &Guest, agent: &GuestAgent) {
    read_bad_sector(guest, "vdb", 40);
    guest
        .sh("echo test >/sys/fs/ext4/vdb/trigger_fs_error")
        .ok();
    wait_fault(
        agent,
        "warning",
        "DiskErrors",
        &["vdb (serial VOLUME-3)", "/volume"],
    );
    let failed = wait_fault(agent, "warning", "FilesystemFailed", &["/volume"]);
    assert_eq!(failed["causedBy"], "DiskErrors");
    // The log tells of only ten in 5 s.
    let errors = || kernel_events(guest, "disk-error", "vdb");
    wait::until("each error to count once", errors, |it| *it == 40);
    guest
        .sh("umount /volume; mount -t ext4 /dev/vdb /volume")
        .ok();
    agent.wait_no_alert("FilesystemFailed");
    agent.cli(&["alert", "clear", "DiskErrors"]).ok();
}

fn the_kubelets_disk_is_critical(guest: &Guest, agent: &GuestAgent) {
    guest.sh("mount -o remount,ro /var/lib/kubelet").ok();
    wait_fault(
        agent,
        "critical",
        "FilesystemFailed",
        &["/var/lib/kubelet", "read-only"],
    );
    guest
        .sh("mount -o remount,rw,errors=remount-ro /var/lib/kubelet")
        .ok();
    agent.wait_state("healthy");

    // The log's limit on its rate must have passed, so that both sources tell of these.
    guest.sh("sleep 5").ok();
    read_bad_sector(guest, "vda", 2);
    wait_fault(
        agent,
        "warning",
        "DiskErrors",
        &["SYSTEM-1", "/var/lib/kubelet"],
    );
    guest.sh("sleep 2").ok();
    assert_eq!(agent.status()["state"], "degraded");
    read_bad_sector(guest, "vda", 1);
    wait_fault(agent, "critical", "DiskErrors", &["SYSTEM-1"]);
    agent.cli(&["alert", "clear", "DiskErrors"]).ok();

    guest
        .sh("echo test >/sys/fs/ext4/vda/trigger_fs_error")
        .ok();
    wait_fault(
        agent,
        "critical",
        "FilesystemFailed",
        &["SYSTEM-1", "read-only"],
    );
    let traced = json!(agent.past_events(&["--kind", "storage"])).to_string();
    assert!(traced.contains("ext4 errors"), "{traced}");
    guest.sh("umount /var/lib/kubelet").ok();
    agent.wait_state("healthy");
}

fn a_drives_warning_is_critical_but_for_its_temperature(guest: &Guest, agent: &GuestAgent) {
    let warn = |bits: u8| {
        let (path, property) = ("/machine/peripheral/ssd", "smart_critical_warning");
        guest.qmp(
            "qom-set",
            json!({"path": path, "property": property, "value": bits}),
        );
        // This spares the wait for the next poll.
        guest.sh("echo change >/sys/class/nvme/nvme0/uevent").ok();
    };
    warn(0b10);
    wait_fault(agent, "warning", "DiskFailing", &["NVME-7", "temperature"]);
    warn(0b110);
    let alert = wait_fault(
        agent,
        "critical",
        "DiskFailing",
        &["NVME-7", "/fast", "reliability"],
    );
    assert_eq!([&alert["target"], &alert["action"]], [DRIVE, "repair"]);
    assert_eq!(agent.status().device(DRIVE)["health"], "unhealthy");
    warn(0);
    agent.wait_state("healthy");
}

fn a_failing_drive_is_one_fault(guest: &Guest, agent: &GuestAgent) {
    let wait_for_cause = |cause: &str, effects: &[&str]| {
        agent.wait_for(&format!("{cause} to explain {effects:?}"), |now| {
            let is_one = |it: &Value| {
                it["target"] == DRIVE && (it["id"] == cause) == it["causedBy"].is_null()
            };
            let is_explained = |id: &&str| now.alert(id)["causedBy"] == cause;
            now.list("alerts").iter().all(is_one) && effects.iter().all(is_explained)
        })
    };
    guest.hmp("drive_del runtime");
    guest
        .sh(&format!(
            "touch {RUNTIME}; sync; dmesg | grep 'XFS.*hut.* down'"
        ))
        .ok();
    wait_fault(
        agent,
        "critical",
        "FilesystemFailed",
        &["xfs", "NVME-7", "shut down"],
    );
    wait_for_cause("DiskErrors", &["FilesystemFailed"]);

    // With its port's memory window closed, the drive cannot come back from a reset.
    let set_port = |offset: u8, value: u8| {
        let config = format!("/sys/bus/pci/devices/{PORT}/config");
        guest
            .sh(&format!(
                r"printf '\{value:o}' | dd of={config} bs=1 seek={offset}"
            ))
            .ok();
    };
    let (command, secondary_bus) = (0x04, 0x19);
    set_port(command, 4);
    guest
        .sh("echo 1 >/sys/class/nvme/nvme0/reset_controller || true")
        .ok();
    wait_fault(agent, "critical", "DiskFailing", &["NVME-7"]);
    wait_for_cause("DiskFailing", &["FilesystemFailed"]);

    // Its config space then reads all ones.
    set_port(secondary_bus, 9);
    wait_for_cause(
        "PCIeDeviceUnresponsive",
        &["DiskFailing", "FilesystemFailed"],
    );
}

#[test]
fn a_scsi_disk_is_found_under_a_map_and_a_partition_and_fails_when_it_is_offline_or_gone() {
    let guest = node(&Kernel::newest())
        .modules(&["virtio_scsi", "sd_mod", "dm_mod"])
        .programs(&["dmsetup", "mkfs.ext4"])
        .qemu("-device virtio-scsi-pci,addr=0x11")
        .disk("runtime", "ext4", "scsi-hd,serial=SCSI-5")
        .boot();
    let agent = GuestAgent::start(&guest, CONFIG);
    agent.wait_state("healthy");
    let script = format!(
        r"printf 'o\nn\np\n1\n\n+40M\nw\n' | fdisk /dev/sda
        dmsetup create runtime --noudevsync --table '0 65536 linear /dev/sda1 0'
        mkfs.ext4 -q /dev/dm-0; mkdir {RUNTIME}; mount -t ext4 /dev/dm-0 {RUNTIME}; sync"
    );
    guest.sh(&script).ok();
    read_bad_sector(&guest, "sda", 3);
    let alert = wait_fault(
        &agent,
        "critical",
        "DiskErrors",
        &["sda (serial SCSI-5)", RUNTIME],
    );
    assert_eq!(alert["target"], "sda");

    // The uevent spares the wait for the next poll.
    guest
        .sh("cd /sys/block/sda; echo offline >device/state; echo change >uevent")
        .ok();
    wait_fault(&agent, "critical", "DiskFailing", &["SCSI-5", "offline"]);
    guest.sh("echo 1 >/sys/block/sda/device/delete").ok();
    wait_fault(&agent, "critical", "DiskFailing", &["SCSI-5", "has gone"]);
    guest.sh(&format!("umount {RUNTIME}")).ok();
    agent.wait_state("healthy");
}
