//! Reads whether a thread is still blocked, and on what.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use node_health_api::text;
use node_health_core::signals::tasks::Blocked;

use super::services::{self, field, read};
use crate::sensors::support::mounts::{self, Mount};

/// The starts of the kernel's functions that wait for a server, for a FUSE program, or for all that
/// a container has written.
const REMOTE_FUNCTIONS: [&str; 15] = [
    "ovl_sync_fs",
    "fuse_",
    "__fuse_",
    "request_wait_answer",
    "nfs",
    "rpc_",
    "__rpc_",
    "cifs",
    "smb2_",
    "ceph_",
    "ll_",
    "ptlrpc_",
    "cl_sync_io",
    "p9_",
    "v9fs_",
];

/// A task that sleeps in one of these waits for another that uses the same folder, on any filesystem.
const FOLDER_FUNCTIONS: [&str; 13] = [
    "d_alloc_parallel",
    "lookup_slow",
    "walk_component",
    "open_last_lookups",
    "path_openat",
    "iterate_dir",
    "filename_create",
    "do_unlinkat",
    "do_rmdir",
    "vfs_unlink",
    "vfs_rmdir",
    "lock_mount",
    "do_lock_mount",
];

/// The services that are or contain the kubelet.
const KUBELETS: [&str; 4] = ["kubelet", "k3s-server", "k3s-agent", "kubelite"];

/// The starts of the functions that wait for a local disk, or for its filesystem to be thawed.
const DISK_FUNCTIONS: [&str; 9] = [
    "ext4_",
    "__ext4_",
    "jbd2_",
    "xfs_",
    "xlog_",
    "folio_wait",
    "wait_on_",
    "__wait_on_buffer",
    "percpu_rwsem_wait",
];

#[derive(Default)]
pub struct Followed(BTreeMap<u32, Option<Blocked>>);

impl Followed {
    pub fn choose(&mut self, pids: BTreeSet<u32>) {
        self.0 = pids
            .into_iter()
            .map(|pid| (pid, self.0.remove(&pid).flatten()))
            .collect();
    }

    pub fn read(&mut self) -> BTreeMap<u32, Option<Blocked>> {
        for (&pid, known) in &mut self.0 {
            match read(pid, "status") {
                Some(status) => *known = blocked(pid, &status, known.take()),
                // No file may open while the node is out of memory or of handles.
                None if Path::new(&format!("/proc/{pid}")).exists() => {}
                None => *known = None,
            }
        }
        self.0.clone()
    }
}

fn blocked(pid: u32, status: &str, known: Option<Blocked>) -> Option<Blocked> {
    field(status, "State").filter(|it| it.starts_with('D'))?;
    let number = |key| field(status, key)?.parse::<u64>().ok();
    let switches = number("voluntary_ctxt_switches")? + number("nonvoluntary_ctxt_switches")?;
    if known.as_ref().is_some_and(|it| it.switches == switches) {
        return known;
    }
    // It is `0` for an agent that may not trace the task, and on Linux 5.10.
    let function = read(pid, "wchan").filter(|it| it != "0" && !it.is_empty());
    let mut blocked = Blocked {
        switches,
        service: services::service(number("Tgid")?.try_into().ok()?),
        on_volume: function.as_deref().is_some_and(is_remote),
        function: function.map(|it| text::clean(&it, 64).into()),
        mount: None,
    };
    // These files take a lock that a workload's task can hold for ever.
    if blocked.service.is_some() {
        let mounts = mounts::read(Path::new(&format!("/proc/{pid}/mountinfo"))).unwrap_or_default();
        let stack = read(pid, "stack").unwrap_or_default();
        let frames = stack.lines().filter_map(|it| it.split([' ', '+']).nth(1));
        let frames: Vec<_> = frames.chain(blocked.function.as_deref()).collect();
        let mount = mount_in_use(pid, &mounts);
        let top = frames.first().map(|it| text::clean(it, 64).into());
        let is_kubelet = blocked
            .service
            .as_deref()
            .is_some_and(|it| KUBELETS.contains(&it));
        blocked.on_volume = is_on_volume(&frames, mount, &mounts)
            || is_kubelet && mount.is_none() && may_be_on_block_volume(&frames, &mounts);
        blocked.function = blocked.function.take().or(top);
        blocked.mount = mount.map(|it| text::clean(&it.point.to_string_lossy(), 160).into());
    }
    Some(blocked)
}

fn is_remote(function: &str) -> bool {
    REMOTE_FUNCTIONS.iter().any(|it| function.starts_with(it))
}

/// The kubelet measures and unmounts the pods' volumes, so a pod's dead server can block it too.
fn is_on_volume(frames: &[&str], mount: Option<&Mount>, mounts: &[Mount]) -> bool {
    let is_lock =
        |function: &str| function.contains("rwsem_down_") || function.starts_with("down_");
    let mut remote = mounts.iter().filter(|it| it.is_remote());
    frames.iter().any(|it| is_remote(it))
        || mount.is_some_and(|it| it.is_remote() || it.is_of_pod())
        || match frames.iter().find(|it| !is_lock(it)) {
            Some(function) => FOLDER_FUNCTIONS.contains(function) && remote.next().is_some(),
            // The agent may not see the task's stack.
            None => remote.any(Mount::is_of_pod),
        }
}

/// Most of that work goes by path, so the thread's system call does not show on which mount it is.
fn may_be_on_block_volume(frames: &[&str], mounts: &[Mount]) -> bool {
    let is_of_disk = |function: &&str| {
        FOLDER_FUNCTIONS.contains(function)
            || DISK_FUNCTIONS.iter().any(|it| function.starts_with(it))
    };
    let of_node: BTreeSet<_> = mounts
        .iter()
        .filter(|it| !it.is_of_pod())
        .map(|it| &it.device)
        .collect();
    let is_volume = |it: &Mount| !it.device.starts_with("0:") && !of_node.contains(&it.device);
    (frames.is_empty() || frames.iter().any(is_of_disk)) && mounts.iter().any(is_volume)
}

/// The mount of the file that is the first argument of the thread's system call, if it is one.
fn mount_in_use(pid: u32, mounts: &[Mount]) -> Option<&Mount> {
    let call = read(pid, "syscall")?;
    let file = u16::from_str_radix(call.split(' ').nth(1)?.strip_prefix("0x")?, 16).ok()?;
    let id: u32 = field(&read(pid, &format!("fdinfo/{file}"))?, "mnt_id")?
        .parse()
        .ok()?;
    mounts.iter().find(|it| it.id == id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unclear_wait_is_blamed_on_a_volume_only_if_there_is_a_remote_one() {
        let mount =
            |point, kind| mounts::parse(&format!("1 0 0:1 / {point} rw - {kind} x rw")).unwrap();
        let local = [mount("/", "ext4"), mount("/var/lib/lxcfs", "fuse.lxcfs")];
        let remote = [mount("/k/pods/1/volumes/kubernetes.io~nfs/data", "nfs4")];
        for frames in [
            &[][..],
            &["d_alloc_parallel"],
            &["rwsem_down_write_slowpath", "path_openat"],
        ] {
            assert!(is_on_volume(frames, None, &remote) && !is_on_volume(frames, None, &local));
        }
        assert!(!is_on_volume(
            &["jbd2_log_wait_commit"],
            Some(&local[0]),
            &remote
        ));
        assert!(is_on_volume(
            &["folio_wait_bit", "nfs_file_fsync"],
            None,
            &local
        ));
        assert!(!is_on_volume(
            &["percpu_rwsem_wait", "path_openat"],
            None,
            &remote
        ));
        assert!(is_on_volume(&["folio_wait_bit"], Some(&remote[0]), &remote));
    }

    #[test]
    fn a_wait_for_a_disk_may_be_a_volumes_only_if_one_is_on_a_disk_of_its_own() {
        let mounts = [
            ("8:1", "/"),
            ("8:1", "/k/pods/1/volume-subpaths/a"),
            ("8:16", "/k/pods/1/volumes/kubernetes.io~csi/a"),
        ];
        let mounts = mounts.map(|(device, point)| {
            mounts::parse(&format!("1 0 {device} / {point} rw - ext4 x rw")).unwrap()
        });
        let frames = ["do_get_write_access", "jbd2_journal_get_write_access"];
        assert!(may_be_on_block_volume(&frames, &mounts) && may_be_on_block_volume(&[], &mounts));
        assert!(!may_be_on_block_volume(&frames, &mounts[..2]));
        assert!(!may_be_on_block_volume(&["cgroup_kn_lock_live"], &mounts));
    }
}
