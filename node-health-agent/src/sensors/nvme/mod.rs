//! The nvme sensor: the state of each NVMe controller on PCIe, and the critical warning in its SMART log.
//!
//! It must poll, since Linux does not ask a drive to announce such a warning.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::fd::AsRawFd,
    path::Path,
    time::Duration,
};

use node_health_api::SensorState::{Active, Degraded, Unsupported};
use node_health_core::signals::storage::{Controller, NVME_SENSOR, ReadLayout, StorageFact};

use super::{
    SensorTask, Stopped,
    support::{Poller, SensorHandle, Uevents, host, pci},
};
use crate::sysfs;

pub const TASK: SensorTask = SensorTask {
    sensor: NVME_SENSOR,
    hooks: &[CLASS, "each drive's SMART log"],
    checks: Vec::new,
    run: |handle| Box::pin(run(handle)),
};

const CLASS: &str = "/sys/class/nvme";

const POLL: Duration = Duration::from_secs(30);

/// Used while a controller is being reset, which may end in its death.
const FAST_POLL: Duration = Duration::from_secs(2);

const NO_ACCESS: &str = "the drives' SMART logs may not be read, so only a dead controller is seen; \
                         run privileged, or grant CAP_SYS_ADMIN and /dev/nvme*";

async fn run(handle: &SensorHandle) -> Stopped {
    let mut uevents = Uevents::open(&["nvme"]);
    // Errors of a disk may be the first sign of its controller's death.
    let mut errors = handle.hub.requests.subscribe::<ReadLayout>();
    let mut poller = Poller::new("reading the NVMe drives", (), |()| read());
    let mut sent = None;
    loop {
        let (controllers, is_refused) = poller.read(handle).await?;
        let count = controllers.len();
        let is_changing = |it: &Controller| !["live", "dead"].contains(&it.state.as_str());
        let every = if controllers.iter().any(is_changing) {
            FAST_POLL
        } else {
            POLL
        };
        if sent.replace(controllers.clone()) != sent {
            handle.send(StorageFact::Controllers(controllers)).await;
        }
        let (state, detail) = match count {
            0 => (Unsupported, "there is no NVMe drive".into()),
            _ if is_refused => (Degraded, NO_ACCESS.into()),
            _ => (
                Active,
                format!("polling the SMART logs of NVMe drives: {count}"),
            ),
        };
        handle.report(state, detail).await;
        tokio::select! {
            changed = poller.changed(every), if count > 0 => changed?,
            () = uevents.changed() => {}
            () = errors.changed(), if count > 0 => tokio::time::sleep(FAST_POLL / 2).await,
        }
    }
}

/// Also returns whether the agent lacks the right to read a log.
fn read() -> (Vec<Controller>, bool) {
    let mut is_refused = false;
    let read_one = |name: String| {
        let folder = Path::new(CLASS).join(&name);
        // One on a network is a pod's volume, whose read would wait for a server that is away.
        let address = *pci::lineage(&folder).last()?;
        sysfs::try_read::<String>(folder.join("transport")).filter(|it| it == "pcie")?;
        let state: String = sysfs::try_read(folder.join("state"))?;
        let warning = (state == "live").then(|| critical_warning(&name));
        let refusals = [ErrorKind::PermissionDenied, ErrorKind::NotFound];
        is_refused |= matches!(&warning, Some(Err(error)) if refusals.contains(&error.kind()));
        Some(Controller {
            name: name.into(),
            address,
            serial: sysfs::try_read(folder.join("serial")).unwrap_or_default(),
            state: state.into(),
            critical_warning: warning.and_then(Result::ok),
        })
    };
    let controllers = sysfs::list(CLASS)
        .into_iter()
        .flatten()
        .filter_map(read_one);
    (controllers.collect(), is_refused)
}

/// The kernel's `struct nvme_passthru_cmd`.
#[repr(C)]
#[derive(Default)]
struct AdminCommand {
    opcode: u8,
    flags: [u8; 3],
    namespace: u32,
    unused: [u64; 2],
    address: u64,
    metadata_length: u32,
    data_length: u32,
    dwords: [u32; 6],
    timeout_millis: u32,
    result: u32,
}

fn critical_warning(controller: &str) -> io::Result<u8> {
    const NVME_IOCTL_ADMIN_CMD: u32 = 0xc048_4e41;
    const GET_LOG_PAGE: u8 = 2;
    const SMART_LOG: u32 = 2;
    const LOG_BYTES: u32 = 512;
    // A container's own /dev lacks a drive that came after its start.
    let path = host::root().join("dev").join(controller);
    let (device, mut log) = (File::open(path)?, [0u8; LOG_BYTES as usize]);
    let mut command = AdminCommand {
        opcode: GET_LOG_PAGE,
        namespace: u32::MAX,
        address: log.as_mut_ptr() as u64,
        data_length: LOG_BYTES,
        dwords: [(LOG_BYTES / 4 - 1) << 16 | SMART_LOG, 0, 0, 0, 0, 0],
        ..AdminCommand::default()
    };
    // SAFETY: the struct has the kernel's layout, and names a buffer of the size that it gives.
    // Both outlive the call.
    match unsafe { libc::ioctl(device.as_raw_fd(), NVME_IOCTL_ADMIN_CMD as _, &mut command) } {
        0 => Ok(log[0]),
        ..0 => Err(io::Error::last_os_error()),
        status => Err(io::Error::other(format!("NVMe status {status:#x}"))),
    }
}
