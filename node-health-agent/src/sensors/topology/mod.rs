//! The topology sensor: which PCI functions there are, and whether they still answer.

mod poll;
pub(super) mod scan;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    io,
    path::Path,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use anyhow::{Context, anyhow};
use node_health_core::{
    facts::{
        Fact,
        hardware::{HardwareFact, PciAnswer, PciState},
    },
    ids::PciAddress,
    sensor::SensorState,
};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    task::spawn_blocking,
    time::sleep,
};

use self::poll::Poller;
use super::{Port, Trouble, uevent::Uevents};

/// A device can fall off the bus with no event at all. This is most of an idle agent's work.
const POLL: Duration = Duration::from_secs(15);

/// While a device is silent, which tells a reset from a fault.
const CLOSE_POLL: Duration = Duration::from_secs(1);

/// A device that is being removed fails a few polls before its uevent comes.
const MAX_FAILED_POLLS: u32 = 20;

pub(super) async fn run(port: &Port) -> Result<Infallible, Trouble> {
    let sys = Path::new("/sys");
    let mut uevents = Uevents::open(&["pci", "net", "infiniband"]);
    let (mut requests, mut config) = (port.requests().topology.subscribe(), port.config());
    let (mut sent_devices, mut sent_answers) = (None, None);
    let mut failed_polls = 0;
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
            let answers = match answers {
                Ok(answers) => answers,
                Err(_) if failed_polls < MAX_FAILED_POLLS => {
                    failed_polls += 1;
                    sleep(CLOSE_POLL / 4).await;
                    break;
                }
                Err(address) => Err(anyhow!(
                    "cannot read the config space of {address}; look in dmesg for it"
                ))?,
            };
            failed_polls = 0;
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
                ended = until_different(&poller, answers, if silent { CLOSE_POLL } else { POLL }), if !idle => ended?,
                asked = requests.changed() => asked?,
                changed = config.changed() => break changed?,
                () = uevents.changed() => break,
            }
        }
    }
}

fn ask(poller: &Mutex<Poller>) -> Result<Vec<PciAnswer>, PciAddress> {
    poller.lock().unwrap_or_else(PoisonError::into_inner).ask()
}

/// Polls on a thread that sleeps in between. Waking the runtime and starting a thread for each
/// poll would cost several times as much as the poll.
///
/// It also returns if a poll is stuck. The caller then asks again, and so finds that out.
async fn until_different(
    poller: &Arc<Mutex<Poller>>,
    known: Vec<PciAnswer>,
    every: Duration,
) -> io::Result<()> {
    let poller = Arc::clone(poller);
    let alarm = Arc::new(timerfd_create(
        TimerfdClockId::Monotonic,
        TimerfdFlags::CLOEXEC,
    )?);
    // SAFETY: it holds the descriptor for as long as it lives, and never swaps it.
    let stuck = unsafe { AsyncFd::register_with_interest(Arc::clone(&alarm), Interest::READABLE) }?;
    // Dropping this future drops the sender, which ends the thread's wait.
    let (_wanted, unwanted) = mpsc::channel::<Infallible>();
    let poll = move || {
        // Each poll puts the alarm off past the next, so it wakes nobody while they go on.
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: (every + CLOSE_POLL).try_into().unwrap_or_default(),
        };
        while timerfd_settime(&alarm, TimerfdTimerFlags::empty(), &setting).is_ok()
            && unwanted.recv_timeout(every) == Err(RecvTimeoutError::Timeout)
            && ask(&poller).as_ref() == Ok(&known)
        {}
    };
    tokio::select! {
        _ = spawn_blocking(poll) => Ok(()),
        rung = stuck.readable() => rung.map(drop),
    }
}
