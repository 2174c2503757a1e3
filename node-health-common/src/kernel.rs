//! What the tasks and errors probes send.

use bytemuck::{Pod, Zeroable};

/// A task's name, with its NUL.
pub const TASK_NAME_LEN: usize = 16;

/// The names of the kubelet and of the container runtimes, and of programs that contain them.
pub const SERVICES: [&str; 8] = [
    "kubelet",
    "containerd",
    "crio",
    "dockerd",
    "cri-dockerd",
    "k3s-server",
    "k3s-agent",
    "kubelite",
];

/// The size of the errors probe's map, which has a tally for each [`ErrorKey`].
pub const MAX_ERROR_TALLIES: u32 = 1024;

/// The errors probe sends one record for each tally in this time, however many errors come.
pub const ERROR_PAUSE_NANOS: u64 = 1_000_000_000;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct TaskRecord {
    /// Nanoseconds on the boot clock.
    pub time: u64,
    /// [`Self::HUNG`] or [`Self::STARTED`].
    pub kind: u32,
    /// The thread's id in the initial PID namespace.
    pub pid: u32,
    pub name: [u8; TASK_NAME_LEN],
    /// For a start, the beginning of its arguments, each with a NUL. It never holds the environment.
    pub arguments: [u8; 128],
}

impl TaskRecord {
    pub const HUNG: u32 = 0;
    /// Root has run one of [`SERVICES`] in the initial PID namespace.
    pub const STARTED: u32 = 1;
}

/// What errors are summed by. The errors probe's record is this key, and only says to read the map.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct ErrorKey {
    /// One of the constants below.
    pub source: u32,
    /// For a disk, the `blk_status_t`. For a machine check, its socket and its bank, a byte each.
    pub detail: u32,
    /// A disk's or a filesystem's device name, or a [`MachineCheckKey`].
    pub name: [u8; 32],
}

impl ErrorKey {
    pub const RCU_STALL: u32 = 0;
    pub const BLOCK: u32 = 1;
    pub const EXT4_ERROR: u32 = 2;
    pub const EXT4_SHUTDOWN: u32 = 3;
    pub const EDAC: u32 = 4;
    pub const MACHINE_CHECK: u32 = 5;
    pub const MEMORY_FAILURE: u32 = 6;
}

/// The parts of `struct mce` that are the same for repeats of one error.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct MachineCheckKey {
    /// `MCi_STATUS`, masked by [`Self::STATUS_BITS`].
    pub status: u64,
    /// The upper half of AMD's `MCA_IPID`, which tells the kind of bank.
    pub bank_type: u64,
    pub reserved: [u64; 2],
}

impl MachineCheckKey {
    /// Valid, uncorrected, and the error codes. The rest includes a running count.
    pub const STATUS_BITS: u64 = 1 << 63 | 1 << 61 | 0x3f_ffff;
    /// Deferred and poison, which are kept on AMD's processors. On Intel's they are part of the count.
    pub const AMD_STATUS_BITS: u64 = 1 << 44 | 1 << 43;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct ErrorTally {
    /// Errors since the probe was loaded.
    pub total: u64,
    /// When the last record was sent, in nanoseconds on the boot clock.
    pub sent: u64,
}
