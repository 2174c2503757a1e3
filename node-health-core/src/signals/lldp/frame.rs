//! Reads an LLDP data unit, as IEEE 802.1AB defines it. Anyone on the link can send one.

use std::{iter, net::IpAddr};

use node_health_api::{Neighbor, text};

use crate::model::Span;

const END: u8 = 0;
const CHASSIS_ID: u8 = 1;
const PORT_ID: u8 = 2;
const TIME_TO_LIVE: u8 = 3;
const PORT_DESCRIPTION: u8 = 4;
const SYSTEM_NAME: u8 = 5;
const CAPABILITIES: u8 = 7;

/// The subtypes of a MAC address and of a network address, which the two ids number differently.
const CHASSIS_ADDRESSES: [u8; 2] = [4, 5];
const PORT_ADDRESSES: [u8; 2] = [3, 4];
const LOCALLY_ASSIGNED: u8 = 7;

const BRIDGE_OR_ROUTER: u8 = 0x04 | 0x10;

/// For each name. A summary must have room for those of a node's 16 ports.
pub const MAX_NAME_BYTES: usize = 80;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Announcement {
    pub neighbor: Neighbor,
    /// Zero when the sender stops. Such a frame has only the two ids.
    pub time_to_live: Span,
    /// It says that it is a bridge or a router, which a host or a NIC's firmware does not.
    pub is_switch: bool,
}

/// `bytes` follow the Ethernet header. `None` unless they begin with the three required fields.
pub fn parse(bytes: &[u8]) -> Option<Announcement> {
    let mut fields = fields(bytes);
    let mut required = |kind| fields.next().filter(|it| it.0 == kind).map(|it| it.1);
    let (chassis, port) = (required(CHASSIS_ID)?, required(PORT_ID)?);
    let seconds = u16::from_be_bytes(*required(TIME_TO_LIVE)?.first_chunk()?);
    let optional = |kind| self::fields(bytes).find(|it| it.0 == kind).map(|it| it.1);

    let system = optional(SYSTEM_NAME).and_then(plain);
    // Junos sends a port's SNMP index as its id, and lldpd its MAC address. Both have its name as the
    // description. Elsewhere that is free text, which often names the host.
    let (subtype, value) = port.split_first()?;
    let is_index = *subtype == LOCALLY_ASSIGNED && value.iter().all(u8::is_ascii_digit);
    let description = optional(PORT_DESCRIPTION).and_then(plain);
    let description = description.filter(|_| is_index || PORT_ADDRESSES.contains(subtype));
    let enabled = optional(CAPABILITIES).and_then(|value| value.get(3));
    let name = |name: String| text::clean(&name, MAX_NAME_BYTES).into();
    Some(Announcement {
        neighbor: Neighbor {
            system: name(system.or_else(|| id(chassis, CHASSIS_ADDRESSES))?),
            port: name(description.or_else(|| id(port, PORT_ADDRESSES))?),
        },
        time_to_live: Span::secs(seconds.into()),
        is_switch: enabled.is_some_and(|bits| bits & BRIDGE_OR_ROUTER != 0),
    })
}

/// The type and value of each field, up to the end mark or the first that is cut short.
fn fields(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    iter::from_fn(move || {
        // Seven bits of type, and nine of length.
        let (&[high, low], rest) = bytes.split_first_chunk()?;
        let length = u16::from_be_bytes([high & 1, low]);
        let (value, rest) = rest.split_at_checked(length.into())?;
        bytes = rest;
        Some((high >> 1, value)).filter(|(kind, _)| *kind != END)
    })
}

/// Some switches send the NUL that ends a C string. `None` if it is blank.
fn plain(value: &[u8]) -> Option<String> {
    let text = text::from_kernel(value);
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn id(field: &[u8], [mac, network]: [u8; 2]) -> Option<String> {
    let (&subtype, value) = field.split_first().filter(|it| !it.1.is_empty())?;
    // A network address begins with its family's number at IANA.
    let address = match value.split_first().filter(|_| subtype == network) {
        Some((1, v4)) => <[u8; 4]>::try_from(v4).ok().map(IpAddr::from),
        Some((2, v6)) => <[u8; 16]>::try_from(v6).ok().map(IpAddr::from),
        _ => None,
    };
    let hex = || {
        let bytes: Vec<_> = value.iter().map(|byte| format!("{byte:02x}")).collect();
        bytes.join(":")
    };
    let as_text = || plain(value).filter(|_| subtype != mac && subtype != network);
    Some(
        address
            .map(|it| it.to_string())
            .or_else(as_text)
            .unwrap_or_else(hex),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: &[u8] = b"\x04\x02\x00\x00\xaa\xbb\xcc";

    fn frame(chassis: &[u8], port: &[u8], more: &[(u8, &[u8])]) -> Vec<u8> {
        let required = [
            (CHASSIS_ID, chassis),
            (PORT_ID, port),
            (TIME_TO_LIVE, &[0, 120]),
        ];
        let field = |&(kind, value): &(u8, &[u8])| {
            let header = (u16::from(kind) << 9) + value.len() as u16;
            [&header.to_be_bytes(), value].concat()
        };
        required.iter().chain(more).flat_map(field).collect()
    }

    fn heard(chassis: &[u8], port: &[u8], more: &[(u8, &[u8])]) -> String {
        parse(&frame(chassis, port, more))
            .unwrap()
            .neighbor
            .to_string()
    }

    #[test]
    fn the_port_is_named_as_each_kind_of_switch_names_it() {
        let with = |port, description| {
            heard(
                MAC,
                port,
                &[(PORT_DESCRIPTION, description), (SYSTEM_NAME, b"leaf\0")],
            )
        };
        assert_eq!(with(b"\x05Ethernet12", b"to gpu-7"), "leaf port Ethernet12");
        assert_eq!(with(b"\x07Eth1/12", b"to gpu-7"), "leaf port Eth1/12");
        assert_eq!(with(b"\x07517", b"xe-0/0/1"), "leaf port xe-0/0/1");
        assert_eq!(with(b"\x07517", b" "), "leaf port 517");
        assert_eq!(with(b"\x03abcdef", b"swp1"), "leaf port swp1");
        assert_eq!(with(b"\x03abcdef", b""), "leaf port 61:62:63:64:65:66");
    }

    #[test]
    fn a_switch_without_a_name_is_known_by_its_chassis() {
        assert_eq!(heard(MAC, b"\x051", &[]), "02:00:00:aa:bb:cc port 1");
        assert_eq!(
            heard(b"\x05\x01\xc0\0\x02\x01", b"\x051", &[]),
            "192.0.2.1 port 1"
        );
        let after_the_end = [(END, &b""[..]), (SYSTEM_NAME, b"padding")];
        assert_eq!(
            heard(b"\x07rack 3", b"\x051", &after_the_end),
            "rack 3 port 1"
        );
    }

    #[test]
    fn only_an_enabled_capability_makes_a_switch() {
        let is_switch = |bits| {
            parse(&frame(MAC, b"\x051", &[(CAPABILITIES, bits)]))
                .unwrap()
                .is_switch
        };
        assert!(is_switch(&[0, 0x14, 0, 0x04]) && is_switch(&[0, 0x14, 0, 0x10]));
        assert!(!is_switch(&[0, 0x94, 0, 0x80]) && !is_switch(&[0, 0x14]));
    }

    #[test]
    fn a_frame_without_its_required_fields_is_refused() {
        let whole = frame(MAC, b"\x051", &[]);
        assert!((0..whole.len()).all(|length| parse(&whole[..length]).is_none()));
        assert_eq!(parse(&whole[2 + MAC.len()..]), None);
        assert_eq!(parse(&frame(MAC, b"\x05", &[])), None);
    }

    /// `LLDP_FUZZ_ROUNDS` makes it longer.
    #[test]
    fn any_damage_gives_short_plain_names_or_nothing() {
        let name = "\x1b[2Jé\n\u{202e}".repeat(40);
        let more = [
            (SYSTEM_NAME, name.as_bytes()),
            (PORT_DESCRIPTION, b"\xff\xfe"),
            (CAPABILITIES, &[4; 4]),
        ];
        let seeds = [
            frame(MAC, b"\x03abcdef", &more),
            frame(b"\x05\x01abcd", b"\x04\x02abcdefghijklmnop", &[]),
        ];
        let rounds = std::env::var("LLDP_FUZZ_ROUNDS").map_or(20_000, |it| it.parse().unwrap());
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for round in 0..rounds {
            let mut bytes = seeds[round % 2].clone();
            for _ in 0..random.usize(..4) {
                let span = random.usize(1..=bytes.len());
                let at = random.usize(..span);
                match random.u8(..4) {
                    0 => bytes.truncate(at + 1),
                    1 => bytes.insert(at, random.u8(..)),
                    2 => bytes[at] ^= 1 << random.u8(..8),
                    _ => bytes[at] = random.u8(..),
                }
            }
            let Some(Announcement { neighbor, .. }) = parse(&bytes) else {
                continue;
            };
            accepted += 1;
            for name in [neighbor.system, neighbor.port] {
                assert!(
                    !name.is_empty() && name == text::clean(&name, MAX_NAME_BYTES),
                    "{bytes:?}"
                );
            }
        }
        assert!((rounds / 4..rounds).contains(&accepted), "{accepted}");
    }
}
