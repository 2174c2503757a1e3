//! The node's disks, the filesystems on them, and which of those the node cannot do without.

use std::collections::BTreeMap;

use jiff::Timestamp;
use node_health_api::{PciAddress, Target};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// Both maps are by the kernel's name of the block device, as its log has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Layout {
    pub disks: BTreeMap<SmolStr, Disk>,
    pub filesystems: BTreeMap<SmolStr, Filesystem>,
    /// The sensor has reached a bound, and left some out.
    pub is_cut: bool,
}

/// A whole disk with hardware or a hypervisor behind it, or a multipath map of such.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Disk {
    /// It differs for a later disk of the same name.
    pub instance: u64,
    pub serial: Option<SmolStr>,
    /// Its own PCI function, as an NVMe or virtio disk has one.
    pub address: Option<PciAddress>,
    /// The kernel has given up on this SCSI disk.
    pub is_offline: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Filesystem {
    /// It differs once the device has been mounted anew.
    pub instance: u64,
    /// Such as `ext4`.
    pub kind: SmolStr,
    /// The first few, the shortest first. The folders that make it a system one are among them.
    pub mounts: Vec<SmolStr>,
    /// It holds `/`, or the folder of the kubelet or the container runtime.
    pub is_system: bool,
    /// Through any partition, device mapper or RAID.
    pub disks: Vec<SmolStr>,
    pub is_read_only: bool,
    /// XFS refuses even `stat`. It is known only for a system one.
    pub is_shut_down: bool,
    /// What ext4 has noted on the disk since its last fsck.
    pub errors: u64,
    pub last_error: Option<Timestamp>,
}

impl Layout {
    /// All alerts of one drive have one target: its PCI address if it has its own, or else its name.
    pub fn target_of_disk(&self, name: &SmolStr) -> Target {
        let address = self.disks.get(name).and_then(|it| it.address);
        address.map_or_else(|| name.clone(), Target::from)
    }

    /// That of its disk, or for a filesystem on none or several, the name of its own device.
    pub fn target_of_filesystem(&self, name: &SmolStr) -> Target {
        match self.filesystems.get(name).map(|it| &it.disks[..]) {
            Some([disk]) => self.target_of_disk(disk),
            _ => name.clone(),
        }
    }

    /// A disk of this PCI function, a system one if it has any. A cloud's volumes may share a controller.
    pub fn first_disk_at(&self, address: PciAddress) -> Option<&SmolStr> {
        let own = self
            .disks
            .iter()
            .filter(|(_, it)| it.address == Some(address));
        own.map(|(name, _)| name)
            .min_by_key(|name| !self.is_system(name))
    }

    fn filesystems_on<'a>(&'a self, disk: &'a SmolStr) -> impl Iterator<Item = &'a Filesystem> {
        self.filesystems
            .values()
            .filter(|it| it.disks.contains(disk))
    }

    pub fn is_system(&self, disk: &SmolStr) -> bool {
        self.filesystems_on(disk).any(|it| it.is_system)
    }

    /// Such as `nvme0n1 (serial S1)`.
    pub fn name_with_serial(&self, disk: &SmolStr) -> String {
        match self.disks.get(disk).and_then(|it| it.serial.as_ref()) {
            Some(serial) => format!("{disk} (serial {serial})"),
            None => disk.to_string(),
        }
    }

    /// Such as `the disk nvme0n1 (serial S1), which holds / and /data,`.
    pub fn title(&self, disk: &SmolStr) -> String {
        const MAX_MOUNTS: usize = 4;
        let mut filesystems: Vec<_> = self.filesystems_on(disk).collect();
        filesystems.sort_by_key(|it| !it.is_system);
        let mounts = filesystems
            .iter()
            .flat_map(|it| &it.mounts)
            .take(MAX_MOUNTS);
        let mounts: Vec<_> = mounts.map(SmolStr::as_str).collect();
        let disk = self.name_with_serial(disk);
        match mounts.is_empty() {
            true => format!("the disk {disk}"),
            false => format!("the disk {disk}, which holds {},", mounts.join(" and ")),
        }
    }
}

/// The disk that a request's disk stands for. With NVMe's multipath, requests go to a hidden one for
/// each controller: `nvme0c1n2` is a path of `nvme0n2`.
pub fn visible_disk(name: &str) -> SmolStr {
    let path = || {
        let (subsystem, rest) = name.strip_prefix("nvme")?.split_once('c')?;
        Some(format!("nvme{subsystem}n{}", rest.split_once('n')?.1).into())
    };
    path().unwrap_or_else(|| name.into())
}
