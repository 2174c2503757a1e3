//! `PCIeDeviceUnresponsive`: the kernel still lists a device that has fallen off the bus.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Context, Detector, Pending};
use crate::{
    alerts::{Action, AlertKind, Finding, Severity, Threshold},
    config::Config,
    facts::{
        Fact,
        hardware::{HardwareFact, PciAnswer, PciState},
    },
    ids::{PciAddress, Subject},
    inventory::{Inventory, pci::Stake},
    sensor::Sensor,
    time::{BootTime, Span},
};

/// A device reads all ones during a reset too, for a second or two. Our own choice.
const CONFIRM: Threshold = Threshold::span(ID, "confirm", Span::secs(5));

const ID: &str = "PCIeDeviceUnresponsive";

pub(super) static UNRESPONSIVE: AlertKind = AlertKind {
    id: ID,
    sensor: Sensor::Topology,
    thresholds: &[CONFIRM],
    fires: "when a listed device's config space has read all ones for {confirm}",
    clears: "an answer from it",
    advice: "Reboot, with a power cycle if you can. If the device falls off again, check its \
             power cables and its cooling, and reseat or replace it.",
    tenant_message: "A device of this node does not respond.",
    survives_reboot: true,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PcieUnresponsive {
    /// Since when. It holds the topmost of each silent branch, from one reading.
    silent: BTreeMap<PciAddress, BootTime>,
    /// Those of them whose alert is older than this boot.
    inherited: BTreeSet<PciAddress>,
}

impl PcieUnresponsive {
    fn on_answers(&mut self, answers: &[PciAnswer], cx: &mut Context<'_>) {
        let pci = &cx.inventory.pci;
        let those = |state| {
            answers
                .iter()
                .filter(move |a| a.state == state)
                .map(|a| a.address)
        };
        let silent: BTreeSet<_> = those(PciState::Silent).collect();
        let is_topmost = |at: &PciAddress| !pci.ancestors(*at).any(|above| silent.contains(&above));
        let asleep: BTreeSet<_> = those(PciState::Asleep)
            .flat_map(|at| pci.lineage(at))
            .collect();

        let before = std::mem::take(&mut self.silent);
        for address in silent.iter().copied().filter(is_topmost) {
            let since = before.get(&address).copied();
            if since.is_none()
                && cx
                    .finding(&UNRESPONSIVE, &Subject::whole(address))
                    .is_some()
            {
                self.inherited.insert(address);
            }
            self.silent.insert(address, since.unwrap_or(cx.now.boot));
            self.judge(address, cx);
        }
        for subject in cx.subjects(&UNRESPONSIVE) {
            let Ok(address) = subject.target.parse() else {
                continue;
            };
            // Sleep proves nothing, unless a new boot has found the device and put it to sleep.
            let in_doubt = asleep.contains(&address) && before.contains_key(&address);
            // A bridge's alert speaks for the device only once it stands.
            let spoken_for = pci.ancestors(address).any(|above| stands(above, cx));
            if spoken_for || !silent.contains(&address) && !in_doubt {
                cx.about(&subject.target);
                cx.clear(&UNRESPONSIVE, &subject);
            } else if let Some(since) = before.get(&address) {
                self.silent.insert(address, *since);
            }
        }
        self.inherited.retain(|at| self.silent.contains_key(at));
    }

    fn judge(&self, address: PciAddress, cx: &mut Context<'_>) {
        let (pci, subject) = (&cx.inventory.pci, Subject::whole(address));
        let (Some(since), Some(stake)) = (self.silent.get(&address), pci.stake(address)) else {
            return;
        };
        cx.about(&subject.target);
        let due = *since + cx.config.span(CONFIRM);
        if cx.now.boot < due && !stands(address, cx) {
            return cx.wake_at(&subject, Some(due));
        }
        // To recommend a reboot again would have the node rebooted for ever.
        let (action, advice) = match self.inherited.contains(&address) {
            true => (
                Action::Repair,
                "a reboot did not help, so reseat or replace it",
            ),
            false => (
                Action::Reboot,
                "reboot, and if it falls off again reseat or replace it",
            ),
        };
        let severity = match stake {
            Stake::Nothing => Severity::Warning,
            Stake::Drive | Stake::Essential => Severity::Critical,
        };
        let title = pci.title(address);
        let message =
            format!("{title} has fallen off the bus: its config space reads all ones; {advice}");
        cx.raise(
            &UNRESPONSIVE,
            &subject,
            Finding::new(severity, action, message),
        );
        for below in cx.subjects(&UNRESPONSIVE) {
            let is_below = |at| pci.ancestors(at).any(|above| above == address);
            if below.target.parse().is_ok_and(is_below) {
                cx.clear(&UNRESPONSIVE, &below);
            }
        }
    }
}

fn stands(address: PciAddress, cx: &Context<'_>) -> bool {
    cx.finding(&UNRESPONSIVE, &Subject::whole(address))
        .is_some()
}

impl Detector for PcieUnresponsive {
    const KINDS: &[&AlertKind] = &[&UNRESPONSIVE];

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match fact {
            Fact::Hardware(HardwareFact::PciAnswers(answers)) => self.on_answers(answers, cx),
            // From here on, a device that is gone is a matter for `PCIeDeviceMissing`.
            Fact::Hardware(HardwareFact::Topology(_)) => {
                for (device, _) in cx.inventory.pci.vanished() {
                    self.silent.remove(&device.address);
                    cx.clear(&UNRESPONSIVE, &Subject::whole(device.address));
                }
            }
            _ => {}
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        if let Ok(address) = subject.target.parse()
            && self.silent.contains_key(&address)
            && cx.can_confirm(&UNRESPONSIVE, subject)
        {
            self.judge(address, cx);
        }
    }

    fn on_release(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        self.on_timer(subject, cx);
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let confirm = config.span(CONFIRM);
        let young = self
            .silent
            .iter()
            .filter(|(_, at)| now.since(**at) < confirm);
        let why = format!("it reads all ones, as in a reset; {confirm} of that make {ID}");
        young.map(|(at, _)| ((*at).into(), why.clone())).collect()
    }
}
