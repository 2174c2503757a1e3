//! The LLDP sensor: hears which switch port each watched link is on. It sends nothing.

mod neighbors;
mod socket;

use std::{io, path::Path, sync::Arc};

use futures_util::future::OptionFuture;
use node_health_api::SensorState;
use node_health_core::signals::{
    link::PortInterest,
    lldp::{LldpFact, SENSOR, frame},
};
use tokio::task::spawn_blocking;

use self::{neighbors::Neighbors, socket::Frames};
use super::{
    SensorTask, Stopped,
    support::{SensorError, SensorHandle},
};
use crate::{check::Check, clock, sysfs};

pub const TASK: SensorTask = SensorTask {
    sensor: SENSOR,
    hooks: &["packet socket for LLDP, with a filter"],
    checks: || firmware_checks(Path::new("/sys")),
    run: |handle| Box::pin(run(handle)),
};

/// The drivers whose firmware may keep LLDP frames for itself, each with the private flag that stops it.
const FIRMWARE_AGENTS: [(&str, &str); 2] =
    [("i40e", "disable-fw-lldp on"), ("ice", "fw-lldp-agent off")];

/// No verdict depends on it, so it never counts as failed, which would make the node's state unknown.
async fn run(handle: &SensorHandle) -> Stopped {
    let Err(error) = listen(handle).await;
    Err(SensorError::Unsupported(match error.kind() {
        io::ErrorKind::PermissionDenied => "alerts name no switch port; grant CAP_NET_RAW".into(),
        _ => format!("alerts name no switch port, since a packet socket failed: {error}"),
    }))
}

async fn listen(handle: &SensorHandle) -> io::Result<std::convert::Infallible> {
    let (frames, mut neighbors) = (Frames::open()?, Neighbors::default());
    let mut requests = handle.hub.requests.subscribe::<PortInterest>();
    handle
        .report(SensorState::Active, "it listens, and sends nothing")
        .await;
    let (mut filter, mut joined, mut joining) = (Vec::new(), Vec::new(), None);
    loop {
        let (accepted, changes_at) = neighbors.accepted(clock::boot());
        if accepted != filter {
            frames.accept(&accepted)?;
            filter = accepted;
        }
        if joining.is_none() && !neighbors.ports.0.keys().eq(&joined) {
            let all: Vec<_> = neighbors.ports.0.keys().copied().collect();
            let new = all
                .iter()
                .filter(|it| !joined.contains(*it))
                .copied()
                .collect();
            (joining, joined) = (Some(spawn_blocking(frames.join(new))), all);
        }
        tokio::select! {
            biased;
            () = requests.changed() => neighbors.follow(requests.latest()),
            Some(_) = OptionFuture::from(joining.as_mut()) => joining = None,
            () = clock::sleep_until(changes_at) => {}
            frame = frames.next() => {
                let (index, bytes) = frame?;
                if let Some(neighbor) = neighbors.hear(index, frame::parse(&bytes), clock::boot()) {
                    let (name, neighbor) = (neighbors.ports.0[&index].name.clone(), Arc::new(neighbor));
                    handle.send(LldpFact::Heard { index, name, neighbor }).await;
                }
            }
        }
    }
}

fn firmware_checks(sys: &Path) -> Vec<Check> {
    let folder = sys.join("class/net");
    let interfaces = sysfs::list(&folder).unwrap_or_default();
    let check = |(driver, flag): (&str, &str)| {
        let has_driver = |name: &&str| {
            sysfs::link_name(folder.join(name).join("device/driver")).as_deref() == Some(driver)
        };
        let names: Vec<_> = interfaces
            .iter()
            .map(String::as_str)
            .filter(has_driver)
            .collect();
        let detail = format!(
            "the firmware of {} ({driver}) may keep LLDP frames, and alerts then name no switch port",
            names.join(", ")
        );
        let fix = format!(
            "if `status` shows none, run `ethtool --set-priv-flags {} {flag}`, unless DCB relies on that firmware",
            names.first()?
        );
        Some(Check::warning("lldp", detail, fix))
    };
    FIRMWARE_AGENTS.into_iter().filter_map(check).collect()
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    #[test]
    fn doctor_names_the_nics_whose_firmware_may_keep_the_frames() {
        let sys = tempfile::tempdir().unwrap();
        for (name, driver) in [("eth0", "mlx5_core"), ("eth1", "i40e"), ("eth2", "i40e")] {
            let device = sys.path().join("class/net").join(name).join("device");
            fs::create_dir_all(&device).unwrap();
            symlink(format!("../drivers/{driver}"), device.join("driver")).unwrap();
        }
        let [check] = &super::firmware_checks(sys.path())[..] else {
            panic!("not one check")
        };
        assert!(check.detail.contains("eth1, eth2 (i40e)") && !check.is_problem());
        assert!(
            check
                .fix
                .as_ref()
                .unwrap()
                .contains("eth1 disable-fw-lldp on")
        );
    }
}
