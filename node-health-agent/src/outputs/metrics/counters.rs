//! The metrics that count what happened.

use std::{
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use node_health_core::{engine::Engine, facts::Observation, status::Status};
use prometheus_client::metrics::{counter::ConstCounter, histogram::Histogram};

use super::Page;

/// From a nearby API server to one that was away for a minute.
const WRITE_BUCKETS: [f64; 10] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 15.0, 60.0];

#[derive(Debug, Default)]
pub struct Metrics(Mutex<Counts>);

#[derive(Clone, Debug)]
pub(super) struct Counts {
    writes: u64,
    failed_writes: u64,
    write_latency: Histogram,
}

impl Default for Counts {
    fn default() -> Self {
        Self {
            writes: 0,
            failed_writes: 0,
            write_latency: Histogram::new(WRITE_BUCKETS),
        }
    }
}

impl Metrics {
    /// On the hot path, after the engine has taken the observation.
    pub fn observe(&self, _: &Observation, _: &Engine) {}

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
}
