//! What every probe shares.
//!
//! Each object has a ring buffer named `EVENTS` and the counter `LOST`. The agent finds both by name.

#![no_std]

use aya_ebpf::{
    macros::map,
    maps::{PerCpuArray, RingBuf},
};

/// Records that did not fit in a ring. Per CPU, since atomic fetch-and-add needs Linux 5.12.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Sends a record to the agent, or counts it as lost.
#[inline(always)]
pub fn send<T: 'static>(ring: &RingBuf, record: &T) {
    if ring.output::<T>(record, 0).is_err() {
        count_lost();
    }
}

#[inline(always)]
pub fn count_lost() {
    if let Some(lost) = LOST.get_ptr_mut(0) {
        // SAFETY: the pointer is to this CPU's own slot, which lives as long as the map.
        unsafe { *lost += 1 };
    }
}

/// Nanoseconds on the boot clock, which is the engine's clock too.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no argument and cannot fail.
    unsafe { aya_ebpf::helpers::generated::bpf_ktime_get_boot_ns() }
}

/// The kernel lends its tracing helpers only to programs that offer the GPL.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses any program that can reach this loop.
    loop {}
}
