//! `FirmwareFault`: a NIC's driver reports an error through devlink health.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use smol_str::format_smolstr;

use super::{Context, Detector, Pending};
use crate::{
    alerts::{Action, AlertKind, Finding, Severity, Threshold},
    config::Config,
    facts::{
        Fact,
        hardware::{HardwareFact, Reporter},
    },
    ids::Subject,
    inventory::Inventory,
    sensor::Sensor,
    time::{BootTime, Span},
};

/// Drivers reset their firmware unaided, in some seconds. Our own choice, as is the other.
const CRITICAL_AFTER: Threshold = Threshold::span(ID, "criticalAfter", Span::secs(30));

/// A reporter that cannot recover stays in error for ever, whatever the device does.
const QUIET: Threshold = Threshold::span(ID, "quiet", Span::mins(60));

/// A NIC has about five.
const MAX_REPORTERS: usize = 4096;

const ID: &str = "FirmwareFault";

static FIRMWARE_FAULT: AlertKind = AlertKind {
    id: ID,
    sensor: Sensor::Devlink,
    thresholds: &[CRITICAL_AFTER, QUIET],
    fires: "when a devlink health reporter reports an error; critical when a fatal reporter has \
            not recovered in {criticalAfter}",
    clears: "its recovery, or {quiet} without an error if it has no way to recover",
    advice: "`devlink health diagnose` and `devlink health dump show` tell more. Try `devlink \
             health recover`, then a reboot, then newer firmware.",
    tenant_message: "The firmware of a network device of this node has failed.",
    survives_reboot: false,
    covered_by_redundancy: true,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FirmwareFault {
    /// The reporters that are in error, each with when that was first seen.
    #[serde(with = "crate::pairs")]
    failing: BTreeMap<Subject, (Reporter, BootTime)>,
    /// Whether this boot's baseline has been taken.
    surveyed: bool,
}

fn subject_of(reporter: &Reporter) -> Subject {
    let part = format_smolstr!("{} {}", reporter.handle, reporter.name);
    Subject::part(reporter.device.clone(), part)
}

/// Whether its error means that the whole device is out: mlx5's `fw_fatal`, or an `fw` that
/// resets the device to recover, as bnxt's does. A subfunction's speaks only for itself.
fn is_fatal(reporter: &Reporter) -> bool {
    (reporter.name.contains("fatal") || reporter.name == "fw")
        && reporter.recoverable
        && !reporter.handle.starts_with("auxiliary/")
}

impl FirmwareFault {
    /// With `is_baseline`, an error count says nothing of when the errors were.
    fn hear(&mut self, reporter: &Reporter, is_baseline: bool, cx: &mut Context<'_>) {
        let subject = subject_of(reporter);
        // When a PF's firmware fails, all of its VFs say so too.
        let is_vf = |address| cx.inventory.pci.is_virtual_function(address);
        if !reporter.failing || reporter.device.parse().is_ok_and(is_vf) {
            return self.end(&subject, cx);
        }
        let before = self.failing.get(&subject);
        if before.is_none() && self.failing.len() >= MAX_REPORTERS {
            return cx.overflow("failing health reporters");
        }
        let is_new = before.is_none_or(|(before, _)| before.errors != reporter.errors);
        let since = before.map_or(cx.now.boot, |(_, since)| *since);
        self.failing
            .insert(subject.clone(), (reporter.clone(), since));
        cx.save();
        if reporter.recoverable || is_new && !is_baseline {
            self.raise(&subject, cx);
        }
    }

    fn raise(&self, subject: &Subject, cx: &mut Context<'_>) {
        let Some((reporter, since)) = self.failing.get(subject) else {
            return;
        };
        let Reporter {
            device,
            handle,
            name,
            ..
        } = reporter;
        let title = device
            .parse()
            .map_or_else(|_| device.to_string(), |at| cx.inventory.pci.title(at));
        let limit = cx.config.span(CRITICAL_AFTER);
        let (due, fatal) = (*since + limit, is_fatal(reporter));
        let (finding, wake) = if fatal && cx.now.boot >= due {
            let message = format!(
                "the firmware of {title} has failed: its health reporter {name} has not recovered \
                 in {limit}; reboot"
            );
            (
                Finding::new(Severity::Critical, Action::Reboot, message),
                None,
            )
        } else {
            let message = format!(
                "{title} has an error in its health reporter {name}; see `devlink health diagnose \
                 {handle} reporter {name}`"
            );
            let expiry = (!reporter.recoverable).then(|| cx.now.boot + cx.config.span(QUIET));
            let finding = Finding::new(Severity::Warning, Action::None, message);
            (finding, fatal.then_some(due).or(expiry))
        };
        cx.about(device);
        cx.raise(&FIRMWARE_FAULT, subject, finding);
        cx.wake_at(subject, wake);
    }

    fn end(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        if self.failing.remove(subject).is_some() {
            cx.about(&subject.target);
            cx.wake_at(subject, None);
            cx.clear(&FIRMWARE_FAULT, subject);
        }
    }

    fn end_those(&mut self, ends: impl Fn(&Subject) -> bool, cx: &mut Context<'_>) {
        let ended: Vec<_> = self.failing.keys().filter(|id| ends(id)).cloned().collect();
        ended.iter().for_each(|subject| self.end(subject, cx));
    }
}

impl Detector for FirmwareFault {
    const KINDS: &[&AlertKind] = &[&FIRMWARE_FAULT];

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match fact {
            Fact::Hardware(HardwareFact::Reporter(reporter)) => self.hear(reporter, false, cx),
            Fact::Hardware(HardwareFact::Reporters(reporters)) => {
                let present: BTreeSet<_> = reporters.iter().map(subject_of).collect();
                self.end_those(|subject| !present.contains(subject), cx);
                for reporter in reporters {
                    self.hear(reporter, !self.surveyed, cx);
                }
                self.surveyed = true;
            }
            // A reporter may be heard before its device is known to be a VF.
            Fact::Hardware(HardwareFact::Topology(_)) => {
                let pci = &cx.inventory.pci;
                let is_vf = |address| pci.is_virtual_function(address);
                self.end_those(|subject| subject.target.parse().is_ok_and(is_vf), cx);
            }
            _ => {}
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        match self.failing.get(subject) {
            Some((reporter, _)) if reporter.recoverable => {
                if cx.can_confirm(&FIRMWARE_FAULT, subject) {
                    self.raise(subject, cx);
                }
            }
            _ => cx.clear(&FIRMWARE_FAULT, subject),
        }
    }

    fn on_release(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        self.on_timer(subject, cx);
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let limit = config.span(CRITICAL_AFTER);
        let young = self.failing.values();
        young
            .filter(|(reporter, since)| is_fatal(reporter) && now.since(*since) < limit)
            .map(|(Reporter { device, name, .. }, _)| {
                let why = format!("reporter {name} has {limit} to recover before {ID} is critical");
                (device.clone(), why)
            })
            .collect()
    }
}
