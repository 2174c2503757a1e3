//! `LinkDown`: a link that should have carrier has none.

use serde::{Deserialize, Serialize};

use super::{Context, Detector, Pending};
use crate::{
    alerts::{Action, AlertKind, Finding, Severity, Threshold},
    config::Config,
    ids::Subject,
    inventory::{Inventory, link::Phase, links::LinkChange},
    sensor::Sensor,
    time::{BootTime, Span},
};

/// Long enough to outlast the bounces of link training. Our own choice.
const HOLD: Threshold = Threshold::span(ID, "hold", Span::secs(5));

/// The time to gain carrier after routine work; fast optics take tens of seconds. Our own choice.
pub(crate) const GRACE: Threshold = Threshold::span(ID, "grace", Span::secs(30));

pub(crate) const ID: &str = "LinkDown";

pub(crate) static LINK_DOWN: AlertKind = AlertKind {
    id: ID,
    sensor: Sensor::Link,
    thresholds: &[HOLD, GRACE],
    fires: "at once, when a watched link that had carrier, or is expected, has none; after \
            routine work it first has {grace} to gain it",
    clears: "carrier held for {hold}",
    advice: "Check the cable, the transceivers and the switch port; `ethtool` on the interface \
             may give the reason. A reboot will not help. If the port is meant to be unplugged, \
             run `node-health alert clear LinkDown --target IFACE`.",
    tenant_message: "A network link of this node is down.",
    survives_reboot: true,
    covered_by_redundancy: true,
};

/// It needs no state of its own: the inventory has the phase, and a timer the hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkDown {}

impl Detector for LinkDown {
    const KINDS: &[&AlertKind] = &[&LINK_DOWN];

    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {
        let subject = &change.subject;
        match change.phase {
            Phase::Up if change.before == Phase::Up && change.losses == 0 => {}
            Phase::Up if cx.shows(&LINK_DOWN, &subject.target) => {
                cx.wake_at(subject, Some(cx.now.boot + cx.config.span(HOLD)));
            }
            phase => {
                cx.wake_at(subject, None);
                if phase == Phase::Down {
                    let finding =
                        Finding::new(Severity::Critical, Action::Repair, message(subject, cx));
                    cx.raise(&LINK_DOWN, subject, finding);
                } else if phase == Phase::Up || phase.ends_alerts() {
                    cx.clear(&LINK_DOWN, subject);
                }
            }
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        cx.clear(&LINK_DOWN, subject);
    }

    fn on_silence_end(&mut self, cx: &mut Context<'_>) {
        for subject in cx.subjects(&LINK_DOWN) {
            let is_back = cx.inventory.links.phase(&subject) == Some(Phase::Up);
            if is_back && !cx.is_critical(&LINK_DOWN, &subject.target) {
                cx.clear(&LINK_DOWN, &subject);
            }
        }
    }

    fn pending(&self, _: BootTime, config: &Config, inventory: &Inventory) -> Vec<Pending> {
        let settling = inventory
            .links
            .iter()
            .filter(|(_, link)| link.phase == Phase::Settling);
        let grace = config.span(GRACE);
        settling
            .map(|(subject, link)| {
                let why = format!(
                    "{} has up to {grace} to gain carrier after routine work",
                    link.name
                );
                (subject.target.clone(), why)
            })
            .collect()
    }
}

fn message(subject: &Subject, cx: &Context<'_>) -> String {
    const CHECK: &str = "check the cable, the transceiver and the switch port";
    let links = &cx.inventory.links;
    if let Some(link) = links.get(subject) {
        return match link.admin_up {
            true => [&link.title(), " has no carrier; ", CHECK].concat(),
            false => format!(
                "{} is set down; bring it up with `ip link set`",
                link.title()
            ),
        };
    }
    let mut counts = cx
        .config
        .links
        .expected
        .iter()
        .filter(|count| count.subject() == *subject);
    match counts.find_map(|count| Some((count.needed(), links.tally(count)?))) {
        Some((needed, tally)) => {
            format!(
                "{} links with {} are up, of {needed} expected; {CHECK}",
                tally.up, subject.target
            )
        }
        None => format!(
            "no link of the group {} has carrier; {CHECK}",
            subject.target
        ),
    }
}
