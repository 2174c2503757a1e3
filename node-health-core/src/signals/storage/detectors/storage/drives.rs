//! `DiskFailing`.

use std::collections::BTreeMap;

use node_health_api::PciAddress;
use smol_str::SmolStr;

use super::kinds::*;
use crate::signals::{
    prelude::*,
    storage::{Controller, Layout, SENSOR, TOO_HOT},
};

const DRIVES: Bound = Bound {
    name: "NVMe drives",
    max: 256,
    sensor: SENSOR,
};

/// The bits of NVMe's critical warning but that of temperature, each with a signature and its meaning.
const WARNINGS: [(u8, &str, &str); 5] = [
    (1 << 3, "read-only", "has made itself read-only"),
    (
        1 << 2,
        "reliability",
        "says that its reliability is degraded",
    ),
    (1 << 0, "spare", "has too few spare blocks left"),
    (
        1 << 4,
        "backup",
        "has lost the backup of its volatile memory",
    ),
    (
        0b1110_0000,
        "critical-warning",
        "has set a critical warning",
    ),
];
const TEMPERATURE: u8 = 1 << 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Drives {
    /// `None` until the first reading of this boot. One that has lost its driver stays for as long
    /// as its PCI function does.
    controllers: Option<BTreeMap<PciAddress, Drive>>,
    /// System disks that went while they were mounted: the filesystem's device, its instance, and
    /// the disk's title. There are no more than system filesystems.
    lost: BTreeMap<Target, (SmolStr, u64, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Drive {
    controller: Controller,
    is_bound: bool,
    is_dead: bool,
    /// Its title and whether it is a system one, from when it last had a disk.
    role: Option<(String, bool)>,
}

impl Drives {
    pub fn on_controllers(&mut self, controllers: &[Controller], cx: &mut Context<'_>) {
        let drives = self.controllers.get_or_insert_default();
        drives.values_mut().for_each(|it| it.is_bound = false);
        for now in controllers {
            let before = drives.remove(&now.address);
            let before = before.filter(|it| it.controller.serial == now.serial);
            if now.state != "live" || now.critical_warning > Some(0) {
                cx.add_evidence(&now.address.into());
            }
            let last_warning = before
                .as_ref()
                .and_then(|it| it.controller.critical_warning);
            let was_dead = before.as_ref().is_some_and(|it| it.is_dead);
            let drive = Drive {
                controller: Controller {
                    critical_warning: now.critical_warning.or(last_warning),
                    ..now.clone()
                },
                is_bound: true,
                is_dead: now.state == "dead" || was_dead && now.state != "live",
                role: before.and_then(|it| it.role),
            };
            if cx.has_room(drives, &now.address, DRIVES) {
                drives.insert(now.address, drive);
            }
        }
        self.on_topology(cx);
        cx.save();
    }

    pub fn on_topology(&mut self, cx: &Context<'_>) {
        if let Some(drives) = &mut self.controllers {
            drives.retain(|address, it| it.is_bound || cx.inventory.pci.get(*address).is_some());
        }
    }

    pub fn forget_controllers(&mut self) {
        self.controllers = Some(BTreeMap::new());
    }

    /// A name is given anew once it is free, so a drive that has it now comes first.
    fn address_of(&self, name: &str) -> Option<PciAddress> {
        let drives = self.controllers.iter().flatten();
        let named = drives.filter(|(_, it)| it.controller.name == name);
        named.max_by_key(|(_, it)| it.is_bound).map(|it| *it.0)
    }

    pub fn target_of(&self, controller: &str) -> Option<Target> {
        self.address_of(controller).map(Target::from)
    }

    pub fn died(&mut self, controller: &str, is_old: bool) {
        let address = self.address_of(controller).filter(|_| !is_old);
        let drive = address.and_then(|at| self.controllers.as_mut()?.get_mut(&at));
        drive.into_iter().for_each(|it| it.is_dead = true);
    }

    pub fn on_layout(&mut self, before: Option<&Layout>, layout: &Layout, cx: &mut Context<'_>) {
        let is_mounted = |name: &SmolStr, instance: u64| {
            layout
                .filesystems
                .get(name)
                .is_some_and(|it| it.instance == instance)
        };
        self.lost
            .retain(|_, (name, instance, _)| is_mounted(name, *instance));
        let Some(before) = before else { return };
        for (name, filesystem) in before.filesystems.iter().filter(|it| it.1.is_system) {
            // One of several is a member of an array, which is swapped while the node runs.
            if let [disk] = &filesystem.disks[..]
                && !layout.disks.contains_key(disk)
                && is_mounted(name, filesystem.instance)
                && layout
                    .filesystems
                    .get(name)
                    .is_some_and(|it| it.disks.is_empty())
            {
                let (target, title) = (before.target_of_disk(disk), before.title(disk));
                cx.add_evidence(&target);
                self.lost
                    .insert(target, (name.clone(), filesystem.instance, title));
            }
        }
    }

    pub fn forget(&mut self, target: &Target) {
        self.lost.remove(target);
        if let (Some(drives), Ok(cleared)) = (&mut self.controllers, target.parse::<PciAddress>()) {
            drives.retain(|address, it| *address != cleared || it.is_bound);
        }
    }

    pub fn judge(&mut self, layout: &Layout, cx: &mut Context<'_>) {
        // Until then, a finding from before a reboot stands.
        let Some(drives) = &mut self.controllers else {
            return;
        };
        let mut findings = BTreeMap::new();
        let signed = |signature: &str, finding| Finding {
            signature: Some(signature.into()),
            ..finding
        };
        for (name, _) in layout.disks.iter().filter(|(_, it)| it.is_offline) {
            let target = layout.target_of_disk(name);
            let title = layout.title(name);
            let message =
                format!("{title} has been taken offline; see its link and its controller");
            let finding = Finding::new(critical_if(layout.is_system(name)), Action::None, message);
            findings.insert(target, signed("offline", finding));
        }
        for (target, (_, _, title)) in &self.lost {
            let message = format!("{title} has gone while it was in use; see its slot or its link");
            findings.insert(
                target.clone(),
                signed("gone", Finding::critical(Action::None, message)),
            );
        }
        for (address, drive) in drives {
            let target = Target::from(*address);
            if let Some(disk) = layout.first_disk_at(*address) {
                drive.role = Some((layout.title(disk), layout.is_system(disk)));
            }
            if let Some((signature, finding)) = drive.finding() {
                findings.insert(target, signed(signature, finding));
            }
        }
        let findings = findings
            .into_iter()
            .map(|(target, it)| (Subject::whole(target), it));
        cx.set_findings(DISK_FAILING, findings.collect());
    }
}

impl Drive {
    fn finding(&self) -> Option<(&'static str, Finding)> {
        let Controller { name, serial, .. } = &self.controller;
        let unused = || (format!("the drive {name} (serial {serial})"), false);
        let (title, is_system) = self.role.clone().unwrap_or_else(unused);
        let bits = self
            .controller
            .critical_warning
            .filter(|_| self.is_bound)
            .unwrap_or(0);
        let severity = critical_if(is_system);
        if let Some((_, signature, what)) = WARNINGS.iter().find(|it| bits & it.0 != 0) {
            let message = format!("{title} {what}; have it replaced");
            Some((signature, Finding::new(severity, Action::Repair, message)))
        } else if self.is_dead {
            let message =
                format!("{title} has a dead controller; power-cycle the node, or replace it");
            Some(("dead", Finding::new(severity, Action::None, message)))
        } else {
            let message = format!("{title} is outside its range of temperature; see the cooling");
            (bits & TEMPERATURE != 0).then(|| (TOO_HOT, Finding::warning(Action::None, message)))
        }
    }
}
