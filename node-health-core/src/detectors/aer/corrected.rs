//! `PCIeCorrectedErrorStorm`: a link loses no data, but keeps having to send it again.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{admit, timer};
use crate::{
    alerts::{Action, AlertKind, Finding, Severity, Threshold},
    config::Config,
    detectors::{Context, Pending, window::Window},
    facts::hardware::{AerErrors, AerSeverity},
    ids::{PciAddress, Subject},
    sensor::Sensor,
    time::{BootTime, Span},
};

/// Sound links correct an error now and then. Our own choice, as are the others here.
const ERRORS: Threshold = Threshold::count(ID, "errors", 100);

const WINDOW: Threshold = Threshold::span(ID, "window", Span::mins(1));

/// Storms follow the load, and this outlasts a job's pauses.
const QUIET: Threshold = Threshold::span(ID, "quiet", Span::mins(10));

pub(super) const ID: &str = "PCIeCorrectedErrorStorm";

pub static STORM: AlertKind = AlertKind {
    id: ID,
    sensor: Sensor::Pcie,
    thresholds: &[ERRORS, WINDOW, QUIET],
    fires: "at {errors} corrected AER errors in {window} on one device",
    clears: "{quiet} below that",
    advice: "No data was lost, but the link is slower and may be failing. Reseat the card and its \
             riser at the next chance, and try `pcie_aspm=off` if the errors come while it is idle.",
    tenant_message: "A device of this node has many corrected errors.",
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Corrected(BTreeMap<PciAddress, Record>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Record {
    status: u32,
    errors: Window,
}

impl Corrected {
    pub fn add(&mut self, errors: &AerErrors, age: Span, cx: &mut Context<'_>) {
        let (address, now) = (errors.address, cx.now.boot);
        let (window, quiet) = (cx.config.span(WINDOW), cx.config.span(QUIET));
        if age > quiet {
            return;
        }
        let Some(record) = admit(&mut self.0, address, cx) else {
            return;
        };
        // Of errors spread over several windows, one window had at least its share.
        let windows = age.0.as_nanos().div_ceil(window.0.as_nanos().max(1));
        let count = errors.count / u64::try_from(windows.max(1)).unwrap_or(u64::MAX);
        record.status |= errors.status;
        let (subject, needed) = (Subject::whole(address), cx.config.count(ERRORS));
        if record.errors.add(count, now, window) >= needed.into() {
            let message = format!(
                "{} reported {needed} or more corrected PCIe errors in {window}: {}; no data was \
                 lost, but reseat the card at the next chance",
                cx.inventory.pci.title(address),
                AerSeverity::Corrected.decode(record.status),
            );
            cx.raise(
                &STORM,
                &subject,
                Finding::new(Severity::Warning, Action::Repair, message),
            );
            cx.wake_at(&timer(ID, address), Some(now + quiet));
        } else if cx.finding(&STORM, &subject).is_none() {
            cx.wake_at(&timer(ID, address), Some(now + window));
        }
    }

    pub fn end(&mut self, address: PciAddress, cx: &mut Context<'_>) {
        self.0.remove(&address);
        cx.wake_at(&timer(ID, address), None);
        cx.clear(&STORM, &Subject::whole(address));
    }

    pub fn pending(&self, now: BootTime, config: &Config) -> impl Iterator<Item = Pending> {
        let (window, needed) = (config.span(WINDOW), config.count(ERRORS));
        self.0.iter().filter_map(move |(address, record)| {
            let sum = record.errors.sum(now, window);
            let why = format!("{sum} of the {needed} corrected errors in {window} that make {ID}");
            (1..needed.into())
                .contains(&sum)
                .then(|| ((*address).into(), why))
        })
    }
}
