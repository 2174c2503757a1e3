//! The metrics that count what happened.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use node_health_core::{
    facts::{
        Fact, Observation,
        hardware::{AerSeverity, HardwareFact},
        sandbox::{SandboxFact, Verb},
    },
    ids::Target,
    sensor::Sensor,
    status::Status,
};
use prometheus_client::metrics::{counter::ConstCounter, histogram::Histogram};

use super::Page;

/// A node has a handful. Past this, and past [`MAX_ERRING_DEVICES`], counts go to [`OTHER`].
const MAX_PLUGINS: usize = 16;
const MAX_ERRING_DEVICES: usize = 128;
const OTHER: &str = "other";

/// From a local plugin to a hang that the runtime ends after 4 min.
const CNI_BUCKETS: [f64; 10] = [0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 240.0];
/// From a nearby API server to one that was away for a minute.
const WRITE_BUCKETS: [f64; 10] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0];

#[derive(Debug, Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Clone, Debug)]
pub(super) struct Counts {
    pcie: BTreeMap<Target, BTreeMap<AerSeverity, u64>>,
    cni: BTreeMap<Target, Runs>,
    writes: u64,
    failed_writes: u64,
    write_latency: Histogram,
}

impl Default for Counts {
    fn default() -> Self {
        Self {
            pcie: BTreeMap::new(),
            cni: BTreeMap::new(),
            writes: 0,
            failed_writes: 0,
            write_latency: Histogram::new(WRITE_BUCKETS),
        }
    }
}

#[derive(Clone, Debug)]
struct Runs {
    failures: u64,
    duration: Histogram,
}

impl Default for Runs {
    fn default() -> Self {
        Self {
            failures: 0,
            duration: Histogram::new(CNI_BUCKETS),
        }
    }
}

/// The entry for `key`, or for [`OTHER`] once the map is full.
fn entry<V: Default>(map: &mut BTreeMap<Target, V>, key: Target, limit: usize) -> &mut V {
    let fits = map.len() < limit || map.contains_key(&key);
    map.entry(if fits { key } else { OTHER.into() })
        .or_default()
}

impl Metrics {
    /// On the hot path, after the engine has taken the observation.
    pub fn observe(&self, observation: &Observation) {
        match &observation.fact {
            Fact::Hardware(HardwareFact::Aer(errors)) => {
                let pcie = &mut self.lock().pcie;
                let device = entry(pcie, errors.address.into(), MAX_ERRING_DEVICES);
                let total = device.entry(errors.severity).or_default();
                *total = total.saturating_add(errors.count);
            }
            // The runs that the detector judges. A delegate's failure is its caller's too.
            Fact::Sandbox(SandboxFact::Ended { run, took, end, .. })
                if run.verb == Verb::Add && !run.delegate && !run.is_loopback() =>
            {
                let cni = &mut self.lock().cni;
                let runs = entry(cni, run.plugin.clone(), MAX_PLUGINS);
                runs.failures += u64::from(!end.is_success());
                runs.duration.observe(took.0.as_secs_f64());
            }
            _ => {}
        }
    }

    /// `latency` is the time since the kernel event, for a write that reports a change.
    pub fn node_write(&self, succeeded: bool, latency: Option<Duration>) {
        let mut counts = self.lock();
        counts.writes += u64::from(succeeded);
        counts.failed_writes += u64::from(!succeeded);
        if let Some(latency) = latency {
            counts.write_latency.observe(latency.as_secs_f64());
        }
    }

    /// So that the hot path does not wait while a page is written.
    pub(super) fn copy(&self) -> Counts {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Counts {
    pub(super) fn write(&self, status: &Status, page: &mut Page) -> fmt::Result {
        let lost = status
            .sensors
            .iter()
            .map(|sensor| ([sensor.name.as_str()], ConstCounter::new(sensor.lost)));
        page.family(
            "lost_events",
            "Kernel events that were dropped.",
            ["sensor"],
            lost,
        )?;

        let losses = status.devices.iter().filter_map(|device| {
            Some((
                [device.id.as_str()],
                ConstCounter::new(device.carrier_losses?),
            ))
        });
        page.family(
            "carrier_losses",
            "Carrier losses, routine work aside.",
            ["device"],
            losses,
        )?;

        self.write_pcie(status, page)?;

        let plugins = || {
            self.cni
                .iter()
                .map(|(plugin, runs)| ([plugin.as_str()], runs))
        };
        let failures = plugins().map(|(plugin, runs)| (plugin, ConstCounter::new(runs.failures)));
        page.family(
            "cni_failures",
            "CNI ADD runs that failed.",
            ["plugin"],
            failures,
        )?;
        let durations = plugins().map(|(plugin, runs)| (plugin, runs.duration.clone()));
        page.family(
            "cni_duration_seconds",
            "Duration of CNI ADD runs.",
            ["plugin"],
            durations,
        )?;

        let writes = [("success", self.writes), ("failure", self.failed_writes)];
        let writes = writes.map(|(result, count)| ([result], ConstCounter::new(count)));
        page.family("node_writes", "Writes to the Node.", ["result"], writes)?;

        let help = "Time from a kernel event to the end of the Node write that reports it.";
        page.family(
            "node_write_latency_seconds",
            help,
            [],
            [([], self.write_latency.clone())],
        )
    }

    /// Devices with no errors get zeros: `increase()` misses a series that is born at 1.
    fn write_pcie(&self, status: &Status, page: &mut Page) -> fmt::Result {
        let seen = status
            .sensors
            .iter()
            .any(|sensor| sensor.name == Sensor::Pcie && sensor.state.sees());
        let clean = status.devices.iter().filter(|device| {
            let physical = device
                .pci
                .as_ref()
                .is_some_and(|pci| pci.physical_function.is_none());
            seen && physical && !self.pcie.contains_key(&device.id)
        });
        let none = BTreeMap::new();
        let devices = self
            .pcie
            .iter()
            .chain(clean.map(|device| (&device.id, &none)));
        let errors = devices.flat_map(|(device, counts)| {
            AerSeverity::ALL.iter().map(|severity| {
                let count = counts.get(severity).copied().unwrap_or_default();
                (
                    [device.as_str(), severity.as_str()],
                    ConstCounter::new(count),
                )
            })
        });
        page.family(
            "pcie_errors",
            "PCIe AER errors.",
            ["device", "severity"],
            errors,
        )
    }
}
