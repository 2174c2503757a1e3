//! Lists the PCI functions. It reads only what the kernel remembers, so it wakes no device.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use node_health_core::{
    ids::PciAddress,
    inventory::pci::{DeviceKind, PciDevice},
    text,
};
use smol_str::SmolStr;

use crate::sensors::sysfs;

const NVIDIA: u16 = 0x10de;

/// A VGA device from anyone else is a server's or a hypervisor's console.
const GPU_MAKERS: [u16; 3] = [NVIDIA, 0x1002, 0x8086];

/// `None` without sysfs.
pub(super) fn scan(sys: &Path) -> Option<Vec<Arc<PciDevice>>> {
    fs::metadata(sys.join("bus")).ok()?;
    let slots = slots(sys);
    let devices = addresses(sys).filter_map(|address| describe(sys, address, &slots));
    Some(devices.map(Arc::new).collect())
}

pub fn addresses(sys: &Path) -> impl Iterator<Item = PciAddress> {
    let names = sysfs::list(sys.join("bus/pci/devices")).unwrap_or_default();
    names.into_iter().filter_map(|name| name.parse().ok())
}

pub fn folder(sys: &Path, address: PciAddress) -> PathBuf {
    sys.join(format!("bus/pci/devices/{address}"))
}

/// The PCI functions on the way to the device that a link leads to, from the root down.
pub fn lineage(link: &Path) -> Vec<PciAddress> {
    let path = sysfs::found(fs::read_link(link)).unwrap_or_default();
    // A host bridge's folder, such as `pci0000:00`, is no address.
    let parts = path.iter().filter_map(|part| part.to_str()?.parse().ok());
    parts.collect()
}

/// The names of the slots, by an address without its function.
fn slots(sys: &Path) -> BTreeMap<String, SmolStr> {
    let folder = sys.join("bus/pci/slots");
    let names = sysfs::list(&folder).unwrap_or_default().into_iter();
    names
        .filter_map(|name| {
            Some((
                sysfs::read(folder.join(&name).join("address"))?,
                name.into(),
            ))
        })
        .collect()
}

/// `None` if it has just gone.
fn describe(
    sys: &Path,
    address: PciAddress,
    slots: &BTreeMap<String, SmolStr>,
) -> Option<PciDevice> {
    let folder = folder(sys, address);
    let uevent = sysfs::found(fs::read_to_string(folder.join("uevent")))?;
    let field = |key| uevent.lines().find_map(|line| line.strip_prefix(key));
    let hex = |digits| u16::from_str_radix(digits, 16).ok();
    let (vendor, device) = field("PCI_ID=")?.split_once(':')?;
    let (vendor, device) = (hex(vendor)?, hex(device)?);
    let kind = kind(u32::from_str_radix(field("PCI_CLASS=")?, 16).ok()?, vendor);
    let lineage = lineage(&folder);
    // A card with a switch on it has its functions some levels below the slot.
    let slot = lineage.iter().rev().find_map(|address| {
        let address = address.to_string();
        slots.get(address.split_once('.')?.0)
    });
    let mut found = PciDevice {
        vendor,
        device,
        driver: field("DRIVER=").map(|name| text::from_kernel(name.as_bytes()).into()),
        bridge: lineage.iter().rev().nth(1).copied(),
        slot: slot.cloned(),
        ..PciDevice::new(address, kind)
    };
    let physical_function = sysfs::link_name(folder.join("physfn"));
    found.physical_function = physical_function.and_then(|name| name.parse().ok());
    if found.is_listed() {
        found.numa_node = sysfs::read(folder.join("numa_node"));
    }
    if kind == DeviceKind::Nic {
        found.interfaces = interfaces(&folder, found.driver.as_deref());
        found.rdma_devices = names(folder.join("infiniband"));
    }
    Some(found)
}

fn interfaces(folder: &Path, driver: Option<&str>) -> Vec<SmolStr> {
    if driver != Some("virtio-pci") {
        return names(folder.join("net"));
    }
    let children = names(folder.into());
    let virtio = children.iter().filter(|name| name.starts_with("virtio"));
    virtio
        .flat_map(|name| names(folder.join(name).join("net")))
        .collect()
}

fn names(folder: PathBuf) -> Vec<SmolStr> {
    sysfs::list(folder)
        .into_iter()
        .flatten()
        .map(SmolStr::from)
        .collect()
}

/// `class` holds the base class, the subclass and the interface, a byte each.
fn kind(class: u32, vendor: u16) -> DeviceKind {
    match class >> 8 {
        0x0100..=0x01ff => DeviceKind::Drive,
        0x0200..=0x02ff | 0x0c06 => DeviceKind::Nic,
        0x0300 if !GPU_MAKERS.contains(&vendor) => DeviceKind::Other,
        0x0300..=0x03ff => DeviceKind::Gpu,
        0x0604 | 0x0609 => DeviceKind::Bridge,
        // An NVSwitch.
        0x0680 if vendor == NVIDIA => DeviceKind::Accelerator,
        0x0b40 | 0x1200..=0x12ff => DeviceKind::Accelerator,
        _ => DeviceKind::Other,
    }
}
