//! The kmsg sensor: waits on the kernel log, and sends the lines that a detector would use.
//!
//! It reads and matches on a thread of its own, so that a storm of lines delays no other sensor.

mod device;
mod reader;
mod repeats;
mod syslog;

use std::{
    fs::OpenOptions,
    io::{self, ErrorKind},
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    time::Duration,
};

use anyhow::anyhow;
use node_health_api::SensorState::{self, Active, Degraded};
use node_health_core::signals::kmsg::{LogPosition, SENSOR};
use tokio::{sync::mpsc, task::spawn_blocking};

use self::{
    device::Device,
    reader::{News, Reader},
    syslog::Syslog,
};
use super::{
    SensorTask, Stopped,
    support::{SensorError, SensorHandle},
};
use crate::check::Check;

pub const TASK: SensorTask = SensorTask {
    sensor: SENSOR,
    hooks: &[PATH],
    checks,
    run: |handle| Box::pin(run(handle)),
};

const PATH: &str = "/dev/kmsg";

/// At most so many of its facts wait in the engine's queue. The rest stays in the kernel's buffer.
const BATCH: usize = 8;

const GIVE_ACCESS: &str =
    "use this release's chart or systemd unit, or mount /dev/kmsg and grant CAP_SYSLOG";

/// One record of the log.
#[derive(Clone, Debug, PartialEq)]
struct Record {
    position: LogPosition,
    /// Whether its facility is 0. The kernel gives any other to what a process writes.
    is_kernels: bool,
    text: String,
    /// How many records before it were overwritten unread.
    lost: u64,
}

/// A way to read the log. Its descriptor has an edge for epoll when there is a new record.
trait Log: AsFd + Send {
    /// `None` once all are read.
    fn next(&mut self) -> io::Result<Option<Record>>;

    /// Set if an edge can be missed: how long to wait at most.
    fn longest_wait(&self) -> Option<Duration> {
        None
    }
}

/// Opens the log after `position`, or at its oldest record. The error says why it cannot be read here.
fn open(
    position: Option<LogPosition>,
) -> Result<(Box<dyn Log>, SensorState, &'static str), String> {
    let cannot = |error: io::Error| format!("cannot read {PATH}: {}", error.kind());
    let file = std::fs::metadata(PATH).map_err(cannot)?;
    // Some container runtimes put the console or /dev/null there.
    if !file.file_type().is_char_device() || file.rdev() != rustix::fs::makedev(1, 11) {
        return Err(format!("{PATH} is not the kernel's log"));
    }
    match OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(PATH)
    {
        Ok(file) => Ok((
            Box::new(Device::new(file, position)),
            Active,
            "waiting on /dev/kmsg",
        )),
        // Only a privileged container may open the device. CAP_SYSLOG is enough for the system call.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => match Syslog::open(position) {
            Ok(log) => Ok((
                Box::new(log),
                Degraded,
                "on syslog(2), since /dev/kmsg may not be opened; a run of lost lines counts as one",
            )),
            Err(why) => Err(format!("{}, nor use syslog(2): {why}", cannot(error))),
        },
        Err(error) => Err(cannot(error)),
    }
}

async fn run(handle: &SensorHandle) -> Stopped {
    let position = handle.hub.visit(|hub| hub.engine.log_position()).await;
    let opened = handle
        .blocking("opening the kernel log", move || open(position))
        .await?;
    let (log, state, detail) =
        opened.map_err(|why| SensorError::Unsupported(format!("{why}; {GIVE_ACCESS}")))?;
    let (sender, mut news) = mpsc::channel(BATCH);
    // Dropping this future closes the pipe, which ends the thread's wait.
    let (stop, _alive) = io::pipe()?;
    let reader = Reader::new(log, position.is_none(), handle.hub.config(), sender);
    let thread = spawn_blocking(move || reader.run(&stop));
    let mut batch = Vec::new();
    while news.recv_many(&mut batch, BATCH).await > 0 {
        for item in batch.drain(..) {
            match item {
                News::Fact(fact) => handle.send(fact).await,
                News::Lost(count) => handle.lost(count).await,
                News::CaughtUp => handle.report(state, detail).await,
            }
        }
        // Only in a storm, since any input has the hub store evidence before it publishes a verdict.
        if !news.is_empty() {
            handle.hub.visit(|_| ()).await;
        }
    }
    let Err(error) = thread.await?;
    Err(anyhow!("reading the kernel log failed: {error}").into())
}

fn checks() -> Vec<Check> {
    vec![match open(None) {
        Ok((_, _, detail)) => Check::ok("kmsg", detail),
        Err(why) => Check::warning(
            "kmsg",
            format!("{why}, so GPU faults are not seen, nor most of the kernel's"),
            GIVE_ACCESS,
        ),
    }]
}
