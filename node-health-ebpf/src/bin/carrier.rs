//! The carrier probe: each carrier edge of a watched interface, as the driver makes it.
//!
//! Netlink tells of a plain NIC's edges at most once a second. `netif_carrier_on` and
//! `netif_carrier_off` call `linkwatch_fire_event` for every one, after they have counted it.

#![no_std]
#![no_main]

use aya_ebpf::{
    helpers::generated::bpf_get_current_task,
    macros::{fentry, map},
    maps::{HashMap, RingBuf},
    programs::FEntryContext,
};
use node_health_common::{hardware::CarrierRecord, link::MAX_WATCHED};
use node_health_ebpf::{globals, member, now, send};

/// Room for 1,365 edges. The kernel's counter makes up for any that are lost.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(64 * 1024, 0);

/// Indexes of the watched interfaces in the node's own namespace.
#[map]
static WATCHED: HashMap<u32, u8> = HashMap::with_max_entries(MAX_WATCHED, 0);

// The inode number of that namespace.
globals! { NAMESPACE }

// Offsets of struct members.
globals! { DEV_INDEX DEV_NAME DEV_NET DEV_STATE DEV_MTU DEV_LOSSES NET_INODE TASK_FLAGS }

const LINK_STATE_START: u64 = 1;
const LINK_STATE_NOCARRIER: u64 = 1 << 2;
const PF_KTHREAD: u32 = 0x0020_0000;

#[fentry(function = "linkwatch_fire_event")]
pub fn carrier(ctx: FEntryContext) -> i32 {
    let _ = report(ctx.arg(0));
    0
}

#[inline(always)]
fn report(dev: u64) -> Option<()> {
    let index: u32 = member(dev, &DEV_INDEX)?;
    WATCHED.get_ptr(index)?;
    if member::<u32>(member(dev, &DEV_NET)?, &NET_INODE)? != NAMESPACE.load() {
        return None;
    }
    let state: u64 = member(dev, &DEV_STATE)?;
    // SAFETY: the helper takes no argument and cannot fail.
    let task = unsafe { bpf_get_current_task() };
    // An interrupt may fall on a user's task too. That edge is then only judged a little later.
    let commanded =
        member::<u32>(task, &TASK_FLAGS)? & PF_KTHREAD == 0 || state & LINK_STATE_START == 0;
    let flag = |on: bool, flag: u32| if on { flag } else { 0 };
    let record = CarrierRecord {
        time: now(),
        index,
        flags: flag(state & LINK_STATE_NOCARRIER == 0, CarrierRecord::CARRIER)
            | flag(commanded, CarrierRecord::COMMANDED),
        carrier_losses: member(dev, &DEV_LOSSES)?,
        mtu: member(dev, &DEV_MTU)?,
        name: member(dev, &DEV_NAME)?,
    };
    send(&EVENTS, &record);
    Some(())
}
