//! Names for the things that can be at fault.

use std::{fmt, str::FromStr};

use smol_str::{SmolStr, format_smolstr};

use crate::serde_as_text;

/// What an alert is about: a device id, a sandbox path, or empty for the node itself.
pub type Target = SmolStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    /// Whether it comes right after `other`, as the VFs of one function mostly do.
    pub fn follows(self, other: Self) -> bool {
        let number =
            |it: Self| (u32::from(it.bus) << 8) + u32::from((it.device << 3) + it.function);
        self.domain == other.domain && number(self) == number(other) + 1
    }
}

/// Consecutive PCI addresses. It is written `FIRST-LAST`, or as the one address that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciRange {
    first: PciAddress,
    last: PciAddress,
}

impl PciRange {
    /// The fewest ranges that hold exactly these addresses, which must be sorted.
    pub fn covering(addresses: &[PciAddress]) -> impl Iterator<Item = Self> {
        let runs = addresses.chunk_by(|before, next| next.follows(*before));
        runs.map(|run| Self {
            first: run[0],
            last: run[run.len() - 1],
        })
    }

    pub fn contains(self, address: PciAddress) -> bool {
        (self.first..=self.last).contains(&address)
    }
}

impl fmt::Display for PciRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.first == self.last {
            true => self.first.fmt(f),
            false => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

impl FromStr for PciRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Ok(Self {
            first: first.parse()?,
            last: last.parse()?,
        })
    }
}

serde_as_text!(PciRange, "a PCI address, or two with a dash between them");

/// Padded numbers are slow to format, and each carrier loss and each status names its devices.
impl From<PciAddress> for Target {
    fn from(address: PciAddress) -> Self {
        let PciAddress {
            domain,
            bus,
            device,
            function,
        } = address;
        let hex = |digit: u8| b"0123456789abcdef"[usize::from(digit % 16)];
        let mut text = *b"0000:00:00.0";
        [text[5], text[6]] = [hex(bus / 16), hex(bus)];
        [text[8], text[9], text[11]] = [hex(device / 16), hex(device), hex(function)];
        match str::from_utf8(&text) {
            Ok(text) if domain == 0 => Self::new_inline(text),
            _ => format_smolstr!("{domain:04x}:{bus:02x}:{device:02x}.{function}"),
        }
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Target::from(*self))
    }
}

impl FromStr for PciAddress {
    type Err = String;

    /// Takes either case, and the short form that `lspci` prints.
    fn from_str(text: &str) -> Result<Self, String> {
        let hex = |digits: &str| {
            let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|_| plain)
        };
        let below =
            |digits: &str, limit: u32| u8::try_from(hex(digits).filter(|n| *n < limit)?).ok();
        let parse = || {
            let (rest, function) = text.rsplit_once('.')?;
            let (rest, device) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            Some(Self {
                domain: hex(domain)?,
                bus: below(bus, 256)?,
                device: below(device, 32)?,
                function: below(function, 8)?,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is not a PCI address such as 0000:84:00.0"))
    }
}

serde_as_text!(PciAddress, "a PCI address such as 0000:84:00.0");

/// `text` as a device id: a PCI address in its full form, and anything else unchanged.
pub fn device_id(text: &str) -> Target {
    text.parse::<PciAddress>()
        .map_or_else(|_| text.into(), Target::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_join_only_consecutive_addresses() {
        let all = [
            "84:00.0",
            "84:00.2",
            "84:1f.7",
            "85:00.0",
            "85:00.1",
            "1:85:00.2",
        ];
        let all: Vec<PciAddress> = all.iter().map(|it| it.parse().unwrap()).collect();
        let texts: Vec<_> = PciRange::covering(&all).map(|it| it.to_string()).collect();
        let joined = "0000:84:1f.7-0000:85:00.1";
        assert_eq!(
            texts,
            ["0000:84:00.0", "0000:84:00.2", joined, "0001:85:00.2"]
        );
        let range: PciRange = joined.parse().unwrap();
        let inside: Vec<_> = all
            .iter()
            .filter(|it| range.contains(**it))
            .copied()
            .collect();
        assert_eq!(inside, all[2..5]);
    }

    #[test]
    fn pci_addresses_are_read_as_people_write_them() {
        for text in [
            "0000:af:00.1",
            "0000:AF:00.1",
            "af:00.1",
            "00000000:AF:00.1",
        ] {
            assert_eq!(device_id(text), "0000:af:00.1");
        }
        assert_eq!(device_id("0000:9c:1f.7"), "0000:9c:1f.7");
        assert_eq!(device_id("10000:01:00.0"), "10000:01:00.0");
        for text in [
            "eth0",
            "eth0.1",
            "af:20.0",
            "af:00.8",
            "+f:00.0",
            "0:0:0:0.0",
            ":.",
            "",
        ] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
