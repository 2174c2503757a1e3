//! What every probe shares.
//!
//! Each object has a ring buffer named `EVENTS` and the counter `LOST`. The agent finds both by name.

#![no_std]

use aya_ebpf::{
    Global,
    helpers::bpf_probe_read_kernel,
    macros::map,
    maps::{PerCpuArray, RingBuf},
};
use bytemuck::Pod;

/// Records that did not fit in a ring. Per CPU, since atomic fetch-and-add needs Linux 5.12.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Declares numbers that the agent sets, by name, when it loads the object.
#[macro_export]
macro_rules! globals {
    ($($name:ident)+) => {
        $(#[unsafe(no_mangle)]
        static $name: aya_ebpf::Global<u32> = aya_ebpf::Global::new(0);)+
    };
}

/// A member of a kernel struct, at an offset that the agent took from the running kernel's BTF.
#[inline(always)]
pub fn member<T: Pod>(base: u64, offset: &Global<u32>) -> Option<T> {
    let address = base.wrapping_add(offset.load().into());
    // SAFETY: the helper checks the address, and any bytes are a valid `T`.
    unsafe { bpf_probe_read_kernel(address as *const T) }.ok()
}

/// Sends a record to the agent, or counts it as lost.
#[inline(always)]
pub fn send<T: 'static>(ring: &RingBuf, record: &T) {
    if ring.output::<T>(record, 0).is_err() {
        count_lost();
    }
}

/// Tells of an event that cannot be described. The agent counts this record as lost, and unlike the
/// counter alone it wakes the agent.
#[inline(always)]
pub fn send_loss(ring: &RingBuf) {
    send(ring, &0u8);
}

/// The agent reads the count only after a record, which a full ring has.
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
