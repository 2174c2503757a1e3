//! Polls sysfs, where the kernel sends no event for a change.
//!
//! A sensor calls [`Poller::read`], sends what it has found, and then waits for
//! [`Poller::changed`] beside its other events.

use std::{
    convert::Infallible,
    io,
    sync::{
        Arc, Mutex,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    task::spawn_blocking,
};

use super::{SensorError, SensorHandle, lock};
use crate::{clock, sysfs};

/// A poll that is this late may be stuck.
const LATE: Duration = Duration::from_secs(1);

/// Polls fall on the multiples of their period, so that those of all sensors wake the machine together.
fn until_next(every: Duration) -> Duration {
    let period = u64::try_from(every.as_nanos()).unwrap_or(u64::MAX).max(1);
    Duration::from_nanos(period - clock::boot().0 % period)
}

/// Takes readings of type `T` from a `Source`, which may keep files open and remember things.
pub struct Poller<Source, T> {
    /// For errors, such as "reading the RDMA ports".
    what: &'static str,
    source: Arc<Mutex<Source>>,
    read: fn(&mut Source) -> T,
    last: Option<T>,
}

impl<Source: Send + 'static, T: Clone + PartialEq + Send + 'static> Poller<Source, T> {
    pub fn new(what: &'static str, source: Source, read: fn(&mut Source) -> T) -> Self {
        Self {
            what,
            source: Arc::new(Mutex::new(source)),
            read,
            last: None,
        }
    }

    /// Takes a reading now, under the watchdog of [`SensorHandle::blocking`].
    pub async fn read(&mut self, handle: &SensorHandle) -> Result<T, SensorError> {
        let reading = self.with_source(handle, self.read).await?;
        Ok(self.last.insert(reading).clone())
    }

    /// Runs other work on the source, under the same watchdog.
    pub async fn with_source<U: Send + 'static>(
        &self,
        handle: &SensorHandle,
        work: impl FnOnce(&mut Source) -> U + Send + 'static,
    ) -> Result<U, SensorError> {
        let source = Arc::clone(&self.source);
        let work = move || work(&mut lock(&source));
        handle.blocking(self.what, work).await
    }

    /// Polls until a reading differs from that of the last [`Poller::read`], fails, or is stuck.
    /// The next `read` shows which. Cancel-safe.
    ///
    /// The polls run on one thread that sleeps in between. To wake the runtime and start a thread
    /// for each would cost several times as much as the poll.
    pub async fn changed(&self, every: Duration) -> io::Result<()> {
        let (source, read, last) = (Arc::clone(&self.source), self.read, self.last.clone());
        let watchdog = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let watchdog = Arc::new(watchdog);
        // SAFETY: the `Arc` keeps the descriptor open for as long as the `AsyncFd` lives.
        let stuck =
            unsafe { AsyncFd::register_with_interest(Arc::clone(&watchdog), Interest::READABLE) }?;
        // Dropping this future drops the sender, which ends the thread's sleep.
        let (_sender, cancelled) = mpsc::channel::<Infallible>();
        let poll = move || {
            let read = || read(&mut lock(&source));
            // Each poll postpones the watchdog past the next one, so it fires only if one is stuck.
            let postponed = Itimerspec {
                it_interval: Timespec::default(),
                it_value: (every + LATE).try_into().unwrap_or_default(),
            };
            while timerfd_settime(&watchdog, TimerfdTimerFlags::empty(), &postponed).is_ok()
                && cancelled.recv_timeout(until_next(every)) == Err(RecvTimeoutError::Timeout)
                && sysfs::checked(read).is_ok_and(|reading| Some(reading) == last)
            {}
        };
        tokio::select! {
            _ = spawn_blocking(poll) => Ok(()),
            fired = stuck.readable() => fired.map(drop),
        }
    }
}
