//! Asks the drivers for each link's error counters, and for the reason why one has no carrier.
//!
//! Most drivers answer only some of this, so an error is no failure of the sensor.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use node_health_core::signals::link::{DetailsInterest, ErrorCounts, LinkDetails, RETRAINING};
use rustix::net::netlink::GENERIC;
use smol_str::SmolStr;

use crate::{
    sensors::support::{
        genetlink::{self, Family},
        interface::Interface,
        netlink::{Socket, find, put_attribute},
    },
    sysfs,
};

/// A reading of FEC or of a reason is a command to the NIC's firmware, during which the kernel holds
/// the lock for all changes of the network.
const FIRMWARE_POLL: Duration = Duration::from_secs(60);

const LINKSTATE_GET: u8 = 6;
const FEC_GET: u8 = 29;

const HEADER: u16 = 1 | libc::NLA_F_NESTED as u16;
const HEADER_INDEX: u16 = 1;
const HEADER_FLAGS: u16 = 3;
const COMPACT_BITSETS: u32 = 1;
/// Linux 5.13 and later have this, and the FEC counters.
const WITH_STATISTICS: u32 = 4;

const EXTENDED_STATE: u16 = 5;
const EXTENDED_SUBSTATE: u16 = 6;
const FEC_STATISTICS: u16 = 5;
const FEC_UNCORRECTED: u16 = 3;

/// The extended link states by their number, each with its substates from 1 on.
const REASONS: [(&str, &[&str]); 11] = [
    (
        "autonegotiation failed",
        &[
            "no partner detected",
            "no acknowledgement",
            "next page exchange failed",
            "no partner detected in forced mode",
            "FEC modes differ",
            "no common speed",
        ],
    ),
    (
        "link training failed",
        &[
            "no frame lock",
            "timed out",
            "the partner's receiver is not ready",
            "remote fault",
        ],
    ),
    (
        "logical mismatch",
        &[
            "no PCS block lock",
            "no PCS alignment marker lock",
            "no PCS alignment",
            "no FC-FEC lock",
            "no RS-FEC lock",
        ],
    ),
    (
        "bad signal integrity",
        &[
            "many physical errors",
            "unsupported rate",
            "reference clock lost",
            "loss of signal",
        ],
    ),
    ("no cable", &[]),
    ("cable issue", &["unsupported cable", "cable test failed"]),
    ("the transceiver's EEPROM cannot be read", &[]),
    ("calibration failed", &[]),
    ("power budget exceeded", &[]),
    ("the transceiver is overheated", &[]),
    ("transceiver issue", &["not ready"]),
];

#[derive(Default)]
pub struct Ports {
    /// `None` until the first reading, and on a kernel without ethtool's netlink interface.
    ethtool: Option<(Socket, u16)>,
    answers: BTreeMap<u32, Answers>,
}

/// What a link's firmware has said since its carrier last changed.
struct Answers {
    is_up: bool,
    /// It shows a change that is over already. A link that is up and has no FEC counter does not need it.
    carrier_changes: Option<u32>,
    due: Instant,
    fec: Option<u64>,
    reason: Option<SmolStr>,
}

impl Ports {
    /// Adds to `details`. It may block.
    pub fn read(&mut self, interest: &DetailsInterest, socket: &Socket, details: &mut LinkDetails) {
        if self.ethtool.is_none() {
            let family = Family::find("ethtool", "monitor").ok().flatten();
            self.ethtool = Socket::open(Some(GENERIC)).ok().zip(family.map(|it| it.id));
        }
        let mut known = std::mem::take(&mut self.answers);
        for &index in &interest.ports {
            let mut counts = ErrorCounts::default();
            if let Some(link) = Interface::at(index, socket).filter(|it| it.has_flag(libc::IFF_UP))
            {
                let (folder, is_up) = (
                    Path::new("/sys/class/net").join(link.name()),
                    link.has_flag(libc::IFF_RUNNING),
                );
                let mut answers = Answers::current(known.remove(&index), &folder, is_up);
                if Instant::now() >= answers.due {
                    answers.fec = (is_up && interest.counts_errors)
                        .then(|| self.uncorrected_blocks(index))
                        .flatten();
                    answers.reason = (!is_up && !is_suspended(&folder))
                        .then(|| self.reason(index))
                        .flatten();
                    let has_answer = !is_up || answers.fec.is_some();
                    answers.carrier_changes =
                        has_answer.then(|| carrier_changes(&folder)).flatten();
                    answers.due = Instant::now() + FIRMWARE_POLL;
                }
                if is_up && interest.counts_errors {
                    (counts.crc, counts.fec) = (
                        sysfs::try_read(folder.join("statistics/rx_crc_errors")),
                        answers.fec,
                    );
                }
                details
                    .reasons
                    .extend(answers.reason.clone().map(|why| (index, why)));
                self.answers.insert(index, answers);
            }
            details.errors.push((index, counts));
        }
    }

    fn uncorrected_blocks(&self, index: u32) -> Option<u64> {
        let reply = self.ask(FEC_GET, index, COMPACT_BITSETS | WITH_STATISTICS)?;
        // The total comes first, and then each lane's count.
        let counts = find(find(&reply, FEC_STATISTICS)?, FEC_UNCORRECTED)?;
        counts.first_chunk().copied().map(u64::from_ne_bytes)
    }

    fn reason(&self, index: u32) -> Option<SmolStr> {
        let reply = self.ask(LINKSTATE_GET, index, 0)?;
        let byte = |kind| find(&reply, kind)?.first().copied();
        Some(describe(byte(EXTENDED_STATE)?, byte(EXTENDED_SUBSTATE)).into())
    }

    /// Returns the attributes of the reply.
    fn ask(&self, command: u8, index: u32, flags: u32) -> Option<Vec<u8>> {
        let (socket, family) = self.ethtool.as_ref()?;
        let (mut request, mut header) = (vec![command, 1, 0, 0], Vec::new());
        put_attribute(&mut header, HEADER_INDEX, &index.to_ne_bytes());
        put_attribute(&mut header, HEADER_FLAGS, &flags.to_ne_bytes());
        put_attribute(&mut request, HEADER, &header);
        let reply = socket.request(*family, false, &request).ok()?.pop()?;
        reply.get(genetlink::HEADER..).map(Into::into)
    }
}

impl Answers {
    /// At first and after a change of carrier, the reason is due at once. The FEC counter waits until the link has trained.
    fn current(known: Option<Self>, interface: &Path, is_up: bool) -> Self {
        let is_same = |it: &Self| {
            it.is_up == is_up
                && (it.carrier_changes.is_none()
                    || it.carrier_changes == carrier_changes(interface))
        };
        known.filter(is_same).unwrap_or_else(|| Self {
            is_up,
            carrier_changes: carrier_changes(interface),
            due: Instant::now() + if is_up { RETRAINING.0 } else { Duration::ZERO },
            fec: None,
            reason: None,
        })
    }
}

fn carrier_changes(interface: &Path) -> Option<u32> {
    sysfs::try_read(interface.join("carrier_changes"))
}

/// A NIC without carrier may be, and ethtool would wake it.
fn is_suspended(interface: &Path) -> bool {
    let power: Option<String> = sysfs::try_read(interface.join("device/power/runtime_status"));
    power.is_some_and(|it| it.starts_with("suspend"))
}

fn describe(state: u8, substate: Option<u8>) -> String {
    let Some((text, details)) = REASONS.get(usize::from(state)) else {
        return format!("extended link state {state}");
    };
    match substate.and_then(|it| details.get(usize::from(it.checked_sub(1)?))) {
        Some(detail) => format!("{text} ({detail})"),
        None => (*text).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::describe;

    #[test]
    fn a_state_or_substate_of_a_later_kernel_is_still_told() {
        assert_eq!(
            describe(0, Some(1)),
            "autonegotiation failed (no partner detected)"
        );
        assert_eq!(describe(0, Some(99)), "autonegotiation failed");
        assert_eq!(describe(99, Some(1)), "extended link state 99");
    }
}
