//! The sandbox sensor: each run of a CNI plugin, from its exec to its exit.

mod error_text;
mod programs;
mod record;
mod runs;

use std::{convert::Infallible, pin::pin, time::Duration};

use node_health_core::{facts::Fact, sensor::SensorState};
use tokio::time::sleep;

use self::{programs::Programs, runs::Runs};
use super::{Port, Trouble};
use crate::kubernetes::pods::PodLabels;

const WORKING: &str = "eBPF on the exec and exit of CNI plugins";

/// While an ADD is under way, how often to ask whether the kernel skipped an exit.
const MISSED_EXIT_POLL: Duration = Duration::from_secs(10);

pub(super) async fn run(port: &Port) -> Result<Infallible, Trouble> {
    let (mut programs, mut ring) = Programs::load().await?;
    let mut config = port.config();
    let keys = config.borrow_and_update().sandbox.label_keys();
    let mut labels = PodLabels::new(port.cluster.as_ref(), keys);
    let mut requests = port.requests().sandbox.subscribe();
    requests.mark_changed();
    let mut runs = Runs::default();
    let mut poll = pin!(sleep(Duration::ZERO));
    let mut news = true;
    loop {
        if std::mem::take(&mut news) {
            let troubles = [programs.trouble(), labels.trouble()];
            match troubles.into_iter().flatten().collect::<Vec<_>>() {
                none if none.is_empty() => port.report(SensorState::Active, WORKING).await,
                some => port.report(SensorState::Degraded, some.join("; ")).await,
            }
        }
        tokio::select! {
            batch = ring.next(record::decode) => {
                let (batch, idle) = (batch?, !runs.is_adding());
                for mut record in batch.records {
                    if let Some(pod) = record.pod_mut() {
                        pod.labels = labels.of(&pod.namespace, &pod.name);
                    }
                    let time = record.time;
                    for fact in runs.take_in(record) {
                        port.send_at(time, Fact::Sandbox(fact)).await;
                    }
                }
                if batch.lost > 0 {
                    runs.doubt();
                    port.lost(batch.lost).await;
                }
                if idle && runs.is_adding() {
                    poll.set(sleep(MISSED_EXIT_POLL));
                }
            }
            () = &mut poll, if runs.is_adding() => {
                poll.set(sleep(MISSED_EXIT_POLL));
                // A run whose exit was skipped would look like a hang.
                let missed = programs.missed_exits();
                if missed > 0 {
                    runs.doubt();
                    port.lost(missed).await;
                }
            }
            changed = requests.changed() => {
                changed?;
                let wanted = requests.borrow_and_update().capture_text;
                programs = tokio::task::spawn_blocking(move || programs.capture_text(wanted)).await?;
                news = true;
            }
            changed = config.changed() => {
                changed?;
                let keys = config.borrow_and_update().sandbox.label_keys();
                if keys != *labels.keys() {
                    (labels, news) = (PodLabels::new(port.cluster.as_ref(), keys), true);
                }
            }
            () = labels.update() => news = true,
        }
    }
}
