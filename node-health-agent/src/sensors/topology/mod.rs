//! The topology sensor: which PCI functions there are, and whether they still answer.

mod poll;
pub(super) mod scan;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    path::Path,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use anyhow::Context;
use node_health_core::{
    facts::{
        Fact,
        hardware::{HardwareFact, PciAnswer, PciState},
    },
    sensor::SensorState,
};
use tokio::{task::spawn_blocking, time::sleep};

use self::poll::Poller;
use super::{Port, Trouble, uevent::Uevents};

/// A device can fall off the bus with no event at all. This is most of an idle agent's work.
const POLL: Duration = Duration::from_secs(15);

/// While a device is silent, which tells a reset from a fault.
const CLOSE_POLL: Duration = Duration::from_secs(1);

/// How often a poll goes through `Port::blocking`, which notices if the others are stuck.
const WATCHED_POLL: Duration = Duration::from_mins(2);

pub(super) async fn run(port: &Port) -> Result<Infallible, Trouble> {
    let sys = Path::new("/sys");
    let mut uevents = Uevents::open(&["pci", "net", "infiniband"]);
    let (mut requests, mut config) = (port.requests().topology.subscribe(), port.config());
    let (mut sent_devices, mut sent_answers) = (None, None);
    loop {
        let devices = port
            .blocking("listing the PCI devices", || scan::scan(sys))
            .await?;
        let devices = devices.context("/sys/bus is not there; mount sysfs")?;
        let poller = Poller::new(sys, &devices, &config.borrow_and_update().pcie);
        let poller = Arc::new(Mutex::new(poller));
        let (state, detail) = match devices.len() {
            0 => (
                SensorState::Unsupported,
                "this machine has no PCI devices".into(),
            ),
            count => (
                SensorState::Active,
                format!("{count} PCI functions in sysfs"),
            ),
        };
        if sent_devices.as_ref() != Some(&devices) {
            (sent_devices, sent_answers) = (Some(devices.clone()), None);
            port.send(Fact::Hardware(HardwareFact::Topology(devices)))
                .await;
        }
        loop {
            let asked = Arc::clone(&poller);
            let answers = port
                .blocking("reading PCI config space", move || ask(&asked))
                .await?;
            let Some(answers) = answers else {
                // A device is being removed, and its uevent may not have come yet.
                sleep(CLOSE_POLL / 4).await;
                break;
            };
            let silent = answers
                .iter()
                .any(|answer| answer.state == PciState::Silent);
            let idle = answers.is_empty();
            if sent_answers.as_ref() != Some(&answers) {
                sent_answers = Some(answers.clone());
                port.send(Fact::Hardware(HardwareFact::PciAnswers(answers.clone())))
                    .await;
            }
            port.report(state, &detail).await;
            tokio::select! {
                () = until_different(&poller, answers, if silent { CLOSE_POLL } else { POLL }), if !idle => {}
                () = sleep(WATCHED_POLL), if !idle => {}
                asked = requests.changed() => asked?,
                changed = config.changed() => break changed?,
                () = uevents.changed() => break,
            }
        }
    }
}

fn ask(poller: &Mutex<Poller>) -> Option<Vec<PciAnswer>> {
    poller.lock().unwrap_or_else(PoisonError::into_inner).ask()
}

/// Polls on a thread that sleeps in between. Waking the runtime and starting a thread for each
/// poll would cost several times as much as the poll.
async fn until_different(poller: &Arc<Mutex<Poller>>, known: Vec<PciAnswer>, every: Duration) {
    let poller = Arc::clone(poller);
    // Dropping this future drops the sender, which ends the thread's wait.
    let (_wanted, unwanted) = mpsc::channel::<Infallible>();
    let poll = move || {
        while unwanted.recv_timeout(every) == Err(RecvTimeoutError::Timeout)
            && ask(&poller).as_ref() == Some(&known)
        {}
    };
    // However it ended, the caller asks again.
    let _ = spawn_blocking(poll).await;
}
