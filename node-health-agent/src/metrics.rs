//! The counts behind the metrics. `outputs/metrics` writes them out.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use node_health_api::{Severity, Target};
use node_health_core::model::{Step, Transition};
use node_health_core::signals::{
    Fact, Observation, catalog,
    gpu::{GpuFact, GpuReading, RasCounts, Report},
    kmsg::{KmsgFact, LogLine},
    pcie::{AerSeverity, PcieFact},
    sandbox::{SandboxFact, Verb},
};
use prometheus_client::metrics::histogram::Histogram;

/// Bounds on label values. What is beyond them is counted under [`OTHER`].
const MAX_PLUGINS: usize = 16;
const MAX_ERRING_DEVICES: usize = 128;
const MAX_SIGNATURES: usize = 32;
const MAX_ALERT_IDS: usize = 128;
const OTHER: &str = "other";

/// The kinds of kernel events that have no target. They start at zero, as the built-in alerts do.
const NODE_EVENTS: [&str; 8] = [
    "hung-task",
    "lockup",
    "oops",
    "warn",
    "node-oom-kill",
    "cgroup-oom-kill",
    "netdev-wait",
    "machine-check",
];

/// In seconds, from a fast local plugin to a hung one that the container runtime kills after 4 min.
const CNI_BUCKETS: [f64; 10] = [0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 240.0];
/// In seconds, from a nearby API server to one that was unreachable for a minute.
const WRITE_BUCKETS: [f64; 10] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0];

#[derive(Debug, Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Clone, Debug)]
pub struct Counts {
    /// By alert id. The built-in ones start at zero, so that `increase()` sees their first.
    pub raised: BTreeMap<Target, BTreeMap<Severity, u64>>,
    pub pcie: BTreeMap<Target, BTreeMap<AerSeverity, u64>>,
    /// By device and signature.
    pub gpu: BTreeMap<Target, BTreeMap<Target, u64>>,
    /// By kind and target.
    pub kernel: BTreeMap<&'static str, BTreeMap<Target, u64>>,
    pub cni: BTreeMap<Target, Runs>,
    pub writes: u64,
    pub failed_writes: u64,
    pub write_latency: Histogram,
}

impl Default for Counts {
    fn default() -> Self {
        Self {
            raised: catalog::kinds()
                .map(|kind| (kind.id.into(), BTreeMap::new()))
                .collect(),
            pcie: BTreeMap::new(),
            gpu: BTreeMap::new(),
            kernel: NODE_EVENTS
                .map(|kind| (kind, [(Target::default(), 0)].into()))
                .into(),
            cni: BTreeMap::new(),
            writes: 0,
            failed_writes: 0,
            write_latency: Histogram::new(WRITE_BUCKETS),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Runs {
    pub failures: u64,
    pub duration: Histogram,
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
    let key = if fits { key } else { OTHER.into() };
    map.entry(key).or_default()
}

impl Metrics {
    /// Called on the hot path, after the engine has processed the observation.
    pub fn observe(&self, observation: &Observation, step: &Step) {
        for (kind, target, count) in &step.counts {
            let kinds = &mut self.lock().kernel;
            let total = entry(
                kinds.entry(kind).or_default(),
                target.clone(),
                MAX_ERRING_DEVICES,
            );
            *total = total.saturating_add(*count);
        }
        for transition in &step.transitions {
            if let Transition::Raised(alert) | Transition::Regraded(alert) = transition {
                let raised = &mut self.lock().raised;
                *entry(raised, alert.id.clone(), MAX_ALERT_IDS)
                    .entry(alert.severity)
                    .or_default() += 1;
            }
        }
        match &observation.fact {
            Fact::Pcie(PcieFact::Aer(errors)) => {
                let pcie = &mut self.lock().pcie;
                let device = entry(pcie, errors.address.into(), MAX_ERRING_DEVICES);
                let total = device.entry(errors.severity).or_default();
                *total = total.saturating_add(errors.count);
            }
            Fact::Kmsg(KmsgFact::Line(line)) => self.count_gpu_line(line),
            Fact::Gpu(GpuFact::Gpus(readings)) => self.set_ras_totals(readings),
            // Count the same runs as the detector. A delegate's failure also fails its caller.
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

    /// A scrape renders from a copy, so that the hot path never waits for the lock meanwhile.
    pub fn copy(&self) -> Counts {
        self.lock().clone()
    }

    fn count_gpu_line(&self, line: &LogLine) {
        if let Some(report) = Report::parse(&line.text)
            && let Some(fault) = report.fault()
        {
            let (gpus, device) = (&mut self.lock().gpu, report.address.map(Target::from));
            let gpu = entry(gpus, device.unwrap_or_default(), MAX_ERRING_DEVICES);
            *entry(gpu, fault.signature.clone(), MAX_SIGNATURES) += line.count();
        }
    }

    fn set_ras_totals(&self, readings: &[GpuReading]) {
        let gpus = &mut self.lock().gpu;
        for reading in readings.iter().filter(|it| !it.errors.is_empty()) {
            let total = |count: fn(&RasCounts) -> u64| {
                reading
                    .errors
                    .values()
                    .map(count)
                    .fold(0, u64::saturating_add)
            };
            let gpu = entry(gpus, reading.address.into(), MAX_ERRING_DEVICES);
            gpu.insert("ras-ce".into(), total(|it| it.corrected));
            gpu.insert("ras-ue".into(), total(|it| it.uncorrected));
        }
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
