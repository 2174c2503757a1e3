//! The detectors: small state machines that turn facts into findings.

mod aer;
mod detector;
mod firmware_fault;
pub(crate) mod link_down;
pub(crate) mod link_flapping;
mod link_missing;
mod link_speed;
mod pcie_link;
mod pcie_missing;
mod pcie_unresponsive;
mod rdma_link_errors;
mod rdma_port_down;
pub mod sandbox;
mod transmit_hang;
mod window;

pub(crate) use self::detector::{Context, Detector, Pending};

// Each name is a key in the state file.
detector::list! {
    link_down: link_down::LinkDown,
    link_flapping: link_flapping::LinkFlapping,
    link_missing: link_missing::LinkMissing,
    link_speed: link_speed::LinkSpeed,
    transmit_hang: transmit_hang::TransmitHang,
    firmware_fault: firmware_fault::FirmwareFault,
    rdma_port_down: rdma_port_down::RdmaPortDown,
    rdma_link_errors: rdma_link_errors::RdmaLinkErrors,
    // It looks at the alerts of a vanished device before the next two end them.
    pcie_missing: pcie_missing::PcieMissing,
    aer: aer::Aer,
    pcie_unresponsive: pcie_unresponsive::PcieUnresponsive,
    pcie_link: pcie_link::PcieLink,
    sandbox: sandbox::Sandbox,
}
