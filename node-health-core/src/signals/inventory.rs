//! What the node has. Detectors of any signal can read it, and it is kept over a reboot.

use node_health_api::{PciAddress, Target};
use serde::{Deserialize, Serialize};

use super::{kernel::Boots, link::Links, site::Exporters, topology::PciDevices};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub links: Links,
    pub pci: PciDevices,
    pub exporters: Exporters,
    pub boots: Boots,
}

impl Inventory {
    /// The id of the device that has this address, interface or RDMA device.
    pub fn device_named(&self, name: &str) -> Option<Target> {
        let link = || self.links.iter().find(|(_, link)| link.is_called(name));
        let mut functions = self.pci.devices().filter(|device| {
            let mut names = device.interfaces.iter().chain(&device.rdma_devices);
            names.any(|own| own == name)
        });
        let address = pci_address(name).or_else(|| Some(functions.next()?.address));
        address
            .map(Target::from)
            .or_else(|| Some(link()?.0.target.clone()))
    }
}

/// The address in any spelling. Without a function number, as an Xid has it, it is function 0.
pub(super) fn pci_address(name: &str) -> Option<PciAddress> {
    name.parse().ok().or_else(|| {
        let address = format!("{name}.0").parse().ok();
        address.filter(|_| name.matches(':').count() == 2)
    })
}
