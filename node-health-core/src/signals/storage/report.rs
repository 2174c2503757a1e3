//! Reads faults of disks and filesystems from the kernel log.
//!
//! These lines may go on to name a workload's process or file, so only their start is read.

use node_health_api::text;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::IO_ERRORS;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Report {
    /// A disk, a filesystem's block device, or an NVMe controller.
    pub device: SmolStr,
    pub event: Event,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    IoError(&'static str),
    Failed(Failure),
    /// What earlier lines said of this device is over.
    Mounted,
    ControllerDead,
}

/// What has happened to a filesystem, the mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Failure {
    Error,
    ReadOnly,
    ShutDown,
}

impl Report {
    pub fn parse(line: &str) -> Option<Self> {
        let forms = [ext4, xfs, nvme, io_error];
        let (device, event) = forms.into_iter().find_map(|form| form(line))?;
        let is_name = device.len() < 32 && device.chars().all(text::is_name_character);
        is_name.then(|| Self {
            device: device.into(),
            event,
        })
    }

    pub fn is_failure(&self) -> bool {
        self.event != Event::Mounted
    }
}

fn ext4(line: &str) -> Option<(&str, Event)> {
    if let Some(rest) = line.strip_prefix("EXT4-fs error (device ") {
        return Some((rest.split_once(')')?.0, Event::Failed(Failure::Error)));
    }
    if let Some(journal) = line.strip_prefix("Aborting journal on device ") {
        // The name ends in the journal's inode, as in `dm-0-8.`
        return Some((
            journal.strip_suffix("-8.")?,
            Event::Failed(Failure::ReadOnly),
        ));
    }
    let (device, rest) = line.strip_prefix("EXT4-fs (")?.split_once("): ")?;
    let forms = [
        (
            "Remounting filesystem read-only",
            Event::Failed(Failure::ReadOnly),
        ),
        ("shut down requested (", Event::Failed(Failure::ShutDown)),
        ("mounted filesystem ", Event::Mounted),
    ];
    Some((device, forms.iter().find(|it| rest.starts_with(it.0))?.1))
}

fn xfs(line: &str) -> Option<(&str, Event)> {
    let (device, rest) = line.strip_prefix("XFS (")?.split_once("): ")?;
    let forms = [
        (
            "Filesystem has been shut down",
            Event::Failed(Failure::ShutDown),
        ),
        (
            "Metadata corruption detected",
            Event::Failed(Failure::Error),
        ),
        ("Metadata CRC error detected", Event::Failed(Failure::Error)),
        (
            "Corruption detected. Unmount",
            Event::Failed(Failure::Error),
        ),
        ("Mounting V4 Filesystem", Event::Mounted),
        ("Mounting V5 Filesystem", Event::Mounted),
    ];
    let is_shutdown = rest
        .trim_end_matches('.')
        .ends_with("Shutting down filesystem");
    let event = forms
        .iter()
        .find(|it| rest.starts_with(it.0))
        .map(|it| it.1);
    Some((
        device,
        event.or(is_shutdown.then_some(Event::Failed(Failure::ShutDown)))?,
    ))
}

/// Before Linux 6.2 the driver then lets go of the drive, so that sysfs no longer shows it.
fn nvme(line: &str) -> Option<(&str, Event)> {
    let (controller, rest) = line.strip_prefix("nvme ")?.split_once(": ")?;
    let starts = [
        "Disabling device after reset failure",
        "Removing after probe failure",
    ];
    let is_dead = starts.iter().any(|it| rest.starts_with(it));
    is_dead.then_some((controller, Event::ControllerDead))
}

/// As in `I/O error, dev sda, sector 8 op 0x1:(WRITE) flags ...`.
fn io_error(line: &str) -> Option<(&str, Event)> {
    let line = line.trim_start_matches("blk_update_request: ");
    let (kind, rest) = IO_ERRORS.iter().find_map(|(_, kind)| {
        Some((
            *kind,
            line.strip_prefix(kind)?.strip_prefix(" error, dev ")?,
        ))
    })?;
    let (disk, rest) = rest.split_once(", sector ")?;
    let (_, operation) = rest.split_once(" op 0x")?;
    let is_data = ["0:", "1:", "2:"]
        .iter()
        .any(|it| operation.starts_with(it));
    (is_data && !disk.starts_with("loop")).then_some((disk, Event::IoError(kind)))
}
