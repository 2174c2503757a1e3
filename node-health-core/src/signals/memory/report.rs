//! Reads hardware errors from the kernel log: those that no probe saw, and the firmware's reports.

use super::MachineCheck;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Report {
    /// `is_exception` is false for one that the kernel found by polling the bank.
    MachineCheck {
        check: MachineCheck,
        is_exception: bool,
    },
    /// EDAC's counters have changed.
    Edac,
    PageLost,
    /// A line of a record that the firmware has passed on (CPER). One without a number is from the
    /// table of errors that ended the last boot.
    Firmware {
        number: Option<u32>,
        says: Firmware,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Firmware {
    /// Of the whole record, and then of each section before its type.
    Corrected,
    Recoverable,
    Fatal,
    MemorySection,
    ProcessorSection,
}

const MARK: &str = "[Hardware Error]: ";

impl Report {
    pub fn parse(line: &str) -> Option<Self> {
        if let Some(rest) = line.strip_prefix("EDAC MC") {
            let mut words = rest.split(' ');
            let is_numbered = words.next()?.strip_suffix(':')?.parse::<u32>().is_ok();
            return (is_numbered && matches!(words.nth(1)?, "CE" | "UE")).then_some(Self::Edac);
        }
        if let Some(rest) = line.strip_prefix("Memory failure: 0x") {
            return rest
                .contains(": recovery action for ")
                .then_some(Self::PageLost);
        }
        let (number, rest) = match line.strip_prefix('{') {
            Some(rest) => rest
                .split_once('}')
                .and_then(|it| Some((Some(it.0.parse().ok()?), it.1)))?,
            None => (None, line.trim_start_matches("mce: ")),
        };
        let text = rest.strip_prefix(MARK)?.trim();
        let firmware = firmware(text).map(|says| Self::Firmware { number, says });
        firmware.or_else(|| machine_check(text))
    }
}

fn firmware(text: &str) -> Option<Firmware> {
    if let Some(section) = text.strip_prefix("section_type: ") {
        return match section {
            "memory error" => Some(Firmware::MemorySection),
            _ => section
                .ends_with("processor error")
                .then_some(Firmware::ProcessorSection),
        };
    }
    let of_section = || Some(text.strip_prefix("Error ")?.split_once(", type: ")?.1);
    match text.strip_prefix("event severity: ").or_else(of_section)? {
        "recoverable" => Some(Firmware::Recoverable),
        "fatal" => Some(Firmware::Fatal),
        _ => Some(Firmware::Corrected),
    }
}

/// From `CPU 2: Machine Check: 0 Bank 5: be00000000800400`, or from AMD's decoder:
/// `CPU:2 (19:1:1) MC18_STATUS[Over|CE|...]: 0xdc2040000000011b`.
fn machine_check(text: &str) -> Option<Report> {
    let (head, status) = text.strip_prefix("CPU")?.rsplit_once(": ")?;
    let mut status = u64::from_str_radix(status.trim_start_matches("0x"), 16).ok()?;
    let bank = match head.split_once("_STATUS[") {
        Some((head, _)) => head.rsplit_once(" MC")?.1,
        None => {
            status &= !(MachineCheck::DEFERRED | MachineCheck::POISON);
            head.rsplit_once(" Bank ")?.1
        }
    };
    // The bank's type is on another line, but this code with an ECC bit is AMD's for a DRAM error.
    let is_amd_memory = status & 0x3f_ffff == 0x11b && status & (1 << 46 | 1 << 45) != 0;
    let check = MachineCheck {
        bank: bank.parse().ok()?,
        socket: None,
        status,
        bank_type: if is_amd_memory {
            MachineCheck::AMD_MEMORY_BANK
        } else {
            0
        },
    };
    let is_exception = head.contains(" Exception");
    Some(Report::MachineCheck {
        check,
        is_exception,
    })
}
