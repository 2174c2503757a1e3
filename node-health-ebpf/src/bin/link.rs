//! The link probe: a filter on an rtnetlink socket.
//!
//! It turns each link message that matters into a small record, and drops every message, so the
//! socket itself never wakes the agent. It needs no BTF and works under lockdown.

#![no_std]
#![no_main]

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::{map, socket_filter},
    maps::{HashMap, LpmTrie, RingBuf, lpm_trie::Key},
    programs::SkBuffContext,
};
use aya_log_ebpf::debug;
use node_health_common::link::{LinkRecord, MAX_PATTERNS, MAX_WATCHED, NAME_LEN, PatternKey};
use node_health_ebpf::{now, send, send_loss};

/// Room for 4,096 records: every link of the largest node may go down and up unread.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(256 * 1024, 0);

/// Indexes of the watched interfaces, which stay of interest under any name.
#[map]
static WATCHED: HashMap<u32, u8> = HashMap::with_max_entries(MAX_WATCHED, BPF_F_NO_PREALLOC);

/// Names and kinds of virtual interfaces that may turn out to be watched.
#[map]
static PATTERNS: LpmTrie<PatternKey, u8> =
    LpmTrie::with_max_entries(MAX_PATTERNS, BPF_F_NO_PREALLOC);

const RTM_NEWLINK: u16 = 16;
const RTM_DELLINK: u16 = 17;
const IFF_UP: u32 = 1;

const IFLA_IFNAME: u16 = 3;
const IFLA_MTU: u16 = 4;
const IFLA_MASTER: u16 = 10;
const IFLA_LINKINFO: u16 = 18;
const IFLA_CARRIER: u16 = 33;
const IFLA_NEW_NETNSID: u16 = 45;
const IFLA_CARRIER_DOWN_COUNT: u16 = 48;
const IFLA_NEW_IFINDEX: u16 = 49;
const IFLA_INFO_KIND: u16 = 1;
const NLA_TYPE_MASK: u16 = 0x3fff;

/// A link message has about 45 attributes.
const MAX_ATTRIBUTES: usize = 96;

/// `nlmsghdr`, then `ifinfomsg`.
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    _flags_sequence_port: [u16; 5],
    family: u8,
    _pad_type: [u8; 3],
    index: u32,
    flags: u32,
    _change: u32,
}

#[repr(C)]
struct Attribute {
    len: u16,
    kind: u16,
}

/// Where each attribute's value starts, by type; 0 if it is absent. Noting offsets with no branch
/// on the type keeps the loop to one path for the verifier.
type Offsets = [u16; 64];

#[socket_filter]
pub fn link(ctx: SkBuffContext) -> i64 {
    let _ = report(&ctx);
    0
}

#[inline(always)]
fn report(ctx: &SkBuffContext) -> Option<()> {
    let time = now();
    let header: Header = ctx.load(0).ok()?;
    // Bridges describe their ports with the same message types, in a family of their own.
    if header.family != 0 || (header.kind != RTM_NEWLINK && header.kind != RTM_DELLINK) {
        return None;
    }
    let Some(offsets) = index_attributes(ctx, header.len) else {
        send_loss(&EVENTS);
        return None;
    };
    let at = |kind: u16| Some(usize::from(offsets[usize::from(kind)])).filter(|at| *at != 0);
    let number = |kind: u16| ctx.load::<u32>(at(kind)?).ok();

    let name = text(ctx, PatternKey::NAME, at(IFLA_IFNAME)?)?;
    // Hardware has no kind. A bond's member has link info without one.
    if let Some(info) = at(IFLA_LINKINFO)
        && ctx.load::<Attribute>(info).ok()?.kind == IFLA_INFO_KIND
        && WATCHED.get_ptr(header.index).is_none()
        && PATTERNS.get(&name).is_none()
    {
        PATTERNS.get(&text(ctx, PatternKey::KIND, info + size_of::<Attribute>())?)?;
    }

    // Wireless drivers send bare messages that say nothing of the link.
    let carrier = ctx.load::<u8>(at(IFLA_CARRIER)?).ok()?;
    let flag = |on: bool, flag: u32| if on { flag } else { 0 };
    let record = LinkRecord {
        time,
        index: header.index,
        flags: flag(header.flags & IFF_UP != 0, LinkRecord::ADMIN_UP)
            | flag(carrier != 0, LinkRecord::CARRIER)
            | flag(header.kind == RTM_DELLINK, LinkRecord::DELETED)
            | flag(at(IFLA_NEW_NETNSID).is_some(), LinkRecord::MOVED),
        mtu: number(IFLA_MTU).unwrap_or(0),
        master: number(IFLA_MASTER).unwrap_or(0),
        carrier_losses: number(IFLA_CARRIER_DOWN_COUNT).unwrap_or(0),
        new_namespace: number(IFLA_NEW_NETNSID).unwrap_or(0) as i32,
        new_index: number(IFLA_NEW_IFINDEX).unwrap_or(0),
        reserved: 0,
        name: name.data.text,
    };
    send(&EVENTS, &record);
    debug!(
        ctx,
        "link probe: index {} flags {:x}", record.index, record.flags
    );
    Some(())
}

/// `None` if the message is malformed or has too many attributes.
#[inline(always)]
fn index_attributes(ctx: &SkBuffContext, len: u32) -> Option<Offsets> {
    let mut offsets: Offsets = [0; 64];
    let mut at = size_of::<Header>();
    for _ in 0..MAX_ATTRIBUTES {
        if at >= len as usize {
            return Some(offsets);
        }
        let attribute: Attribute = ctx.load(at).ok()?;
        let kind = usize::from(attribute.kind & NLA_TYPE_MASK);
        // Types from 64 up land in slot 0, which is not read.
        let slot = kind & (kind.wrapping_sub(64) >> 32) & 63;
        offsets[slot] = (at + size_of::<Attribute>()) as u16;
        at += (usize::from(attribute.len) + 3) & !3;
    }
    None
}

/// The NUL-terminated string at `at`, as a trie key. What follows the NUL is of no account.
#[inline(always)]
fn text(ctx: &SkBuffContext, field: u8, at: usize) -> Option<Key<PatternKey>> {
    let text: [u8; NAME_LEN] = ctx.load(at).ok()?;
    let bits = 8 * (1 + NAME_LEN as u32);
    Some(Key::new(
        bits,
        PatternKey {
            field,
            text,
            padding: [0; 3],
        },
    ))
}
