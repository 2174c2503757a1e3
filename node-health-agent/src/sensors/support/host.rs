//! The host's side of things, from inside the agent's container.

use std::path::Path;

use super::probe;
use crate::sysfs;

/// The inode number that the kernel gives its initial PID namespace.
const INITIAL_PID_NAMESPACE: u32 = 0xefff_fffc;

/// The detail of a sensor in a PID namespace of its own.
pub const NEEDS_PIDS: &str = "the agent cannot see the host's processes; give it hostPID";

/// Whether the PIDs that the kernel reports are those of our `/proc`.
pub fn shares_pids() -> bool {
    probe::own_namespace("pid").is_ok_and(|it| it == INITIAL_PID_NAMESPACE)
}

/// Whether our PID 1 is the node's, and not our pod's. A node may itself be a container, as in kind.
pub fn has_nodes_init() -> bool {
    let name = || sysfs::try_read::<String>("/proc/1/comm");
    shares_pids() || name().is_some_and(|it| it == "systemd" || it == "init")
}

/// The host's `/`. An agent that may not use PID 1's is mostly one on the host itself.
pub fn root() -> &'static Path {
    let of_init = Path::new("/proc/1/root");
    match of_init.read_link() {
        Ok(_) => of_init,
        Err(_) => Path::new("/"),
    }
}
