//! The PCI functions of the node, and which stands on which.

use std::{collections::BTreeMap, iter, sync::Arc};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{facts::hardware::HardwareFact, ids::PciAddress, step::Step, text::words};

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
}

impl PciDevice {
    /// Whether workloads use it, so that `status` lists it even when it is healthy.
    pub fn is_listed(&self) -> bool {
        !matches!(self.kind, DeviceKind::Bridge | DeviceKind::Other)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pci {
    devices: BTreeMap<PciAddress, Arc<PciDevice>>,
}

impl Pci {
    /// Runs before the detectors hear of the fact.
    pub(crate) fn observe(&mut self, fact: &HardwareFact, step: &mut Step) {
        let HardwareFact::Topology(devices) = fact;
        let devices = devices
            .iter()
            .map(|device| (device.address, Arc::clone(device)))
            .collect();
        step.changed |= self.devices != devices;
        self.devices = devices;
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
}
