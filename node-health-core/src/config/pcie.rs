//! The `pcie` section of the config.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::ConfigError;
use crate::{inventory::pci::PciDevice, text::serde_as_text};

/// Every entry is held against every device at each look.
const MAX_EXPECTED: usize = 64;

const WIDTHS: [u8; 7] = [1, 2, 4, 8, 12, 16, 32];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct PcieConfig {
    pub expected: Vec<ExpectedDevices>,
}

impl PcieConfig {
    /// The lanes that config expects of a device.
    pub fn width(&self, device: &PciDevice) -> Option<u8> {
        let entry = self.expected.iter().find(|entry| entry.covers(device));
        entry?.width
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        if self.expected.len() > MAX_EXPECTED {
            let problem = format!("over {MAX_EXPECTED} entries");
            return Err(ConfigError::new("pcie.expected", problem));
        }
        for (index, entry) in self.expected.iter().enumerate() {
            let mut earlier = self.expected[..index].iter();
            let problem = if entry.count == 0 {
                "count must be at least 1".into()
            } else if entry.width.is_some_and(|width| !WIDTHS.contains(&width)) {
                format!("width must be a number of lanes, one of {WIDTHS:?}")
            } else if earlier.any(|other| other.ids() == entry.ids()) {
                format!("{} is listed twice; give one entry a count", entry.ids())
            } else {
                continue;
            };
            return Err(ConfigError::new(format!("pcie.expected[{index}]"), problem));
        }
        Ok(())
    }
}

/// At least so many PCI functions of one model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExpectedDevices {
    pub vendor: PciId,
    pub device: PciId,
    #[serde(default = "one")]
    pub count: u32,
    pub width: Option<u8>,
}

const fn one() -> u32 {
    1
}

impl ExpectedDevices {
    /// VFs come and go, so they never count.
    pub fn covers(&self, device: &PciDevice) -> bool {
        (self.vendor.0, self.device.0) == (device.vendor, device.device)
            && device.physical_function.is_none()
    }

    /// Such as `10de:2330`: the target of alerts about the entry as a whole.
    pub fn ids(&self) -> String {
        format!("{}:{}", self.vendor, self.device)
    }
}

/// A vendor or device id, always in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciId(pub u16);

impl FromStr for PciId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.strip_prefix("0x").unwrap_or(&lower);
        let plain = digits.len() == 4 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let id = u16::from_str_radix(digits, 16).ok().filter(|_| plain);
        id.map(Self).ok_or_else(|| {
            format!("{text:?} is not four hexadecimal digits as `lspci -n` shows, such as \"10de\"")
        })
    }
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}", self.0)
    }
}

serde_as_text!(PciId, "four hexadecimal digits in quotes, such as \"10de\"");

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check(entries: Value) -> Result<(), String> {
        let config: PcieConfig =
            serde_json::from_value(json!({"expected": entries})).map_err(|e| e.to_string())?;
        config.validate().map_err(|error| error.to_string())
    }

    #[test]
    fn ids_are_read_as_lspci_and_sysfs_write_them() {
        for text in ["10de", "10DE", "0x10de", "0X10DE"] {
            assert_eq!(text.parse(), Ok(PciId(0x10de)), "{text}");
        }
        for text in ["", "nvidia", "+0de", "10de:2330", "0de", "32902"] {
            assert!(text.parse::<PciId>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_cause() {
        let gpu = json!({"vendor": "10de", "device": "2330", "count": 8, "width": 16});
        assert_eq!(check(json!([gpu])), Ok(()));
        assert!(check(json!([gpu, gpu])).unwrap_err().contains("twice"));
        for (key, value, cause) in [
            ("count", json!(0), "at least 1"),
            ("width", json!(15), "lanes"),
            ("vendor", json!(8086), "in quotes"),
            ("lanes", json!(16), "unknown field"),
        ] {
            let mut entry = gpu.clone();
            entry[key] = value;
            assert!(check(json!([entry])).unwrap_err().contains(cause), "{key}");
        }
    }
}
