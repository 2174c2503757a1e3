//! Polls what the kernel sends no event for: detached NICs, the addresses and LACP state of bonds,
//! and what `ports.rs` reads.

use std::{
    collections::BTreeSet, ffi::OsStr, fs, os::unix::ffi::OsStrExt, path::Path, sync::Arc,
    time::Duration,
};

use node_health_core::signals::link::{DetailsInterest, LacpMember, LinkDetails, LinkFact};
use tokio::{sync::Notify, time::sleep};

use super::ports::Ports;
use crate::{
    sensors::{
        Stopped,
        support::{
            Poller, SensorHandle,
            interface::Interface,
            netlink::{Socket, number},
        },
    },
    sysfs,
};

const POLL: Duration = Duration::from_secs(15);
const POLL_WITH_BONDS: Duration = Duration::from_secs(5);

/// Used while a NIC is detached, to tell a reset from dead firmware.
const FAST_POLL: Duration = Duration::from_secs(1);

/// From a link event to the next reading, so that the verdict is out first, and a storm costs little.
const AFTER_EVENT: Duration = Duration::from_secs(1);

/// The bits of a member's LACP state that say that no partner has been heard: Defaulted and Expired.
const NO_PARTNER: u8 = 0x40 | 0x80;

/// The kernel stacks links no deeper than this.
const MAX_DEPTH: usize = 8;

/// `link_event` tells that a link may have a new reason.
pub async fn run(handle: &SensorHandle, link_event: &Notify) -> Stopped {
    let mut requests = handle.hub.requests.subscribe::<DetailsInterest>();
    let source = (
        Socket::open(None)?,
        DetailsInterest::default(),
        Ports::default(),
    );
    let mut poller = Poller::new(
        "asking the NICs' drivers",
        source,
        |(socket, interest, ports)| {
            let mut details = read(socket, interest);
            ports.read(interest, socket, &mut details);
            details
        },
    );
    let (mut polled, mut sent) = (DetailsInterest::default(), LinkDetails::default());
    loop {
        let interest = requests.latest();
        let (idle, is_new) = (interest == DetailsInterest::default(), interest != polled);
        if is_new {
            polled = interest.clone();
            poller
                .with_source(handle, |source| source.1 = interest)
                .await?;
        }
        let details = if idle {
            LinkDetails::default()
        } else {
            poller.read(handle).await?
        };
        let every = match (details.detached.is_empty(), polled.bonds.is_empty()) {
            (false, _) => FAST_POLL,
            (true, false) => POLL_WITH_BONDS,
            (true, true) => POLL,
        };
        if std::mem::replace(&mut sent, details.clone()) != details || is_new {
            handle.send(LinkFact::Details(Arc::new(details))).await;
        }
        tokio::select! {
            changed = poller.changed(every), if !idle => changed?,
            () = requests.changed() => {}
            () = async { link_event.notified().await; sleep(AFTER_EVENT).await } => {}
        }
    }
}

fn read(socket: &Socket, interest: &DetailsInterest) -> LinkDetails {
    let mut details = LinkDetails::default();
    let is_detached =
        |index: &u32| Interface::at(*index, socket).is_some_and(|it| it.is_detached());
    details.detached = interest
        .hardware
        .iter()
        .copied()
        .filter(is_detached)
        .collect();
    let mut with_address = None;
    for &index in &interest.bonds {
        let Some(bond) = Interface::at(index, socket).filter(|it| it.has_flag(libc::IFF_UP)) else {
            continue;
        };
        let folder = Path::new("/sys/class/net").join(bond.name());
        details
            .lacp
            .extend(lacp_members(&folder).map(|members| (index, members)));
        if !bond.has_flag(libc::IFF_RUNNING) {
            let with_address = with_address.get_or_insert_with(|| links_with_address(socket));
            if is_under_one_of(&folder, with_address, MAX_DEPTH) {
                details.addressed.insert(index);
            }
        }
    }
    details
}

/// `None` for a bond of another mode.
fn lacp_members(bond: &Path) -> Option<Vec<LacpMember>> {
    sysfs::read::<String>(bond.join("bonding/mode")).filter(|mode| mode.starts_with("802.3ad"))?;
    let member = |name: &[u8]| {
        let folder = bond
            .with_file_name(OsStr::from_bytes(name))
            .join("bonding_slave");
        sysfs::read::<String>(folder.join("mii_status")).filter(|status| status == "up")?;
        let state: u8 = sysfs::read(folder.join("ad_actor_oper_port_state"))?;
        let aggregator = sysfs::read(folder.join("ad_aggregator_id"));
        Some(LacpMember {
            name: sysfs::name(name).into(),
            aggregator: aggregator.filter(|_| state & NO_PARTNER == 0),
        })
    };
    let path = bond.join("bonding/slaves");
    let names = sysfs::found(&path, fs::read(&path))?;
    Some(
        names
            .trim_ascii()
            .split(|byte| *byte == b' ')
            .filter_map(member)
            .collect(),
    )
}

/// Link-local addresses do not count, since nobody has chosen to give them.
fn links_with_address(socket: &Socket) -> BTreeSet<u32> {
    // `ifaddrmsg` has the family, the prefix length, flags and the scope, a byte each, then the index.
    let replies = socket.request(libc::RTM_GETADDR, true, &[0; 8]);
    let replies = sysfs::found(Path::new("rtnetlink"), replies).unwrap_or_default();
    let index = |reply: &Vec<u8>| {
        let is_routable = *reply.get(3)? < libc::RT_SCOPE_LINK;
        number(reply.get(4..)?).filter(|_| is_routable)
    };
    replies.iter().filter_map(index).collect()
}

/// Whether the link in this folder, or a VLAN or bridge above it, is one of `indexes`.
fn is_under_one_of(folder: &Path, indexes: &BTreeSet<u32>, depth: usize) -> bool {
    let mut above = sysfs::list(folder).unwrap_or_default();
    above.retain(|name| depth > 0 && name.starts_with("upper_"));
    sysfs::read(folder.join("ifindex")).is_some_and(|index| indexes.contains(&index))
        || above
            .iter()
            .any(|name| is_under_one_of(&folder.join(name), indexes, depth - 1))
}
