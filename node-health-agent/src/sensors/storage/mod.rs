//! The storage sensor: errors of disks and of ext4 from a probe, and the layout that they are judged by.
//!
//! It reads procfs and sysfs. Once it has started it waits for no disk, and never for a pod's mount.

mod blocks;
mod filesystems;
mod system;

use std::{fs::File, future::pending, io, path::Path, pin::pin, sync::Arc, time::Duration};

use node_health_api::text;
use node_health_common::kernel::ErrorKey;
use node_health_core::signals::storage::{IO_ERRORS, Layout, ReadLayout, SENSOR, StorageFact};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{Instant, sleep_until},
};

use self::filesystems::Reader;
use super::{
    SensorTask, Stopped,
    support::{Poller, SensorError, SensorHandle, Uevents, errors::ErrorProbe, host, ring::Batch},
};

pub const TASK: SensorTask = SensorTask {
    sensor: SENSOR,
    hooks: &[
        "tracepoints block_rq_error, ext4_error and ext4_shutdown",
        MOUNTS,
        "/sys/block",
    ],
    checks: Vec::new,
    run: |handle| Box::pin(run(handle)),
};

const MOUNTS: &str = "/proc/1/mountinfo";

const BLOCK_MEMBERS: &[(&str, &str)] = &[
    ("REQUEST_QUEUE", "request.q"),
    ("REQUEST_FLAGS", "request.cmd_flags"),
    ("QUEUE_DISK", "request_queue.disk"),
    ("DISK_NAME", "gendisk.disk_name"),
];
const EXT4_MEMBERS: &[(&str, &str)] = &[("SUPER_NAME", "super_block.s_id")];

const POLL: Duration = Duration::from_secs(30);

/// Each pod makes several mounts, so those cause a reading at most this often.
const MOUNT_PACE: Duration = Duration::from_secs(2);

/// The same for the engine's requests, which a workload can cause with broken loop images.
const REQUEST_PACE: Duration = Duration::from_millis(100);

async fn run(handle: &SensorHandle) -> Stopped {
    if !host::has_nodes_init() {
        return Err(SensorError::Unsupported(host::NEEDS_PIDS.into()));
    }
    let mut uevents = Uevents::open(&["block"]);
    let mut requests = handle.hub.requests.subscribe::<ReadLayout>();
    let mounts = File::open(MOUNTS).map_err(|error| {
        SensorError::Unsupported(format!(
            "cannot read {MOUNTS}: {error}; run as root, with hostPID"
        ))
    })?;
    // SAFETY: the file owns its descriptor, and nothing can swap it.
    let mounts = unsafe { AsyncFd::register_with_interest(mounts, Interest::PRIORITY) }.ok();
    let (mut block, mut ext4) = (
        ErrorProbe::attach(&["block_rq_error"], BLOCK_MEMBERS).await,
        None,
    );
    let (state, detail) = block.state("reading the mounts and ext4's counters");
    let reader = Reader::new(Path::new("/sys"), Path::new(MOUNTS), host::root());
    let mut poller = Poller::new("reading the disks and the mounts", reader, Reader::read);
    let mut sent = None;
    loop {
        let (layout, read_at) = (poller.read(handle).await?, Instant::now());
        match may_trace_ext4(&layout) {
            true if ext4.is_none() => {
                ext4 =
                    Some(ErrorProbe::attach(&["ext4_error", "ext4_shutdown"], EXT4_MEMBERS).await);
            }
            true => {}
            false => ext4 = None,
        }
        if sent.replace(Arc::clone(&layout)) != sent {
            handle.send(StorageFact::Layout(layout)).await;
        }
        handle.report(state, &detail).await;
        let mut polled = pin!(poller.changed(POLL));
        let mut remounted = pin!(remounted(mounts.as_ref(), read_at + MOUNT_PACE));
        loop {
            let asked = async {
                sleep_until(read_at + REQUEST_PACE).await;
                requests.changed().await;
            };
            let errors = tokio::select! {
                changed = &mut polled => break changed?,
                changed = &mut remounted => break changed?,
                () = uevents.changed() => break,
                () = asked => break sent = None,
                errors = block.next() => errors?,
                errors = next_of(ext4.as_mut()) => errors?,
            };
            for fact in errors
                .records
                .iter()
                .filter_map(|(key, count)| decode(key, *count))
            {
                handle.send(fact).await;
            }
            handle.lost(errors.lost).await;
        }
    }
}

/// A program on a module's tracepoint keeps that from being unloaded. So does a system filesystem.
fn may_trace_ext4(layout: &Layout) -> bool {
    let mut ext4 = layout.filesystems.values().filter(|it| it.kind == "ext4");
    let is_built_in = || !Path::new("/sys/module/ext4/refcnt").exists();
    ext4.any(|it| it.is_system || is_built_in())
}

async fn next_of(probe: Option<&mut ErrorProbe>) -> anyhow::Result<Batch<(ErrorKey, u64)>> {
    match probe {
        Some(probe) => probe.next().await,
        None => pending().await,
    }
}

/// Waits until the mounts have changed, and until `earliest`.
async fn remounted(mounts: Option<&AsyncFd<File>>, earliest: Instant) -> io::Result<()> {
    let Some(mounts) = mounts else {
        return pending().await;
    };
    let mut ready = mounts.ready(Interest::PRIORITY).await?;
    sleep_until(earliest).await;
    ready.clear_ready();
    Ok(())
}

fn decode(key: &ErrorKey, count: u64) -> Option<StorageFact> {
    let name = text::from_kernel(&key.name).into();
    Some(match key.source {
        ErrorKey::BLOCK => StorageFact::IoErrors {
            disk: name,
            kind: IO_ERRORS.iter().find(|it| it.0 == key.detail)?.1.into(),
            count,
        },
        source => StorageFact::FilesystemErrors {
            device: name,
            is_shutdown: source == ErrorKey::EXT4_SHUTDOWN,
            count,
        },
    })
}
