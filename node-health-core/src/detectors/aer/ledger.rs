//! Holds the kernel's AER totals against the errors that were heard, to find those that were not.

use std::{collections::BTreeMap, mem};

use serde::{Deserialize, Serialize};

use super::{BOUND, MAX_DEVICES, admit};
use crate::{
    detectors::Context,
    facts::{
        Fact,
        hardware::{AerClass, AerErrors, AerSeverity},
    },
    ids::PciAddress,
    sensor::Sensor,
    time::{BootTime, Span},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Ledger {
    /// The last totals, plus what was heard since.
    #[serde(with = "crate::pairs")]
    known: BTreeMap<AerClass, u64>,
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
        if let Some(known) = admit(&mut self.known, errors.class(), cx) {
            *known = known.saturating_add(errors.count);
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
        let known = mem::replace(&mut self.known, AerErrors::by_class(totals));
        self.listening = true;
        let Some(since) = self.complete_at.replace(cx.now.boot) else {
            return Default::default();
        };
        (AerErrors::beyond(&known, totals), cx.now.boot.since(since))
    }

    /// A device's counters go with it, but its root port still counts its fatal errors.
    pub fn forget(&mut self, address: PciAddress) {
        self.known
            .retain(|(own, severity, _), _| *own != address || *severity == AerSeverity::Fatal);
    }
}
