//! The tasks sensor: hung tasks and starts of services from a probe, and the state of each hung task.

mod blocked;
mod services;

use std::{future::pending, pin::pin, time::Duration};

use aya::{Ebpf, programs::RawTracePoint};
use node_health_api::{SensorState, text};
use node_health_common::kernel::TaskRecord;
use node_health_core::{
    model::BootTime,
    signals::tasks::{FollowTasks, HungTask, SENSOR, TasksFact},
};
use tokio::time::sleep;

use self::{blocked::Followed, services::Scanner};
use super::{
    SensorTask, Stopped,
    support::{
        Poller, SensorHandle, host,
        probe::{self, Globals},
        ring::{self, Ring},
    },
};
use crate::{check::Check, sysfs};

pub const TASK: SensorTask = SensorTask {
    sensor: SENSOR,
    hooks: &[
        "tracepoints sched_process_hang and sched_process_exec",
        "/proc",
    ],
    checks,
    run: |handle| Box::pin(run(handle)),
};

/// It is absent from a kernel that was built without the detector, and zero while that is off.
const TIMEOUT: &str = "/proc/sys/kernel/hung_task_timeout_secs";

/// How often a hung task is looked at.
const FOLLOW: Duration = Duration::from_secs(1);

/// How often new processes are looked for when the probe cannot load.
const SCAN: Duration = Duration::from_secs(5);

async fn run(handle: &SensorHandle) -> Stopped {
    let prepare = |globals: &mut Globals| {
        globals.set_offsets(&[
            ("TASK_PID", "task_struct.pid"),
            ("TASK_NAME", "task_struct.comm"),
            ("TASK_THREAD_PID", "task_struct.thread_pid"),
            ("TASK_MM", "task_struct.mm"),
            ("PID_LEVEL", "pid.level"),
            ("MM_ARG_START", "mm_struct.arg_start"),
            ("MM_ARG_END", "mm_struct.arg_end"),
        ])
    };
    let tracepoints: &[&str] = match sysfs::try_read::<u64>(TIMEOUT) {
        Some(_) => &["sched_process_hang", "sched_process_exec"],
        None => &["sched_process_exec"],
    };
    let attach = move |ebpf: &mut Ebpf| {
        tracepoints.iter().try_for_each(|name| {
            let program = probe::program::<RawTracePoint>(ebpf, name)?;
            program.load()?;
            Ok(program.attach(name).map(drop)?)
        })
    };
    let mut loaded = probe::load(probe::object!("tasks"), prepare, attach).await;
    let (state, detail) = match (&loaded, tracepoints.len()) {
        _ if !host::shares_pids() => (SensorState::Degraded, host::NEEDS_PIDS.into()),
        (Ok(_), 2) => (
            SensorState::Active,
            format!("eBPF on {}", tracepoints.join(", ")),
        ),
        (Ok(_), _) => (
            SensorState::Degraded,
            "this kernel does not look for hung tasks".into(),
        ),
        (Err(why), _) => {
            let detail =
                "hung tasks from the log, which tells of the first ten, and services by polling";
            (SensorState::Degraded, format!("{detail}: {why:#}"))
        }
    };
    let events = async {
        match &mut loaded {
            Ok((ebpf, ())) => listen(handle, Ring::open(ebpf)?).await,
            Err(_) => scan(handle).await,
        }
    };
    tokio::select! {
        stopped = events => stopped,
        stopped = follow(handle, state, &detail) => stopped,
    }
}

async fn listen(handle: &SensorHandle, mut ring: Ring) -> Stopped {
    loop {
        let batch = ring.next(ring::plain::<TaskRecord>).await?;
        for record in batch.records {
            let (pid, name) = (record.pid, text::from_kernel(&record.name).into());
            let fact = match record.kind {
                TaskRecord::HUNG => TasksFact::Hung(HungTask { pid, name }),
                _ if services::is_command(&record.arguments) => continue,
                _ => {
                    // One that has ended already was root's, in the host's PID namespace.
                    let is_other = move || services::is_hosts_own(pid) == Some(false);
                    if host::shares_pids() && handle.blocking("reading /proc", is_other).await? {
                        continue;
                    }
                    TasksFact::ServiceStarted { service: name, pid }
                }
            };
            handle.send_at(BootTime(record.time), fact).await;
        }
        handle.lost(batch.lost).await;
    }
}

async fn scan(handle: &SensorHandle) -> Stopped {
    let mut poller = Poller::new(
        "listing the processes",
        Scanner::default(),
        Scanner::services,
    );
    let mut before = poller.read(handle).await?;
    loop {
        poller.changed(SCAN).await?;
        let now = poller.read(handle).await?;
        for (&pid, service) in now.iter().filter(|(pid, _)| !before.contains_key(pid)) {
            let service = service.clone();
            handle
                .send(TasksFact::ServiceStarted { service, pid })
                .await;
        }
        before = now;
    }
}

async fn follow(handle: &SensorHandle, state: SensorState, detail: &str) -> Stopped {
    if !host::shares_pids() {
        handle.report(state, detail).await;
        return pending().await;
    }
    let mut requests = handle.hub.requests.subscribe::<FollowTasks>();
    let mut poller = Poller::new(
        "reading hung tasks in /proc",
        Followed::default(),
        Followed::read,
    );
    loop {
        let FollowTasks(pids) = requests.latest();
        let is_idle = pids.is_empty();
        if !is_idle {
            poller.with_source(handle, |it| it.choose(pids)).await?;
            handle
                .send(TasksFact::Followed(poller.read(handle).await?))
                .await;
        }
        handle.report(state, detail).await;
        // The kernel reports all hung tasks at once, and each is a request.
        let asked = pin!(async {
            requests.changed().await;
            sleep(FOLLOW / 50).await;
        });
        tokio::select! {
            changed = poller.changed(FOLLOW), if !is_idle => changed?,
            () = asked => {}
        }
    }
}

fn checks() -> Vec<Check> {
    vec![match sysfs::try_read::<u64>(TIMEOUT) {
        Some(seconds @ 1..) => Check::ok("hung tasks", format!("reported after {seconds} s")),
        _ => Check::warning(
            "hung tasks",
            "the kernel does not look for them, so TaskHung never fires",
            "set kernel.hung_task_timeout_secs, in a kernel with CONFIG_DETECT_HUNG_TASK",
        ),
    }]
}
