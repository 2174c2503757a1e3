//! The alerts of disks and filesystems, and their thresholds. All are our own choice.

use crate::signals::{prelude::*, storage::SENSOR};

pub const ERRORS: Threshold = Threshold::count("DiskErrors", "errors", 3);
pub const WINDOW: Threshold = Threshold::span("DiskErrors", "window", Span::mins(10));

pub const DISK_ERRORS: &AlertKind = &AlertKind {
    id: "DiskErrors",
    condition: STORAGE_PROBLEM,
    sensor: SENSOR,
    thresholds: &[ERRORS, WINDOW],
    fires: "when a read or a write of a real disk fails. It is critical from {errors} in {window} \
            under /, the kubelet's folder or the container runtime's",
    clears: "{window} without an error, or the disk's removal",
    advice: "See `smartctl -x` or `nvme error-log` for the disk, and its cable or its storage network.",
    tenant_message: "A disk of this node has failed.",
    survives_reboot: false,
    covered_by_redundancy: false,
};

pub const DISK_FAILING: &AlertKind = &AlertKind {
    id: "DiskFailing",
    thresholds: &[],
    fires: "when an NVMe drive sets a critical warning, or the kernel gives up on a disk. It is \
            critical under /, the kubelet's folder or the container runtime's, but not for a \
            temperature alone",
    clears: "the drive's recovery or its replacement",
    advice: "`nvme smart-log` shows the warning. Replace a drive that is worn out or read-only. A \
             dead controller may come back after a power cycle.",
    survives_reboot: true,
    ..*DISK_ERRORS
};

pub const FILESYSTEM_FAILED: &AlertKind = &AlertKind {
    id: "FilesystemFailed",
    thresholds: &[],
    fires: "when ext4 or XFS meets an error, shuts down or turns read-only. It is critical if it \
            holds /, the kubelet's folder or the container runtime's",
    clears: "an unmount, a reboot, or `node-health alert clear FilesystemFailed`",
    advice: "Deal with any alert of its disk first. Then unmount it and run `e2fsck` or `xfs_repair`; \
             for /, that takes a reboot.",
    tenant_message: "A filesystem of this node has failed.",
    ..*DISK_ERRORS
};

pub fn critical_if(is_critical: bool) -> Severity {
    match is_critical {
        true => Severity::Critical,
        false => Severity::Warning,
    }
}
