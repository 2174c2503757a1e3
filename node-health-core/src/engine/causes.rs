//! Finds the alert that explains another, so that one fault gets one piece of advice.

use std::{collections::BTreeMap, iter};

use node_health_api::{Action, AlertId, Severity, Target, conditions::STORAGE_PROBLEM};
use serde::{Deserialize, Serialize};

use crate::{
    model::AlertKind,
    rules::AlertTable,
    signals::{Config, Inventory, catalog, storage},
};

/// The faults that stop a whole device, the deepest first.
pub const ROOTS: [&str; 6] = [
    "PCIeDeviceMissing",
    "PCIeDeviceUnresponsive",
    "PCIeFatalError",
    "FirmwareFault",
    "DiskFailing",
    "DiskErrors",
];

/// What follows on a device that has stopped. Their own advice would blame the cable or the driver.
const EFFECTS: [&str; 9] = [
    "DiskFailing",
    "DiskErrors",
    "FilesystemFailed",
    "GpuFault",
    "LinkDown",
    "LinkFlapping",
    "TransmitHang",
    "RdmaPortDown",
    "FirmwareFault",
];

/// For each device with a fault of [`ROOTS`], the deepest one and its action.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Causes(BTreeMap<Target, (AlertId, Action)>);

impl Causes {
    pub fn find(alerts: &AlertTable, config: &Config) -> Self {
        let mut causes = BTreeMap::new();
        let kinds = ROOTS.into_iter().filter_map(catalog::kind);
        for kind in kinds.filter(|kind| config.runs(kind.sensor) && config.detects(kind)) {
            for (target, _, finding) in alerts.findings(&kind.into()) {
                let is_root = match kind.condition == STORAGE_PROBLEM {
                    // A drive's fault is only a warning under a pod's volume, and still the cause.
                    true => finding.signature.as_deref() != Some(storage::TOO_HOT),
                    false => finding.severity == Severity::Critical,
                };
                if is_root {
                    let action = config.overrides(kind).1.unwrap_or(finding.action);
                    causes
                        .entry(target.clone())
                        .or_insert((kind.id.into(), action));
                }
            }
        }
        Self(causes)
    }

    /// The target, id and action of the topmost alert that explains one of this kind on `target`.
    pub fn of(
        &self,
        kind: &AlertKind,
        target: &Target,
        inventory: &Inventory,
    ) -> Option<(&Target, &(AlertId, Action))> {
        if self.0.is_empty() || !EFFECTS.contains(&kind.id) {
            return None;
        }
        let lineage = target.parse().into_iter();
        let above = lineage.flat_map(|at| inventory.pci.ancestors(at).map(Target::from));
        let lineage = iter::once(target.clone()).chain(above);
        let causes = lineage.filter_map(|at| self.0.get_key_value(&at));
        let deeper = ROOTS.split(|id| *id == kind.id).next().unwrap_or_default();
        causes
            .filter(|(_, (id, _))| deeper.contains(&id.as_str()))
            .last()
    }
}
