//! Finds the alert that explains another, so that one fault gets one piece of advice.

use std::{collections::BTreeMap, iter};

use node_health_api::{Action, AlertId, Severity, Target, conditions::STORAGE_PROBLEM};
use serde::{Deserialize, Serialize};

use crate::{
    model::{AlertKind, Finding},
    rules::AlertTable,
    signals::{Config, Inventory, catalog, gpu::GPU_FAULT, storage},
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

/// The alert that explains another.
#[derive(Clone, Copy)]
pub struct Cause<'a> {
    pub id: &'a AlertId,
    pub target: &'a Target,
    /// For the alert that it explains.
    pub action: Action,
}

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

    /// The topmost alert that explains this finding on `target`.
    pub fn of(
        &self,
        kind: &AlertKind,
        target: &Target,
        finding: &Finding,
        inventory: &Inventory,
    ) -> Option<Cause<'_>> {
        if self.0.is_empty() || !EFFECTS.contains(&kind.id) {
            return None;
        }
        // A part that is worn out needs its repair, whatever else befalls it. A GPU also keeps its
        // own message, which has the Xid that the vendor asks for.
        let is_worn_out = |id| kind.id == id && finding.action == Action::Repair;
        if is_worn_out(GPU_FAULT.id) {
            return None;
        }
        let lineage = target.parse().into_iter();
        let above = lineage.flat_map(|at| inventory.pci.ancestors(at).map(Target::from));
        let lineage = iter::once(target.clone()).chain(above);
        let causes = lineage.filter_map(|at| self.0.get_key_value(&at));
        let deeper = ROOTS.split(|id| *id == kind.id).next().unwrap_or_default();
        let causes = causes.filter(|(_, (id, _))| deeper.contains(&id.as_str()));
        let (target, (id, action)) = causes.last()?;
        let action = if is_worn_out("DiskFailing") {
            Action::Repair
        } else {
            *action
        };
        Some(Cause { id, target, action })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signals::link::Links;

    #[test]
    fn the_lists_of_ids_name_only_built_in_alerts() {
        for id in [&ROOTS[..], &EFFECTS, &Links::CABLE_FAULTS].concat() {
            assert!(catalog::kind(id).is_some(), "{id}");
        }
    }
}
