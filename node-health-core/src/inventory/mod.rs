//! What the node has: links, PCI devices, and how they hang together.

mod groups;
pub mod link;
pub mod links;
pub mod pci;

use serde::{Deserialize, Serialize};

use self::{links::Links, pci::Pci};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub links: Links,
    pub pci: Pci,
}
