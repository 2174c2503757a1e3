//! The errors probe: sums the errors of disks, filesystems, memory and RCU.
//!
//! The first error of a key wakes the agent at once. For a second after that, others are only
//! counted. Each sensor loads its own copy, and attaches the programs that it needs.

#![no_std]
#![no_main]

use aya_ebpf::{
    helpers::{bpf_probe_read_kernel, bpf_probe_read_kernel_str_bytes},
    macros::{map, raw_tracepoint},
    maps::{HashMap, RingBuf},
    programs::RawTracePointContext,
};
use node_health_common::kernel::{
    ERROR_PAUSE_NANOS, ErrorKey, ErrorTally, MAX_ERROR_TALLIES, MachineCheckKey,
};
use node_health_ebpf::{globals, member, now, send, send_loss};

/// One record is enough to wake the agent.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(64 * 1024, 0);

#[map]
static TALLIES: HashMap<ErrorKey, ErrorTally> = HashMap::with_max_entries(MAX_ERROR_TALLIES, 0);

// Offsets of struct members.
globals! { REQUEST_QUEUE REQUEST_FLAGS QUEUE_DISK DISK_NAME SUPER_NAME }

/// Read, write and flush come first. Disks that lack a later one, such as discard, fail it.
const LAST_DATA_OPERATION: u32 = 2;

/// Values of `mce.cpuvendor`.
const AMD: u64 = 2;
const HYGON: u64 = 9;

#[raw_tracepoint(tracepoint = "rcu_stall_warning")]
pub fn rcu_stall_warning(ctx: RawTracePointContext) -> i32 {
    // SAFETY: the helper checks the address, and any byte is valid.
    let first_letter = unsafe { bpf_probe_read_kernel(ctx.arg::<*const u8>(1)) };
    // An `ExpeditedStall` may have a timeout of milliseconds, so it is no lockup.
    if first_letter == Ok(b'E') {
        return 0;
    }
    count(&key(ErrorKey::RCU_STALL, 0))
}

#[raw_tracepoint(tracepoint = "block_rq_error")]
pub fn block_rq_error(ctx: RawTracePointContext) -> i32 {
    let request: u64 = ctx.arg(0);
    if member::<u32>(request, &REQUEST_FLAGS).is_some_and(|it| it & 0xff > LAST_DATA_OPERATION) {
        return 0;
    }
    let disk = member(request, &REQUEST_QUEUE).and_then(|it| member::<u64>(it, &QUEUE_DISK));
    let name = disk.unwrap_or(0).wrapping_add(DISK_NAME.load().into());
    let mut key = key(ErrorKey::BLOCK, (ctx.arg::<u64>(1) as u8).into());
    if read_name(name, &mut key) && !is_loop(&key) {
        count(&key);
    }
    0
}

#[raw_tracepoint(tracepoint = "ext4_error")]
pub fn ext4_error(ctx: RawTracePointContext) -> i32 {
    count_filesystem(ErrorKey::EXT4_ERROR, ctx.arg(0))
}

#[raw_tracepoint(tracepoint = "ext4_shutdown")]
pub fn ext4_shutdown(ctx: RawTracePointContext) -> i32 {
    count_filesystem(ErrorKey::EXT4_SHUTDOWN, ctx.arg(0))
}

/// The agent takes the DIMM and the number from EDAC's own counters.
#[raw_tracepoint(tracepoint = "mc_event")]
pub fn mc_event(ctx: RawTracePointContext) -> i32 {
    // By type, so that an uncorrected error does not wait amid corrected ones.
    count(&key(ErrorKey::EDAC, ctx.arg::<u64>(0) as u32))
}

#[raw_tracepoint(tracepoint = "memory_failure_event")]
pub fn memory_failure_event(_: RawTracePointContext) -> i32 {
    count(&key(ErrorKey::MEMORY_FAILURE, 0))
}

/// `struct mce` is part of the kernel's ABI, so its offsets are fixed.
#[raw_tracepoint(tracepoint = "mce_record")]
pub fn mce_record(ctx: RawTracePointContext) -> i32 {
    let record: u64 = ctx.arg(0);
    let word = |offset: u64| {
        // SAFETY: the helper checks the address, and any bytes are a valid number.
        unsafe { bpf_probe_read_kernel(record.wrapping_add(offset) as *const u64) }.unwrap_or(0)
    };
    let (bank, socket) = (word(65) & 0xff, word(72) & 0xff);
    let bits = match word(56) & 0xff {
        AMD | HYGON => MachineCheckKey::STATUS_BITS | MachineCheckKey::AMD_STATUS_BITS,
        _ => MachineCheckKey::STATUS_BITS,
    };
    let mut key = key(ErrorKey::MACHINE_CHECK, (socket << 8 | bank) as u32);
    key.name = bytemuck::cast(MachineCheckKey {
        status: word(0) & bits,
        bank_type: word(96) >> 32,
        reserved: [0; 2],
    });
    count(&key)
}

#[inline(always)]
fn key(source: u32, detail: u32) -> ErrorKey {
    ErrorKey {
        source,
        detail,
        name: [0; 32],
    }
}

#[inline(always)]
fn is_loop(key: &ErrorKey) -> bool {
    matches!(key.name, [b'l', b'o', b'o', b'p', ..])
}

#[inline(always)]
fn count_filesystem(source: u32, super_block: u64) -> i32 {
    let mut key = key(source, 0);
    if read_name(super_block.wrapping_add(SUPER_NAME.load().into()), &mut key) {
        count(&key);
    }
    0
}

#[inline(always)]
fn read_name(address: u64, key: &mut ErrorKey) -> bool {
    // SAFETY: the helper checks the address, and writes no more than the buffer holds.
    let read = unsafe { bpf_probe_read_kernel_str_bytes(address as *const u8, &mut key.name) };
    if read.is_err() {
        send_loss(&EVENTS);
    }
    read.is_ok()
}

#[inline(always)]
fn count(key: &ErrorKey) -> i32 {
    let time = now();
    if let Some(tally) = TALLIES.get_ptr_mut(key) {
        // SAFETY: entries are never removed. Two CPUs at once can only make the total too low.
        let tally = unsafe { &mut *tally };
        tally.total += 1;
        if time.wrapping_sub(tally.sent) < ERROR_PAUSE_NANOS {
            return 0;
        }
        tally.sent = time;
    } else {
        let first = ErrorTally {
            total: 1,
            sent: time,
        };
        if TALLIES.insert(key, first, 0).is_err() {
            send_loss(&EVENTS);
            return 0;
        }
    }
    send(&EVENTS, key);
    0
}
