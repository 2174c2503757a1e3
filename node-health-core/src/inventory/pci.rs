//! The PCI functions of the node, and which stands on which.

use std::{collections::BTreeMap, iter, mem, sync::Arc};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    facts::hardware::{HardwareFact, RdmaPort},
    ids::PciAddress,
    step::Step,
    text::words,
};

/// Deeper than any real tree, so that a damaged recording cannot make a walk loop.
const MAX_DEPTH: usize = 32;

words! {
    #[derive(Default)]
    DeviceKind {
        Nic = "nic",
        Gpu = "gpu",
        Accelerator = "accelerator",
        Drive = "drive",
        Bridge = "bridge",
        /// A bond, or a group of `links.redundant`.
        Group = "group",
        #[default]
        Other = "other",
    }
}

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
    /// Those in the node's own namespace.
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

    /// Whether workloads use it, so that `status` lists it even when it is healthy.
    pub fn is_listed(&self) -> bool {
        !matches!(self.kind, DeviceKind::Bridge | DeviceKind::Other)
    }

    /// As `lspci -n` writes them, such as `10de:2330`.
    pub fn ids(&self) -> String {
        format!("{:04x}:{:04x}", self.vendor, self.device)
    }

    /// Such as `NIC 0000:84:00.0 (15b3:1021, slot 4, mlx5_core, eth2, mlx5_0)`.
    pub fn title(&self) -> String {
        let noun = match self.kind {
            DeviceKind::Nic => "NIC",
            DeviceKind::Gpu => "GPU",
            DeviceKind::Other => "device",
            kind => kind.as_str(),
        };
        let slot = self.slot.iter().map(|slot| format!("slot {slot}"));
        let names = (self.driver.iter().chain(&self.interfaces)).chain(&self.rdma_devices);
        let details: Vec<_> = (iter::once(self.ids()).chain(slot))
            .chain(names.map(SmolStr::to_string))
            .collect();
        format!("{noun} {} ({})", self.address, details.join(", "))
    }

    pub(crate) fn stake(&self) -> Stake {
        match self.kind {
            DeviceKind::Nic | DeviceKind::Gpu | DeviceKind::Accelerator => Stake::Essential,
            DeviceKind::Drive => Stake::Drive,
            DeviceKind::Bridge | DeviceKind::Group | DeviceKind::Other => Stake::Nothing,
        }
    }
}

/// What workloads lose if a device fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Stake {
    Nothing,
    /// Drives are swapped while the node runs, so this lasts only while one is there.
    Drive,
    /// A NIC, a GPU or an accelerator.
    Essential,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pci {
    devices: BTreeMap<PciAddress, Arc<PciDevice>>,
    /// For each listed device and each bridge above one, the most that depends on it.
    stakes: BTreeMap<PciAddress, Stake>,
    /// As last seen. Unlike a detector's state, this outlives a reboot.
    rdma_ports: Vec<RdmaPort>,
    /// The devices that the latest topology no longer has, each with its ancestors.
    #[serde(skip)]
    vanished: Vec<(Arc<PciDevice>, Vec<PciAddress>)>,
}

impl Pci {
    /// Runs before the detectors hear of the fact.
    pub(crate) fn observe(&mut self, fact: &HardwareFact, step: &mut Step) {
        match fact {
            HardwareFact::Topology(devices) => self.replace(devices, step),
            HardwareFact::RdmaPorts(ports) => {
                step.worth_saving |= self.rdma_ports != *ports;
                self.rdma_ports.clone_from(ports);
            }
            _ => {}
        }
    }

    fn replace(&mut self, devices: &[Arc<PciDevice>], step: &mut Step) {
        let devices = devices.iter().map(|one| (one.address, Arc::clone(one)));
        let now = Self {
            devices: devices.collect(),
            rdma_ports: mem::take(&mut self.rdma_ports),
            ..Self::default()
        };
        let before = mem::replace(self, now);
        step.changed |= self.devices != before.devices;
        step.worth_saving |= self.devices != before.devices;
        for old in before.devices() {
            // With a card gone, the next boot may give its address to another.
            if self
                .get(old.address)
                .is_none_or(|new| new.ids() != old.ids())
            {
                let ancestors = before.ancestors(old.address).collect();
                self.vanished.push((Arc::clone(old), ancestors));
            }
        }
        let mut stakes = BTreeMap::new();
        for device in self.devices().filter(|device| device.is_listed()) {
            for address in self.lineage(device.address) {
                let stake = stakes.entry(address).or_insert(Stake::Nothing);
                *stake = device.stake().max(*stake);
            }
        }
        self.stakes = stakes;
    }

    pub fn get(&self, address: PciAddress) -> Option<&Arc<PciDevice>> {
        self.devices.get(&address)
    }

    pub fn devices(&self) -> impl Iterator<Item = &Arc<PciDevice>> {
        self.devices.values()
    }

    /// The PF and the bridges that a device depends on, nearest first.
    pub fn ancestors(&self, address: PciAddress) -> impl Iterator<Item = PciAddress> {
        let parent = |address: &PciAddress| {
            let device = self.devices.get(address)?;
            device.physical_function.or(device.bridge)
        };
        iter::successors(parent(&address), parent).take(MAX_DEPTH)
    }

    /// The device itself, then its ancestors.
    pub(crate) fn lineage(&self, address: PciAddress) -> impl Iterator<Item = PciAddress> {
        iter::once(address).chain(self.ancestors(address))
    }

    /// `None` if the device is not known.
    pub(crate) fn stake(&self, address: PciAddress) -> Option<Stake> {
        let known = || self.get(address).map(|_| Stake::Nothing);
        self.stakes.get(&address).copied().or_else(known)
    }

    pub(crate) fn is_virtual_function(&self, address: PciAddress) -> bool {
        self.get(address)
            .is_some_and(|device| device.physical_function.is_some())
    }

    pub(crate) fn title(&self, address: PciAddress) -> String {
        self.get(address)
            .map_or_else(|| format!("device {address}"), |device| device.title())
    }

    pub(crate) fn vanished(&self) -> &[(Arc<PciDevice>, Vec<PciAddress>)] {
        &self.vanished
    }

    pub(crate) fn rdma_ports(&self) -> &[RdmaPort] {
        &self.rdma_ports
    }
}
