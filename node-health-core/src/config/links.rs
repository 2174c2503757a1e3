//! The `links` section of the config.

use std::{fmt, str::FromStr};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, value::MapAccessDeserializer},
};
use smol_str::SmolStr;
use wildmatch::WildMatch;

use super::ConfigError;
use crate::{ids::PciAddress, text::serde_as_text};

/// The most names that the section may hold in all. The link probe's trie has room for them.
const MAX_PATTERNS: usize = 4000;

/// The longest name that the kernel gives an interface.
const MAX_NAME_BYTES: usize = 15;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LinksConfig {
    pub include: Vec<LinkPattern>,
    pub exclude: Vec<LinkPattern>,
    pub expected: Vec<Expected>,
    pub redundant: Vec<Vec<LinkPattern>>,
    pub admin_down_is_unhealthy: bool,
}

impl LinksConfig {
    /// Every pattern that makes a link watched.
    pub fn patterns(&self) -> impl Iterator<Item = &LinkPattern> {
        let expected = self
            .expected
            .iter()
            .filter_map(|expected| expected.name.as_ref());
        self.include
            .iter()
            .chain(expected)
            .chain(self.redundant.iter().flatten())
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        if self.patterns().count() + self.expected.len() > MAX_PATTERNS {
            return Err(ConfigError::new(
                "links",
                format!("over {MAX_PATTERNS} entries; use globs"),
            ));
        }
        for (index, expected) in self.expected.iter().enumerate() {
            let excluded = |name: &LinkPattern| self.exclude.iter().any(|other| other.covers(name));
            let problem = match expected {
                Expected {
                    name: None,
                    driver: None,
                    ..
                } => "needs a name or a driver",
                Expected {
                    min_up: Some(0), ..
                } => "minUp must be at least 1",
                Expected {
                    name: Some(name), ..
                } if excluded(name) => "is also in links.exclude",
                _ => continue,
            };
            return Err(ConfigError::new(
                format!("links.expected[{index}]"),
                problem,
            ));
        }
        for (index, group) in self.redundant.iter().enumerate() {
            if matches!(group.as_slice(), [] | [LinkPattern::Name(_)]) {
                let problem = "a group needs two links or more, such as [eth0, eth1]";
                return Err(ConfigError::new(
                    format!("links.redundant[{index}]"),
                    problem,
                ));
            }
        }
        Ok(())
    }
}

/// An interface name, a glob with `*` and `?`, or a PCI address.
#[derive(Clone, Debug, PartialEq)]
pub enum LinkPattern {
    Name(SmolStr),
    Glob(SmolStr, WildMatch),
    Pci(PciAddress),
}

impl LinkPattern {
    pub fn matches(&self, name: &str, pci: Option<PciAddress>) -> bool {
        match self {
            Self::Name(own) => own == name,
            Self::Glob(_, glob) => glob.matches(name),
            Self::Pci(own) => pci == Some(*own),
        }
    }

    pub fn is_glob(&self) -> bool {
        matches!(self, Self::Glob(..))
    }

    /// What every matching name starts with, taking a name to end in NUL.
    pub fn prefix(&self) -> Option<SmolStr> {
        match self {
            Self::Name(name) => Some(format!("{name}\0").into()),
            Self::Glob(text, _) => text.split(['*', '?']).next().map(SmolStr::from),
            Self::Pci(_) => None,
        }
    }

    fn covers(&self, other: &Self) -> bool {
        self == other || matches!(other, Self::Name(name) if self.matches(name, None))
    }
}

impl FromStr for LinkPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // No interface name holds a colon.
        if text.contains(':') {
            return text.parse().map(Self::Pci);
        }
        let forbidden = |c: char| c.is_whitespace() || c.is_control() || "/,[]{}".contains(c);
        if text.is_empty() || text.contains(forbidden) {
            Err(format!(
                "{text:?} is not one interface name, a glob with * and ?, or a PCI address"
            ))
        } else if text.replace('*', "").len() > MAX_NAME_BYTES {
            Err(format!(
                "{text:?} is longer than an interface name's {MAX_NAME_BYTES} bytes"
            ))
        } else if text.contains(['*', '?']) {
            Ok(Self::Glob(text.into(), WildMatch::new(text)))
        } else {
            Ok(Self::Name(text.into()))
        }
    }
}

impl fmt::Display for LinkPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(text) | Self::Glob(text, _) => f.write_str(text),
            Self::Pci(address) => address.fmt(f),
        }
    }
}

serde_as_text!(
    LinkPattern,
    "an interface name, a glob or a PCI address, as text"
);

/// One link by name, or at least so many of those that match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(
    remote = "Self",
    default,
    deny_unknown_fields,
    rename_all = "camelCase"
)]
pub struct Expected {
    pub name: Option<LinkPattern>,
    pub driver: Option<SmolStr>,
    pub min_up: Option<u32>,
    pub speed: Option<Speed>,
}

impl Expected {
    pub fn matches(&self, name: &str, pci: Option<PciAddress>, driver: Option<&str>) -> bool {
        self.name
            .as_ref()
            .is_none_or(|pattern| pattern.matches(name, pci))
            && self.driver.as_deref().is_none_or(|own| driver == Some(own))
    }

    /// Whether each link that matches must be up, not just enough of them.
    pub fn is_single(&self) -> bool {
        self.min_up.is_none() && self.name.as_ref().is_some_and(|name| !name.is_glob())
    }

    pub fn needed(&self) -> usize {
        self.min_up.unwrap_or(1) as usize
    }
}

/// The target of alerts about the entry as a whole.
impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.name, &self.driver) {
            (Some(name), _) if self.is_single() => name.fmt(f),
            (Some(name), Some(driver)) => write!(f, "name={name},driver={driver}"),
            (Some(name), None) => write!(f, "name={name}"),
            (None, driver) => write!(f, "driver={}", driver.as_deref().unwrap_or("*")),
        }
    }
}

impl Serialize for Expected {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

// By hand, because an untagged enum would hide which key of a map is wrong.
impl<'de> Deserialize<'de> for Expected {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NameOrMap;
        impl<'de> de::Visitor<'de> for NameOrMap {
            type Value = Expected;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a name, or a count such as {driver: mlx5_core, minUp: 8}")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Expected, E> {
                Ok(Expected {
                    name: Some(text.parse().map_err(E::custom)?),
                    ..Expected::default()
                })
            }
            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Expected, A::Error> {
                Expected::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(NameOrMap)
    }
}

/// Megabits a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Speed(pub u32);

impl FromStr for Speed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
            let unit = unit.trim().to_ascii_lowercase();
            let (scale, rest) = unit.split_at_checked(1)?;
            let scale = [("m", 1.0), ("g", 1e3), ("t", 1e6)]
                .iter()
                .find(|unit| unit.0 == scale)?
                .1;
            let megabits = number.trim().parse::<f64>().ok()? * scale;
            let valid = ["", "b", "be", "bps", "b/s", "bit", "bit/s"].contains(&rest)
                && (1.0..=f64::from(u32::MAX)).contains(&megabits);
            valid.then(|| Self(megabits.round() as u32))
        };
        parse().ok_or_else(|| format!("{text:?} is not a speed such as 400G or 100M"))
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..1000 => write!(f, "{}M", self.0),
            megabits => write!(f, "{}G", f64::from(megabits) / 1e3),
        }
    }
}

serde_as_text!(Speed, "a speed with a unit, such as 400G or 100M");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speeds_are_read_as_tools_print_them() {
        for text in [
            "400G",
            "400g",
            "400 Gb/s",
            "400Gbps",
            "400GbE",
            "400000Mb/s",
            "0.4T",
        ] {
            assert_eq!(text.parse(), Ok(Speed(400_000)), "{text}");
        }
        assert_eq!(Speed(2500).to_string().parse(), Ok(Speed(2500)));
        for text in ["400", "fast", "-1G", "0G", "400Gallons", "4é"] {
            assert!(text.parse::<Speed>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_pattern_that_could_never_match_is_refused() {
        for text in [
            "",
            "eth0, eth1",
            "eth[0-3]",
            "0000:84:00",
            "a-very-long-interface",
        ] {
            assert!(text.parse::<LinkPattern>().is_err(), "{text}");
        }
    }
}
