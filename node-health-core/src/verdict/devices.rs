//! The list of devices, and the health of each.

use std::collections::{BTreeMap, BTreeSet};

use super::blind_spot;
use crate::{
    alerts::{Alert, ConditionType},
    config::{Config, Mode},
    facts::link::LinkClass,
    ids::{PciAddress, Target},
    inventory::{Inventory, link::Phase, pci::DeviceKind},
    sensor::{Sensor, SensorState, SensorStatus},
    status::{Device, Health},
};

/// Every device that is in use or has an alert, with its health.
pub(crate) fn devices(
    inventory: &Inventory,
    config: &Config,
    alerts: &[Alert],
    sensors: &[SensorStatus],
) -> Vec<Device> {
    let state = |name| {
        sensors
            .iter()
            .find(|sensor| sensor.name == name)
            .map(|sensor| sensor.state)
    };
    let links_seen = blind_spot(ConditionType::NetworkLinkProblem, sensors).is_none();
    let pci_states = [state(Sensor::Pcie), state(Sensor::Topology)];
    let pci_failed = pci_states.contains(&Some(SensorState::Failed));
    let pci_seen = pci_states.into_iter().flatten().any(SensorState::sees);

    let on_devices = || {
        alerts
            .iter()
            .filter(|alert| alert.condition != ConditionType::OperatorAlert)
    };
    let alerted: BTreeSet<_> = on_devices().map(|alert| &alert.target).collect();
    let faulty: BTreeSet<_> = on_devices()
        .filter(|a| a.withdraws_device())
        .map(|a| &a.target)
        .collect();
    let faulty_pci: BTreeSet<PciAddress> = faulty.iter().filter_map(|id| id.parse().ok()).collect();

    let mut devices = list(inventory, config, &alerted);
    for device in &mut devices {
        let address = device.pci.as_ref().map(|pci| pci.address);
        let mut ancestors = address
            .into_iter()
            .flat_map(|address| inventory.pci.ancestors(address));
        let networked = matches!(device.kind, DeviceKind::Nic | DeviceKind::Group);
        let seen = if networked { links_seen } else { pci_seen };
        device.at_fault = faulty.contains(&device.id);
        device.health = if device.at_fault || ancestors.any(|above| faulty_pci.contains(&above)) {
            Health::Unhealthy
        } else if !seen || address.is_some() && pci_failed {
            Health::Unknown
        } else {
            Health::Healthy
        };
        device.offered = device.health != Health::Unhealthy || config.mode() != Mode::Active;
    }
    devices
}

fn list(inventory: &Inventory, config: &Config, alerted: &BTreeSet<&Target>) -> Vec<Device> {
    let blank = |id: &Target, kind| Device {
        id: id.clone(),
        kind,
        interfaces: Vec::new(),
        health: Health::Unknown,
        offered: true,
        driver: None,
        link: None,
        carrier_losses: None,
        at_fault: false,
        pci: None,
    };
    let mut devices = BTreeMap::new();
    for pci in inventory.pci.devices() {
        let id = Target::from(pci.address);
        if pci.is_listed() || alerted.contains(&id) {
            let (interfaces, driver) = (pci.interfaces.clone(), pci.driver.clone());
            let device = Device {
                interfaces,
                driver,
                pci: Some(pci.clone()),
                ..blank(&id, pci.kind)
            };
            devices.insert(id, device);
        }
    }
    for (subject, link) in inventory.links.iter() {
        let id = &subject.target;
        if !link.is_present() && !alerted.contains(id) {
            continue;
        }
        let bond = link.identity.class == LinkClass::Bond;
        let kind = if bond {
            DeviceKind::Group
        } else {
            DeviceKind::Nic
        };
        let device = devices.entry(id.clone()).or_insert_with(|| blank(id, kind));
        if !device.interfaces.contains(&link.name) {
            device.interfaces.push(link.name.clone());
        }
        device.driver = device
            .driver
            .take()
            .or_else(|| link.identity.driver.clone());
        let rank = |phase: &Phase| (*phase != Phase::Down, *phase);
        device.link = device.link.into_iter().chain([link.phase]).min_by_key(rank);
        let losses = device.carrier_losses.get_or_insert(0);
        *losses = losses.saturating_add(link.counted_losses);
    }
    for (subject, phase, group) in inventory.links.groups(config) {
        let interfaces = inventory
            .links
            .members(group)
            .map(|link| link.name.clone())
            .collect();
        let blank = blank(&subject.target, DeviceKind::Group);
        devices.insert(
            subject.target,
            Device {
                interfaces,
                link: Some(phase),
                ..blank
            },
        );
    }
    // A device plugin takes a device that is not listed for healthy, so a vanished one stays.
    for id in alerted.iter().filter(|id| id.parse::<PciAddress>().is_ok()) {
        devices
            .entry((*id).clone())
            .or_insert_with(|| blank(id, DeviceKind::Other));
    }
    devices.into_values().collect()
}
