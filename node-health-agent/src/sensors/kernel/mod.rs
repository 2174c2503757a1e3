//! The kernel sensor: RCU's stalls from a probe, and by polling, the tables, the clock and oopses.

mod pstore;
mod tables;

use std::{path::Path, time::Duration};

use node_health_core::signals::kernel::{KernelCounters, KernelFact, ReadCounters, SENSOR};
use tokio::task::spawn_blocking;

use self::tables::Tables;
use super::{
    SensorTask, Stopped,
    support::{Poller, SensorError, SensorHandle, errors::ErrorProbe, host},
};

pub const TASK: SensorTask = SensorTask {
    sensor: SENSOR,
    hooks: &[
        "tracepoint rcu_stall_warning",
        "/proc",
        "adjtimex",
        "pstore",
    ],
    checks: Vec::new,
    run: |handle| Box::pin(run(handle)),
};

const POLL: Duration = Duration::from_secs(30);

/// Used while a table is this full, so that its overflow and its recovery are both seen soon.
const FAST_POLL: Duration = Duration::from_secs(3);
const FAST_FROM_PERCENT: u8 = 85;

/// The bit of `kernel.tainted` that an oops sets.
const TAINT_DIE: u64 = 1 << 7;

async fn run(handle: &SensorHandle) -> Stopped {
    let mut probe = ErrorProbe::attach(&["rcu_stall_warning"], &[]).await;
    let (state, detail) = probe.state("polling the kernel's tables and its clock");
    let mut requests = handle.hub.requests.subscribe::<ReadCounters>();
    let tables = Tables::open(Path::new("/proc"))
        .map_err(|error| SensorError::Unsupported(format!("cannot read /proc/sys: {error}")))?;
    let mut poller = Poller::new("reading the kernel's counters", tables, read);
    // Nothing waits for it, since the folder of systemd's copies may be on a dead disk.
    let mut last_panic = spawn_blocking(|| pstore::last_panic(host::root()));
    let (mut sent, mut has_panic_come) = (None, false);
    loop {
        let counters = poller.read(handle).await?;
        let is_busy = counters
            .tables
            .iter()
            .any(|it| it.percent >= FAST_FROM_PERCENT);
        if sent.replace(counters.clone()) != sent {
            handle.send(KernelFact::Counters(counters)).await;
        }
        handle.report(state, &detail).await;
        tokio::select! {
            changed = poller.changed(if is_busy { FAST_POLL } else { POLL }) => changed?,
            () = requests.changed() => {}
            stalls = probe.next() => {
                let stalls = stalls?;
                if !stalls.records.is_empty() {
                    handle.send(KernelFact::RcuStall).await;
                }
                handle.lost(stalls.lost).await;
            }
            panic = &mut last_panic, if !has_panic_come => {
                has_panic_come = true;
                if let Some((time, reason)) = panic? {
                    handle.send(KernelFact::Panic { time, reason }).await;
                }
            }
        }
    }
}

fn read(tables: &mut Tables) -> KernelCounters {
    let is_tainted = || tables::number("/proc/sys/kernel/tainted").map(|it| it & TAINT_DIE != 0);
    let oopses = tables::number("/sys/kernel/oops_count").or_else(|| is_tainted().map(u64::from));
    KernelCounters {
        tables: tables.read(),
        clock_is_synchronized: clock_is_synchronized(),
        oopses: oopses.unwrap_or(0),
    }
}

fn clock_is_synchronized() -> Option<bool> {
    // SAFETY: all zeros are a valid `timex`, and with no mode set the call only fills it.
    let (result, state) = unsafe {
        let mut state: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&mut state), state)
    };
    (result >= 0).then_some(state.status & libc::STA_UNSYNC == 0)
}
