//! A sensor's connection to the engine.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, anyhow};
use node_health_core::{
    config::Config,
    facts::{Fact, Observation, link::LinkInterest, sandbox::SandboxRequest},
    sensor::{Sensor, SensorState},
    step::Request,
    text,
    time::BootTime,
};
use tokio::{sync::watch, time::timeout};

use super::sysfs;
use crate::{clock, hub::Handle, kubernetes::Cluster};

/// How long a read may block before its sensor counts as blind.
const BLOCKED: Duration = Duration::from_secs(10);

const MAX_DETAIL_BYTES: usize = 512;

/// Why a sensor stopped.
#[derive(Debug)]
pub enum Trouble {
    /// This platform has no such signal, and will not until a reboot. It is not tried again.
    Unsupported(String),
    /// The error names the cause and the fix.
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Trouble {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// The engine's latest request of each kind. A sensor subscribes to those that concern it.
#[derive(Clone, Default)]
pub struct Requests {
    pub link: watch::Sender<LinkInterest>,
    pub sandbox: watch::Sender<SandboxRequest>,
    pub topology: watch::Sender<()>,
}

impl Requests {
    pub fn post(&self, request: Request) {
        match request {
            Request::Link(interest) => self.link.send_modify(|old| *old = interest),
            Request::Sandbox(request) => self.sandbox.send_modify(|old| *old = request),
            Request::Topology => self.topology.send_modify(|()| ()),
        }
    }
}

pub struct Port {
    pub sensor: Sensor,
    pub cluster: Option<Cluster>,
    hub: Handle,
    reported: Mutex<Option<(SensorState, String)>>,
}

impl Port {
    pub(super) fn new(sensor: Sensor, hub: Handle, cluster: Option<Cluster>) -> Self {
        Self {
            sensor,
            cluster,
            hub,
            reported: Mutex::new(None),
        }
    }

    pub fn requests(&self) -> &Requests {
        &self.hub.requests
    }

    pub fn config(&self) -> watch::Receiver<Arc<Config>> {
        self.hub.config()
    }

    pub async fn send(&self, fact: Fact) {
        self.hub.tell(fact).await;
    }

    /// Sends a fact with the kernel's own timestamp.
    pub async fn send_at(&self, time: BootTime, fact: Fact) {
        self.hub
            .observe(Observation {
                at: clock::now().at(time),
                fact,
            })
            .await;
    }

    /// The sensor must send the present state next.
    pub async fn lost(&self, count: u64) {
        self.send(Fact::Lost {
            sensor: self.sensor,
            count,
        })
        .await;
    }

    /// Says that it sees only once the present state is sent. Repeating a report costs nothing.
    pub async fn report(&self, state: SensorState, detail: impl AsRef<str>) {
        let detail = text::clean(detail.as_ref(), MAX_DETAIL_BYTES);
        let report = Some((state, detail.clone()));
        let reported = || self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        if *reported() != report {
            self.send(Fact::Sensor {
                sensor: self.sensor,
                state,
                detail,
            })
            .await;
            *reported() = report;
        }
    }

    /// By its last report.
    pub(super) fn sees(&self) -> bool {
        let reported = self.reported.lock().unwrap_or_else(PoisonError::into_inner);
        reported.as_ref().is_some_and(|(state, _)| state.sees())
    }

    /// Runs `read` off the hot path. If it blocks, the sensor is `failed` until it returns; what it
    /// read is then stale, so the sensor must start afresh. `what` is such as "reading sysfs".
    pub async fn blocking<T: Send + 'static>(
        &self,
        what: &str,
        read: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Trouble> {
        let mut task = tokio::task::spawn_blocking(|| sysfs::checked(read));
        if let Ok(result) = timeout(BLOCKED, &mut task).await {
            let short = || format!("{what} failed; raise the limit on open files or on memory");
            return Ok(result?.with_context(short)?);
        }
        let blocked =
            format!("{what} has blocked for over {BLOCKED:?}; look in dmesg for a hung driver");
        self.report(SensorState::Failed, &blocked).await;
        let _stale = task.await?;
        Err(Trouble::Failed(anyhow!(blocked)))
    }
}
