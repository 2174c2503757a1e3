//! Devices, and the table of their kinds.

use std::{fmt, iter, sync::Arc};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use crate::{PciAddress, Target, string_enum, text};

/// All that depends on a device's kind.
pub struct KindInfo {
    /// What messages call it.
    pub noun: &'static str,
    pub impact: Impact,
    /// Whether the network's sensors decide if its health is known. For other kinds, PCIe's do.
    pub network: bool,
    /// Whether a PCI function is of this kind, by its class and subclass, and by its vendor.
    pub is_pci: fn(u16, u16) -> bool,
}

/// Makes `DeviceKind`, with a variant for each row.
macro_rules! table {
    ($($(#[$meta:meta])* $variant:ident = $word:literal $info:tt)+) => {
        string_enum! {
            #[derive(Default)]
            DeviceKind { $($(#[$meta])* $variant = $word,)+ }
        }

        impl DeviceKind {
            pub const fn info(self) -> KindInfo {
                match self { $(Self::$variant => KindInfo $info,)+ }
            }
        }
    };
}

/// PCI vendor ids.
pub const NVIDIA: u16 = 0x10de;
pub const AMD: u16 = 0x1002;

/// A VGA device from any other vendor is a server's or a hypervisor's console.
const GPU_VENDORS: [u16; 3] = [NVIDIA, AMD, 0x8086];

table! {
    Nic = "nic" {
        noun: "NIC", impact: Impact::Essential, network: true,
        is_pci: |class, _| matches!(class, 0x0200..=0x02ff | 0x0c06),
    }
    Gpu = "gpu" {
        noun: "GPU", impact: Impact::Essential, network: false,
        is_pci: |class, vendor| matches!(class, 0x0301..=0x03ff)
            || class == 0x0300 && GPU_VENDORS.contains(&vendor),
    }
    /// An NVSwitch counts as one, though its class is that of a bridge.
    Accelerator = "accelerator" {
        noun: "accelerator", impact: Impact::Essential, network: false,
        is_pci: |class, vendor| matches!((class, vendor), (0x0b40 | 0x1200..=0x12ff, _) | (0x0680, NVIDIA)),
    }
    Drive = "drive" {
        noun: "drive", impact: Impact::Drive, network: false,
        is_pci: |class, _| matches!(class, 0x0100..=0x01ff),
    }
    Bridge = "bridge" {
        noun: "bridge", impact: Impact::Nothing, network: false,
        is_pci: |class, _| matches!(class, 0x0604 | 0x0609),
    }
    /// A bond, or a group of `links.redundant`.
    Group = "group" {
        noun: "group", impact: Impact::Nothing, network: true,
        is_pci: |_, _| false,
    }
    /// Also any kind that only a later release knows.
    #[default]
    #[serde(other)]
    Other = "other" {
        noun: "device", impact: Impact::Nothing, network: false,
        is_pci: |_, _| false,
    }
}

impl DeviceKind {
    /// `class` holds the PCI base class and the subclass, a byte each.
    pub fn of_pci(class: u16, vendor: u16) -> Self {
        let mut kinds = Self::ALL.iter().copied();
        let found = kinds.find(|kind| (kind.info().is_pci)(class, vendor));
        found.unwrap_or_default()
    }

    /// `status` lists such a device even while it is healthy, and the device plugin may offer it.
    pub fn is_used_by_workloads(self) -> bool {
        self.info().impact != Impact::Nothing
    }
}

/// What workloads lose if a device fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Impact {
    Nothing,
    /// Drives are swapped while the node runs, so one matters only while it is there.
    Drive,
    /// The device matters even once it has vanished.
    Essential,
}

string_enum! {
    Health {
        Healthy = "healthy",
        Unknown = "unknown",
        Unhealthy = "unhealthy",
    }
}

string_enum! {
    /// What a link's present state means for its alerts.
    Phase {
        Up = "up",
        /// It should have carrier, and has none.
        Down = "down",
        /// It is in the grace period after routine work. Its alerts stay, and none is raised.
        Settling = "settling",
        /// The same with no time limit: it is set down in a pod, or not yet set up after a reboot.
        Waiting = "waiting",
        /// It was set down or removed on purpose, which ends its alerts.
        Off = "off",
        /// It has never had carrier.
        Unused = "unused",
    }
}

impl Phase {
    /// Whether the link is out of use, so that its alerts no longer apply.
    pub fn ends_alerts(self) -> bool {
        matches!(self, Self::Off | Self::Unused)
    }

    pub fn is_undecided(self) -> bool {
        matches!(self, Self::Settling | Self::Waiting)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub id: Target,
    pub kind: DeviceKind,
    pub interfaces: SmallVec<[SmolStr; 1]>,
    /// The alternative names of those that are watched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub altnames: Vec<SmolStr>,
    pub health: Health,
    /// What a device plugin should do: offer it unless it is unhealthy and the mode is active.
    pub offered: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<SmolStr>,
    /// The phase of its watched link; of the worst, if it has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "text::known")]
    pub link: Option<Phase>,
    /// Carrier losses since it has been watched, less those from routine work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub carrier_losses: Option<u64>,
    /// The switch port of the link that gives `link`, or else of another of its links.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub neighbor: Option<Arc<Neighbor>>,
    /// The device itself has an alert, not just its PF or a bridge. Set only inside the agent.
    #[serde(skip)]
    pub at_fault: bool,
    /// Set only inside the agent.
    #[serde(skip)]
    pub pci: Option<Arc<PciDevice>>,
}

impl Device {
    /// Whether one of its interfaces has this name, or this alternative name.
    pub fn has_interface(&self, name: &str) -> bool {
        self.interfaces
            .iter()
            .chain(&self.altnames)
            .any(|own| own == name)
    }

    /// A NIC, or a vanished device whose kind is not known, as in the state of the first release.
    pub fn may_be_nic(&self) -> bool {
        self.kind == DeviceKind::Nic || self.kind == DeviceKind::Other && self.pci.is_none()
    }
}

/// The other end of a cable, as LLDP last named it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbor {
    pub system: SmolStr,
    pub port: SmolStr,
}

impl fmt::Display for Neighbor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.system, self.port)
    }
}

/// A PCI function, as sysfs describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PciDevice {
    pub address: PciAddress,
    pub kind: DeviceKind,
    pub vendor: u16,
    pub device: u16,
    pub driver: Option<SmolStr>,
    /// The bridge above it.
    pub bridge: Option<PciAddress>,
    /// Set on a virtual function.
    pub physical_function: Option<PciAddress>,
    pub numa_node: Option<u32>,
    /// Its interfaces in the node's own network namespace.
    pub interfaces: Vec<SmolStr>,
    /// Names under `/sys/class/infiniband`.
    pub rdma_devices: Vec<SmolStr>,
    /// The platform's name for the slot that its card is in.
    #[serde(default)]
    pub slot: Option<SmolStr>,
}

impl PciDevice {
    /// A device of which nothing else is known.
    pub fn new(address: PciAddress, kind: DeviceKind) -> Self {
        Self {
            address,
            kind,
            vendor: 0,
            device: 0,
            driver: None,
            bridge: None,
            physical_function: None,
            numa_node: None,
            interfaces: Vec::new(),
            rdma_devices: Vec::new(),
            slot: None,
        }
    }

    /// Whether it is a GPU, or an NVSwitch, of this vendor. AMD's largest have an accelerator's class.
    pub fn is_gpu_of(&self, vendor: u16) -> bool {
        self.vendor == vendor && matches!(self.kind, DeviceKind::Gpu | DeviceKind::Accelerator)
    }

    /// Whether it is a GPU whose driver's log the agent understands.
    pub fn is_supported_gpu(&self) -> bool {
        self.is_gpu_of(NVIDIA) || self.is_gpu_of(AMD)
    }

    pub fn is_virtual_function(&self) -> bool {
        self.physical_function.is_some()
    }

    /// As `lspci -n` writes them, such as `10de:2330`.
    pub fn ids(&self) -> String {
        format!("{:04x}:{:04x}", self.vendor, self.device)
    }

    /// Such as `NIC 0000:84:00.0 (15b3:1021, slot 4, mlx5_core, eth2, mlx5_0)`.
    pub fn title(&self) -> String {
        let noun = self.kind.info().noun;
        let slot = self.slot.iter().map(|slot| format!("slot {slot}"));
        let names = (self.driver.iter().chain(&self.interfaces)).chain(&self.rdma_devices);
        let details: Vec<_> = (iter::once(self.ids()).chain(slot))
            .chain(names.map(SmolStr::to_string))
            .collect();
        format!("{noun} {} ({})", self.address, details.join(", "))
    }
}
