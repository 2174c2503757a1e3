//! The list of devices, and the health of each.

use std::collections::BTreeSet;

use node_health_api::{
    Alert, Device, DeviceKind, Health, Mode, PciAddress, PciDevice, Phase, SensorState,
    SensorStatus, Target,
    conditions::{GPU_PROBLEM, NETWORK_LINK_PROBLEM, PCIE_PROBLEM},
};
use smallvec::SmallVec;

use super::blind::missing_sensor;
use crate::{
    model::IndexMap,
    signals::{
        Config, Inventory, catalog,
        link::{LINK_DOWN, LinkClass},
        rdma::RDMA_PORT_DOWN,
    },
};

/// Every device that is in use or has an alert, with its health.
pub fn list(
    inventory: &Inventory,
    config: &Config,
    alerts: &[Alert],
    sensors: &[SensorStatus],
) -> Vec<Device> {
    let network_watched = missing_sensor(NETWORK_LINK_PROBLEM.name, sensors).is_none();
    let pci_sensors = sensors.iter().filter(|status| {
        catalog::sensor(&status.name).is_some_and(|it| it.conditions.contains(&PCIE_PROBLEM))
    });
    let pci_failed = pci_sensors
        .clone()
        .any(|it| it.state == SensorState::Failed);
    let pci_watched = pci_sensors.clone().any(|it| it.state.works());
    let gpus_watched = missing_sensor(GPU_PROBLEM.name, sensors).is_none();

    let alerted: BTreeSet<_> = alerts.iter().map(|alert| &alert.target).collect();
    let withdrawing = alerts.iter().filter(|alert| alert.withdraws_device());
    let at_fault: BTreeSet<_> = withdrawing.map(|alert| &alert.target).collect();
    let still_down = still_down(inventory, config);
    let faulty = at_fault.iter().copied().chain(&still_down);
    let faulty_pci: BTreeSet<PciAddress> = faulty.filter_map(|id| id.parse().ok()).collect();

    let mut devices = describe(inventory, config, &alerted);
    for device in &mut devices {
        let address = device.pci.as_ref().map(|pci| pci.address);
        let mut ancestors = address
            .into_iter()
            .flat_map(|at| inventory.pci.ancestors(at));
        let watched = if device.kind.info().network {
            network_watched
        } else {
            let is_gpu = device
                .pci
                .as_deref()
                .is_some_and(PciDevice::is_supported_gpu);
            pci_watched && (gpus_watched || !is_gpu)
        };
        device.at_fault = at_fault.contains(&device.id);
        let is_faulty = device.at_fault || still_down.contains(&device.id);
        device.health = if is_faulty || ancestors.any(|above| faulty_pci.contains(&above)) {
            Health::Unhealthy
        } else if !watched || address.is_some() && pci_failed {
            Health::Unknown
        } else {
            Health::Healthy
        };
        device.offered = device.health != Health::Unhealthy || config.mode() != Mode::Active;
    }
    devices
}

/// The devices that have not recovered from a lost link. A `clear` or an admin down ends the alert,
/// but a pod could still not use them.
fn still_down(inventory: &Inventory, config: &Config) -> BTreeSet<Target> {
    let (links, mut targets) = (&inventory.links, BTreeSet::new());
    if config.withdraws(LINK_DOWN) {
        let failed = links.iter().filter(|(_, link)| link.failed);
        targets.extend(failed.map(|(subject, _)| subject.target.clone()));
        let groups = links.groups(config).filter(|(_, phase, group)| {
            phase.ends_alerts() && links.members(group).any(|link| link.failed)
        });
        targets.extend(groups.map(|(subject, ..)| subject.target));
    }
    if config.withdraws(RDMA_PORT_DOWN) {
        targets.extend(inventory.pci.rdma.failed(inventory, config));
    }
    targets
}

/// Merges the PCI functions, the links and the groups into one list. It sets no health.
fn describe(inventory: &Inventory, config: &Config, alerted: &BTreeSet<&Target>) -> Vec<Device> {
    let blank = |id: &Target, kind| Device {
        id: id.clone(),
        kind,
        interfaces: SmallVec::new(),
        altnames: Vec::new(),
        health: Health::Unknown,
        offered: true,
        driver: None,
        link: None,
        carrier_losses: None,
        neighbor: None,
        at_fault: false,
        pci: None,
    };
    let mut devices = IndexMap::default();
    for pci in inventory.pci.devices() {
        let id = Target::from(pci.address);
        if pci.kind.is_used_by_workloads() || alerted.contains(&id) {
            let device = devices.entry(id.clone()).or_insert(blank(&id, pci.kind));
            (device.interfaces, device.driver) = (pci.interfaces[..].into(), pci.driver.clone());
            device.pci = Some(pci.clone());
        }
    }
    for (subject, link) in inventory.links.iter() {
        let id = &subject.target;
        if !link.is_present() && !alerted.contains(id) {
            continue;
        }
        let kind = match link.identity.class {
            LinkClass::Bond => DeviceKind::Group,
            _ => DeviceKind::Nic,
        };
        let device = devices.entry(id.clone()).or_insert_with(|| blank(id, kind));
        if !device.interfaces.contains(&link.name) {
            device.interfaces.push(link.name.clone());
        }
        device.altnames.extend_from_slice(&link.identity.altnames);
        if device.driver.is_none() {
            device.driver.clone_from(&link.identity.driver);
        }
        let rank = |phase: &Phase| (*phase != Phase::Down, *phase);
        let is_worst = device
            .link
            .is_none_or(|other| rank(&link.phase) < rank(&other));
        if is_worst {
            device.link = Some(link.phase);
        }
        if link.neighbor.is_some() && (is_worst || device.neighbor.is_none()) {
            device.neighbor.clone_from(&link.neighbor);
        }
        let losses = device.carrier_losses.get_or_insert(0);
        *losses = losses.saturating_add(link.counted_losses);
    }
    for (subject, phase, group) in inventory.links.groups(config) {
        let (mut device, members) = (
            blank(&subject.target, DeviceKind::Group),
            inventory.links.members(group),
        );
        device.interfaces = members.map(|link| link.name.clone()).collect();
        device.link = Some(phase);
        devices.insert(subject.target, device);
    }
    // A device plugin takes a device that is not listed for healthy, so a vanished one stays.
    for &id in alerted {
        if let Ok(address) = id.parse() {
            let kind = inventory.pci.former_kind(address);
            devices.entry(id.clone()).or_insert_with(|| blank(id, kind));
        }
    }
    devices.sort_keys();
    devices.into_values().collect()
}
