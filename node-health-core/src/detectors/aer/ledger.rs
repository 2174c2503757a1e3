//! Holds the kernel's AER totals against the errors that were heard, to find those that were not.

use std::{collections::BTreeMap, mem};

use serde::{Deserialize, Serialize};

use super::{MAX_DEVICES, admit};
use crate::{
    detectors::Context,
    facts::{
        Fact,
        hardware::{AerErrors, AerSeverity},
    },
    ids::PciAddress,
    sensor::Sensor,
    time::{BootTime, Span},
};

/// The flag sets Unsupported Requests apart.
type Key = (PciAddress, AerSeverity, bool);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Ledger {
    /// The last totals, plus what was heard since.
    #[serde(with = "crate::pairs")]
    known: BTreeMap<Key, u64>,
    /// The last time that no error could have gone unheard. `None` before this boot's first totals.
    complete_at: Option<BootTime>,
    listening: bool,
}

fn key(errors: &AerErrors) -> Key {
    (
        errors.address,
        errors.severity,
        errors.are_unsupported_requests(),
    )
}

impl Ledger {
    pub fn keep_time(&mut self, fact: &Fact, now: BootTime) {
        if matches!(fact, Fact::Started { .. }) {
            self.listening = false;
        }
        if self.listening {
            self.complete_at = Some(now);
        }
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
        // A fatal error is often counted on the root port alone.
        let root = cx.inventory.pci.ancestors(errors.address).last();
        let root = root.filter(|_| errors.severity == AerSeverity::Fatal);
        for address in [errors.address].into_iter().chain(root) {
            let key = key(&AerErrors { address, ..*errors });
            let Some(known) = admit(&mut self.known, key, cx) else {
                return;
            };
            *known = known.saturating_add(errors.count);
        }
    }

    /// Returns the errors that were not heard, and the time in which they fell.
    pub fn reconcile(&mut self, totals: &[AerErrors], cx: &Context<'_>) -> (Vec<AerErrors>, Span) {
        let totals = &totals[..totals.len().min(MAX_DEVICES)];
        let now = totals.iter().map(|total| (key(total), total.count));
        let known = mem::replace(&mut self.known, now.collect());
        self.listening = true;
        let Some(since) = self.complete_at.replace(cx.now.boot) else {
            return Default::default();
        };
        let missed = totals.iter().filter_map(|total| {
            let count = total
                .count
                .checked_sub(*known.get(&key(total)).unwrap_or(&0))?;
            (count > 0).then_some(AerErrors { count, ..*total })
        });
        (missed.collect(), cx.now.boot.since(since))
    }

    /// A device's counters go with it.
    pub fn forget(&mut self, address: PciAddress) {
        self.known.retain(|key, _| key.0 != address);
    }
}
