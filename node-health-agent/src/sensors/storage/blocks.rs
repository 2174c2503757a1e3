//! Finds the disks in sysfs, and those under a block device.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use node_health_api::text;
use node_health_core::signals::storage::{Disk, visible_disk};
use smol_str::SmolStr;

use crate::{sensors::support::pci, sysfs};

/// A cloud's node takes at most 128 volumes, each with a few paths.
pub const MAX_DISKS: usize = 2048;

/// Deeper than encryption on LVM on RAID on partitions.
const MAX_DEPTH: u8 = 8;

pub type Disks = BTreeMap<SmolStr, Disk>;

/// A number that differs for a later file of this name, since sysfs numbers them in rising order.
pub fn instance(path: &Path) -> Option<u64> {
    sysfs::found(path, fs::symlink_metadata(path)).map(|it| it.ino())
}

/// `known` spares the reads of what never changes.
pub fn disks(sys: &Path, known: &Disks) -> Disks {
    let (names, mut disks) = (
        sysfs::list(sys.join("block")).unwrap_or_default(),
        Disks::new(),
    );
    // A drive of removable media fails each read while it is empty.
    let is_fixed = |name: &&String| !["loop", "sr", "fd"].iter().any(|it| name.starts_with(it));
    let (whole, paths): (Vec<_>, Vec<_>) = names
        .iter()
        .filter(is_fixed)
        .partition(|name| visible_disk(name) == **name);
    for name in whole.into_iter().take(MAX_DISKS) {
        let folder = sys.join("block").join(name);
        let Some(instance) = instance(&folder) else {
            continue;
        };
        let known = known
            .get(name.as_str())
            .filter(|it| it.instance == instance);
        let disk = known.cloned().or_else(|| {
            let path = paths.iter().find(|path| visible_disk(path) == *name);
            let own = sys.join("block").join(path.unwrap_or(&name));
            let has_function = name.starts_with("nvme") || name.starts_with("vd");
            Some(Disk {
                instance,
                serial: Some(serial(&folder)?).filter(|it| !it.is_empty()),
                address: pci::lineage(&own).pop().filter(|_| has_function),
                is_offline: false,
            })
        });
        let state = || sysfs::try_read::<String>(folder.join("device/state"));
        disks.extend(disk.map(|disk| {
            let is_offline = name.starts_with("sd") && state().is_some_and(|it| it == "offline");
            (name.into(), Disk { is_offline, ..disk })
        }));
    }
    disks
}

/// `None` if it is no real disk, and empty if it has no serial number.
fn serial(folder: &Path) -> Option<SmolStr> {
    let read =
        |file: &str| sysfs::try_read::<String>(folder.join(file)).filter(|it| !it.is_empty());
    if !folder.join("device").exists() {
        return Some(read("dm/uuid")?.strip_prefix("mpath-")?.into());
    }
    // SCSI's page has a header of four bytes.
    let of_scsi = || {
        Some(text::from_kernel(
            fs::read(folder.join("device/vpd_pg80")).ok()?.get(4..)?,
        ))
    };
    let serial = of_virtio(folder)
        .or_else(|| read("device/serial"))
        .or_else(of_scsi);
    let serial = serial.or_else(|| read("device/wwid")).unwrap_or_default();
    Some(text::clean(serial.trim(), 64).into())
}

/// virtio asks the disk itself. One that hangs keeps this thread, and must not keep the sensor.
fn of_virtio(folder: &Path) -> Option<String> {
    let (path, (sender, answer)) = (
        Some(folder.join("serial")).filter(|it| it.exists())?,
        mpsc::channel(),
    );
    thread::Builder::new()
        .spawn(move || sender.send(sysfs::try_read::<String>(path)))
        .ok()?;
    answer
        .recv_timeout(Duration::from_millis(500))
        .ok()?
        .filter(|it| !it.is_empty())
}

/// The kernel's name of a device under `/dev`, such as `dm-0` for `mapper/root`.
pub fn name_of(sys: &Path, device: &str) -> Option<String> {
    let Some(map) = device.strip_prefix("mapper/") else {
        return Some(device.into());
    };
    let is_it = |name: &String| {
        sysfs::try_read::<String>(sys.join("block").join(name).join("dm/name"))
            .is_some_and(|it| it == map)
    };
    sysfs::list(sys.join("block"))?.into_iter().find(is_it)
}

/// The disks that a block device rests on, or the device itself if it is one.
pub fn under(sys: &Path, name: &str, disks: &Disks) -> Vec<SmolStr> {
    let mut found = Vec::new();
    descend(&sys.join("class/block"), name, disks, MAX_DEPTH, &mut found);
    found.sort();
    found.dedup();
    found
}

fn descend(class: &Path, name: &str, disks: &Disks, depth: u8, found: &mut Vec<SmolStr>) {
    if disks.contains_key(name) {
        return found.push(name.into());
    }
    let folder = class.join(name);
    let lower = match folder.join("partition").exists() {
        true => {
            let whole = fs::read_link(&folder)
                .ok()
                .and_then(|it| it.parent().map(PathBuf::from));
            Vec::from_iter(whole.and_then(|it| Some(it.file_name()?.to_str()?.to_owned())))
        }
        false => sysfs::list(folder.join("slaves")).unwrap_or_default(),
    };
    for name in lower.iter().filter(|_| depth > 0) {
        descend(class, name, disks, depth - 1, found);
    }
}
