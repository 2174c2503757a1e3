//! PCI devices, transmit queues, firmware and RDMA ports.

mod aer;
mod nics;
mod rdma;
mod topology;

use std::sync::Arc;

use serde_json::Value;

use super::{NONE, PCI0, node};
use crate::{
    facts::{
        Fact,
        hardware::{AerErrors, AerSeverity, HardwareFact},
    },
    inventory::pci::{DeviceKind, PciDevice},
    sim::Sim,
};

const NIC_PORT: &str = "0000:80:01.0";
const VF: &str = "0000:84:00.2";
const GPU_PORT: &str = "0000:10:01.0";
const SWITCH: &str = "0000:11:00.0";
const GPU0: &str = "0000:12:00.0";
const GPU1: &str = "0000:13:00.0";
const DRIVE_PORT: &str = "0000:20:01.0";
const DRIVE: &str = "0000:21:00.0";
const USB: &str = "0000:00:14.0";

fn devices() -> Vec<PciDevice> {
    use DeviceKind::{Bridge, Drive, Gpu, Nic, Other};
    let tree = [
        (NIC_PORT, Bridge, ""),
        (PCI0, Nic, NIC_PORT),
        (VF, Nic, NIC_PORT),
        (GPU_PORT, Bridge, ""),
        (SWITCH, Bridge, GPU_PORT),
        (GPU0, Gpu, SWITCH),
        (GPU1, Gpu, SWITCH),
        (DRIVE_PORT, Bridge, ""),
        (DRIVE, Drive, DRIVE_PORT),
        (USB, Other, ""),
    ];
    let device = |(address, kind, bridge): (&str, _, &str)| PciDevice {
        vendor: if kind == Gpu { 0x10de } else { 0x8086 },
        device: 0x2330,
        bridge: bridge.parse().ok(),
        physical_function: PCI0.parse().ok().filter(|_| address == VF),
        ..PciDevice::new(address.parse().unwrap(), kind)
    };
    tree.map(device).into()
}

/// The usual node with its PCI tree, and no AER error so far.
fn machine(config: Value) -> Sim {
    let mut sim = node(config);
    sim.scan(&[]);
    sim.hardware(HardwareFact::AerTotals(Vec::new()));
    sim
}

fn errors(address: &str, severity: AerSeverity, status: u32, count: u64) -> AerErrors {
    AerErrors {
        address: address.parse().unwrap(),
        severity,
        status,
        count,
    }
}

fn fatal(address: &str) -> AerErrors {
    errors(address, AerSeverity::Fatal, 0, 1)
}

fn poisoned(address: &str, count: u64) -> AerErrors {
    errors(address, AerSeverity::NonFatal, 1 << 12, count)
}

fn unsupported(address: &str, count: u64) -> AerErrors {
    errors(address, AerSeverity::NonFatal, 1 << 20, count)
}

impl Sim {
    fn hardware(&mut self, fact: HardwareFact) {
        self.tell(Fact::Hardware(fact));
    }

    fn aer(&mut self, errors: AerErrors) {
        self.hardware(HardwareFact::Aer(errors));
    }

    /// Sends the topology, without the devices that are `gone`.
    fn scan(&mut self, gone: &[&str]) {
        let mut devices = devices();
        devices.retain(|device| !gone.contains(&&*device.address.to_string()));
        self.hardware(HardwareFact::Topology(
            devices.into_iter().map(Arc::new).collect(),
        ));
    }

    /// Why no alert has fired yet, for `explain`.
    fn why_not(&self) -> String {
        let pending = self.engine.pending(self.now.boot).into_iter();
        pending.map(|(_, why)| why).collect::<Vec<_>>().join("; ")
    }

    #[track_caller]
    fn assert_one(&self, severity: &str, id: &str, target: &str) {
        assert_eq!(self.alerts(), [format!("{severity} {id} {target}")]);
    }

    #[track_caller]
    fn assert_none(&self) {
        assert_eq!(self.alerts(), NONE);
    }
}
