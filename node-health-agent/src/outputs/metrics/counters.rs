//! The metrics that count what happened.

use std::{collections::BTreeMap, fmt};

use node_health_api::{Severity, Status, Target};
use node_health_core::signals::pcie::{self, AerSeverity};
use prometheus_client::metrics::counter::ConstCounter;

use super::Page;
use crate::metrics::Counts;

pub(super) fn write(counts: &Counts, status: &Status, page: &mut Page) -> fmt::Result {
    let sensors = status.sensors.iter();
    let lost = sensors.map(|sensor| ([sensor.name.as_str()], ConstCounter::new(sensor.lost)));
    let help = "Kernel events that were dropped.";
    page.family("lost_events", help, ["sensor"], lost)?;

    let raised = counts.raised.iter().flat_map(|(id, totals)| {
        Severity::ALL.iter().map(|severity| {
            let total = ConstCounter::new(totals.get(severity).copied().unwrap_or_default());
            ([id.as_str(), severity.as_str()], total)
        })
    });
    let help = "Alerts that were raised with, or changed to, each severity.";
    page.family("alerts_raised", help, ["id", "severity"], raised)?;

    let losses = status.devices.iter().filter_map(|device| {
        let losses = ConstCounter::new(device.carrier_losses?);
        Some(([device.id.as_str()], losses))
    });
    let help = "Carrier losses, routine work aside.";
    page.family("carrier_losses", help, ["device"], losses)?;

    pcie_errors(counts, status, page)?;

    let errors = by_two_labels(&counts.gpu);
    let help = "Errors that a GPU's driver logged or counted, those of applications included.";
    page.family("gpu_errors", help, ["device", "signature"], errors)?;

    let events = by_two_labels(&counts.kernel);
    let help = "Faults of the kernel, of storage and of memory, also those that raise no alert.";
    page.family("kernel_events", help, ["kind", "target"], events)?;

    let plugins = || counts.cni.iter();
    let failures =
        plugins().map(|(name, runs)| ([name.as_str()], ConstCounter::new(runs.failures)));
    let help = "CNI ADD runs that failed.";
    page.family("cni_failures", help, ["plugin"], failures)?;
    let durations = plugins().map(|(name, runs)| ([name.as_str()], runs.duration.clone()));
    let help = "Duration of CNI ADD runs.";
    page.family("cni_duration_seconds", help, ["plugin"], durations)?;

    let writes = [
        (["success"], ConstCounter::new(counts.writes)),
        (["failure"], ConstCounter::new(counts.failed_writes)),
    ];
    page.family("node_writes", "Writes to the Node.", ["result"], writes)?;

    let latency = [([], counts.write_latency.clone())];
    let help = "Time from a kernel event to the end of the Node write that reports it.";
    page.family("node_write_latency_seconds", help, [], latency)
}

fn by_two_labels(
    totals: &BTreeMap<impl AsRef<str>, BTreeMap<Target, u64>>,
) -> impl Iterator<Item = ([&str; 2], ConstCounter)> {
    totals.iter().flat_map(|(first, totals)| {
        let totals = totals.iter();
        totals.map(|(second, total)| ([first.as_ref(), second.as_str()], ConstCounter::new(*total)))
    })
}

/// While the sensor works, a device with no errors gets zeros, because Prometheus's `increase()`
/// misses the first error of a series that starts at 1.
fn pcie_errors(counts: &Counts, status: &Status, page: &mut Page) -> fmt::Result {
    let sensor_works = status.sensor_works(pcie::SENSOR.name);
    let clean = status.devices.iter().filter(|device| {
        let pci = device.pci.as_ref();
        let physical = pci.is_some_and(|pci| pci.physical_function.is_none());
        sensor_works && physical && !counts.pcie.contains_key(&device.id)
    });
    let none = BTreeMap::new();
    let clean = clean.map(|device| (&device.id, &none));
    let devices = counts.pcie.iter().chain(clean);
    let errors = devices.flat_map(|(device, totals)| {
        AerSeverity::ALL.iter().map(|severity| {
            let total = ConstCounter::new(totals.get(severity).copied().unwrap_or_default());
            ([device.as_str(), severity.as_str()], total)
        })
    });
    let labels = ["device", "severity"];
    page.family("pcie_errors", "PCIe AER errors.", labels, errors)
}
