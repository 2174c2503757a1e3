//! Holds the kernel's AER totals against the errors that were heard, to find those that were not.

use serde::{Deserialize, Serialize};

use super::{BOUND, MAX_DEVICES, admit};
use crate::{
    detectors::Context,
    facts::{
        Fact,
        hardware::{AerCounts, AerErrors, AerSeverity},
    },
    ids::PciAddress,
    sensor::Sensor,
    time::{BootTime, Span},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Ledger {
    /// The last totals, plus what was heard since.
    #[serde(flatten)]
    counts: AerCounts,
    /// The last time that no error could have gone unheard. `None` before this boot's first totals.
    complete_at: Option<BootTime>,
    listening: bool,
}

impl Ledger {
    pub fn keep_time(&mut self, fact: &Fact, cx: &Context<'_>) {
        if matches!(fact, Fact::Started { .. }) {
            self.listening = false;
        }
        if self.listening {
            self.complete_at = Some(cx.now.boot);
        }
        self.listening &= cx.config.runs(Sensor::Pcie);
        if let Fact::Sensor {
            sensor: Sensor::Pcie,
            state,
            ..
        } = fact
        {
            self.listening &= state.sees();
        }
    }

    pub fn hear(&mut self, errors: &AerErrors, cx: &mut Context<'_>) {
        if let Some(known) = admit(&mut self.counts.known, errors.class(), cx) {
            *known = known.saturating_add(errors.count);
            let top = top_of(errors.address, cx);
            self.counts
                .tops
                .extend(top.map(|top| (errors.address, top)));
        }
    }

    /// Returns the errors that were not heard, and the time in which they fell.
    pub fn reconcile(
        &mut self,
        totals: &[AerErrors],
        cx: &mut Context<'_>,
    ) -> (Vec<AerErrors>, Span) {
        if totals.len() > MAX_DEVICES {
            cx.overflow(BOUND);
        }
        let totals = &totals[..totals.len().min(MAX_DEVICES)];
        let missed = self.counts.update(totals, |at| top_of(at, cx));
        self.listening = true;
        let Some(since) = self.complete_at.replace(cx.now.boot) else {
            return Default::default();
        };
        (missed, cx.now.boot.since(since))
    }

    /// A device's counters go with it, but its root port still counts its fatal errors.
    pub fn forget(&mut self, address: PciAddress) {
        let AerCounts { known, tops } = &mut self.counts;
        known.retain(|(own, severity, _), _| *own != address || *severity == AerSeverity::Fatal);
        if !known.keys().any(|class| class.0 == address) {
            tops.remove(&address);
        }
    }
}

fn top_of(address: PciAddress, cx: &Context<'_>) -> Option<PciAddress> {
    let pci = &cx.inventory.pci;
    pci.get(address).and(pci.lineage(address).last())
}
