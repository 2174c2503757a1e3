//! The pcie probe: sums AER errors by device and class.
//!
//! The first error goes to the agent at once. For a second after each record, others are only
//! counted; the agent reads the tally when that second is over. It needs no BTF.

#![no_std]
#![no_main]

use aya_ebpf::{
    helpers::bpf_probe_read_kernel_str_bytes,
    macros::{map, raw_tracepoint},
    maps::{HashMap, RingBuf},
    programs::RawTracePointContext,
};
use node_health_common::hardware::{
    AER_PAUSE_NANOS, AerKey, AerRecord, AerTally, DEVICE_NAME_LEN, MAX_AER_TALLIES,
};
use node_health_ebpf::{count_lost, now, send, send_loss};

/// Room for one record of every tally.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(64 * 1024, 0);

#[map]
static TALLIES: HashMap<AerKey, AerTally> = HashMap::with_max_entries(MAX_AER_TALLIES, 0);

/// Only the first three arguments are the same in every kernel.
#[raw_tracepoint(tracepoint = "aer_event")]
pub fn pcie(ctx: RawTracePointContext) -> i32 {
    let name: *const u8 = ctx.arg(0);
    let status = ctx.arg::<u64>(1) as u32;
    let class = match u32::from(ctx.arg::<u64>(2) as u8) {
        AerKey::NON_FATAL if status == AerKey::UNSUPPORTED_STATUS => AerKey::UNSUPPORTED,
        severity @ (AerKey::NON_FATAL | AerKey::FATAL | AerKey::CORRECTED) => severity,
        _ => return 0,
    };
    let mut key = AerKey {
        device: [0; DEVICE_NAME_LEN],
        class,
    };
    // SAFETY: the helper checks the address, and writes no more than the buffer holds.
    if unsafe { bpf_probe_read_kernel_str_bytes(name, &mut key.device) }.is_ok() {
        count(key, status);
    } else {
        send_loss(&EVENTS);
    }
    0
}

#[inline(always)]
fn count(key: AerKey, status: u32) {
    let time = now();
    let mut news = AerTally {
        total: 1,
        sent: time,
        status,
        reserved: 0,
    };
    if let Some(tally) = TALLIES.get_ptr_mut(key) {
        // SAFETY: entries are never removed, and the kernel reports a device's errors one at a time.
        let tally = unsafe { &mut *tally };
        tally.total += 1;
        let quiet = time.wrapping_sub(tally.sent);
        if quiet < AER_PAUSE_NANOS {
            tally.status |= status;
            return;
        }
        // In a storm, the agent may not have read the bits of the last second yet.
        if quiet < 2 * AER_PAUSE_NANOS {
            news.status |= tally.status;
        }
        news.total = tally.total;
        (tally.sent, tally.status) = (time, 0);
    } else if TALLIES
        .insert(key, AerTally { status: 0, ..news }, 0)
        .is_err()
    {
        // With no tally to slow them, these could fill the ring. The next record tells of the count.
        if key.class != AerKey::FATAL {
            return count_lost();
        }
        news.total = 0;
    }
    send(&EVENTS, &AerRecord { key, tally: news });
}
