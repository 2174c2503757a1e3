//! The sensors, one in each folder. Each runs by itself: one that cannot work says why, and is
//! started again. `CONTRIBUTING.md` shows how to add one.

pub mod requirements;
pub mod support;

use std::{convert::Infallible, time::Duration};

use futures_util::future::BoxFuture;
use node_health_api::SensorState;
use node_health_core::{model::Sensor, signals::catalog};
use tokio::time::{Instant, sleep};

use self::support::{SensorError, SensorHandle, btf};
use crate::{
    check::Check,
    hub::{Handle, with_config},
};

/// Declares each folder, and lists its `TASK`.
macro_rules! sensors {
    ($($folder:ident,)+) => {
        $(mod $folder;)+

        /// A wrong length here means that a sensor is missing from this list, or from core's.
        pub static TASKS: [SensorTask; catalog::SENSOR_COUNT] = [$($folder::TASK),+];
    };
}

sensors! {
    link,
    carrier,
    lldp,
    transmit,
    devlink,
    rdma,
    sandbox,
    pcie,
    topology,
    kmsg,
    gpu,
    kernel,
    tasks,
    storage,
    nvme,
    memory,
    metrics,
}

/// The code of one sensor.
pub struct SensorTask {
    pub sensor: &'static Sensor,
    /// What it attaches to or reads, for `doctor`.
    pub hooks: &'static [&'static str],
    /// Checks for `doctor`, of needs that the sensor's state does not show.
    pub checks: fn() -> Vec<Check>,
    /// Sends facts until it cannot go on.
    pub run: fn(&SensorHandle) -> BoxFuture<'_, Stopped>,
}

/// A sensor returns only with an error.
pub type Stopped = Result<Infallible, SensorError>;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_mins(5);

/// Runs each sensor on the present runtime, whenever config has it enabled.
pub fn start(hub: &Handle) {
    let (sharing, first_verdict) = (btf::Sharing::begin(), hub.clone());
    tokio::spawn(async move {
        first_verdict.snapshots().await;
        tokio::task::spawn_blocking(|| drop(sharing));
    });
    for task in &TASKS {
        let hub = hub.clone();
        tokio::spawn(async move {
            let run = async |enabled| {
                if enabled {
                    supervise(task, &SensorHandle::new(task.sensor, hub.clone())).await;
                }
            };
            with_config(&hub, |config| config.runs(task.sensor), run).await;
        });
    }
}

async fn supervise(task: &SensorTask, handle: &SensorHandle) {
    let mut pause = FIRST_RETRY;
    loop {
        let began = Instant::now();
        let Err(error) = (task.run)(handle).await;
        // A sensor that worked for a while has a new fault, so the back-off starts again.
        if handle.works() && began.elapsed() > pause {
            pause = FIRST_RETRY;
        }
        match error {
            SensorError::Unsupported(why) => handle.report(SensorState::Unsupported, why).await,
            SensorError::Failed(error) => {
                handle
                    .report(SensorState::Failed, format!("{error:#}"))
                    .await
            }
        }
        sleep(pause).await;
        pause = (pause * 4).min(LAST_RETRY);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use node_health_core::{engine::Engine, signals::devlink};

    use super::*;
    use crate::{agent, recorder::Recorder};

    #[test]
    fn each_sensor_of_the_catalog_has_its_task() {
        for sensor in catalog::sensors() {
            assert!(TASKS.iter().any(|it| it.sensor == sensor), "{sensor:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_unsupported_sensor_is_tried_again_ever_less_often() {
        static STARTS: Mutex<Vec<Instant>> = Mutex::new(Vec::new());
        async fn run(handle: &SensorHandle) -> Stopped {
            STARTS.lock().unwrap().push(Instant::now());
            if STARTS.lock().unwrap().len() < 8 {
                return Err(SensorError::Unsupported("not yet".into()));
            }
            handle.report(SensorState::Active, "").await;
            std::future::pending().await
        }
        let task = SensorTask {
            sensor: devlink::SENSOR,
            hooks: &[],
            checks: Vec::new,
            run: |handle| Box::pin(run(handle)),
        };
        let hub = agent::start_hub(Engine::default(), Recorder::default(), Arc::default());
        let handle = SensorHandle::new(task.sensor, hub.await.unwrap());
        let _ = tokio::time::timeout(Duration::from_hours(1), supervise(&task, &handle)).await;

        let status = handle.hub.visit(|hub| hub.engine.status()).await;
        assert!(status.sensor_works("devlink"));
        let starts = STARTS.lock().unwrap();
        let pauses: Vec<_> = starts
            .windows(2)
            .map(|it| (it[1] - it[0]).as_secs())
            .collect();
        assert_eq!(pauses, [1, 4, 16, 64, 256, 300, 300]);
    }
}
