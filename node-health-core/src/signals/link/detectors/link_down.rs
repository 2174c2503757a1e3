//! `LinkDown`: a link that should have carrier has none.

use node_health_api::Phase;

use crate::signals::{
    link::{Link, LinkChange, SENSOR},
    prelude::*,
    rdma::{RdmaFact, RdmaPort},
};

/// Long enough to outlast the bounces of link training. Our own choice.
const HOLD: Threshold = Threshold::span(ID, "hold", Span::secs(5));

/// The time to gain carrier after routine work; fast optics take tens of seconds. Our own choice.
pub const GRACE: Threshold = Threshold::span(ID, "grace", Span::secs(30));

const ID: &str = "LinkDown";

pub const LINK_DOWN: &AlertKind = &AlertKind {
    id: ID,
    condition: NETWORK_LINK_PROBLEM,
    sensor: SENSOR,
    thresholds: &[HOLD, GRACE],
    fires: "at once, when a watched link that had carrier, or is expected, has none; after \
            routine work it first has {grace} to gain it. A bond with an address counts as expected",
    clears: "carrier held for {hold}",
    advice: "Check the cable, the transceivers and the switch port; `ethtool` on the interface \
             may give the reason. If the message names the subnet manager, see `sminfo` instead. A \
             reboot will not help. If the port is meant to be unplugged, run `node-health alert \
             clear LinkDown --target IFACE`.",
    tenant_message: "A network link of this node is down.",
    survives_reboot: true,
    covered_by_redundancy: true,
};

/// It needs no fields: the inventory has the link's phase, and a timer runs for the hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkDown {}

impl Detector for LinkDown {
    fn kinds() -> &'static [&'static AlertKind] {
        &[LINK_DOWN]
    }

    /// The advice for an IPoIB link depends on the state of the port under it.
    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        if let Fact::Rdma(RdmaFact::RdmaPorts(_)) = fact {
            for subject in cx.subjects(LINK_DOWN) {
                if cx.inventory.links.phase(&subject) == Some(Phase::Down) {
                    cx.raise(LINK_DOWN, &subject, finding(&subject, cx));
                }
            }
        }
    }

    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {
        let subject = &change.subject;
        match change.phase {
            Phase::Up if change.before == Phase::Up && change.losses == 0 => {}
            Phase::Up if cx.alert(LINK_DOWN, &subject.target).is_some() => {
                cx.restart_timer(subject, cx.config.span(HOLD));
            }
            phase => {
                cx.set_timer(subject, None);
                if phase == Phase::Down {
                    cx.raise(LINK_DOWN, subject, finding(subject, cx));
                } else if phase == Phase::Up || phase.ends_alerts() {
                    cx.clear(LINK_DOWN, subject);
                }
            }
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        cx.clear(LINK_DOWN, subject);
    }

    /// A link that came back within the silence must not turn critical while its hold runs.
    fn on_silence_end(&mut self, cx: &mut Context<'_>) {
        for subject in cx.subjects(LINK_DOWN) {
            let is_back = cx.inventory.links.phase(&subject) == Some(Phase::Up);
            if is_back && !cx.is_critical(LINK_DOWN, &subject.target) {
                cx.clear(LINK_DOWN, &subject);
            }
        }
    }

    fn pending(&self, _: BootTime, config: &Config, inventory: &Inventory) -> Vec<Pending> {
        let (grace, links) = (config.span(GRACE), inventory.links.iter());
        let why = |name| format!("{name} has up to {grace} to gain carrier after routine work");
        let settling = links.filter(|(_, link)| link.phase == Phase::Settling);
        settling
            .map(|(subject, link)| (subject.target.clone(), why(&link.name)))
            .collect()
    }
}

fn finding(subject: &Subject, cx: &Context<'_>) -> Finding {
    let links = &cx.inventory.links;
    let mut ports = cx.inventory.pci.rdma.ports().iter();
    let has_signal = |link: &&Link| {
        let is_under = |port: &RdmaPort| port.link(links).is_some_and(|it| it.0 == subject);
        let has_signal = |port: &RdmaPort| port.pci == link.identity.pci && port.has_signal();
        link.is_admin_up() && ports.any(|port| has_signal(port) && is_under(port))
    };
    // IPoIB has carrier only once the subnet manager has let it join the broadcast group.
    match links.get(subject).filter(has_signal) {
        Some(link) => {
            let message = link.title()
                + " has no carrier, though its InfiniBand port has a signal; check the subnet manager";
            Finding::critical(Action::None, message)
        }
        None => Finding::critical(Action::Repair, message(subject, cx)),
    }
}

fn message(subject: &Subject, cx: &Context<'_>) -> String {
    const CHECK: &str = "check the cable, the transceiver and the switch port";
    let (links, target) = (&cx.inventory.links, &subject.target);
    if let Some(link) = links.get(subject) {
        return match link.is_admin_up() {
            true => link.title() + " has no carrier; " + CHECK,
            false => link.title() + " is set down; bring it up with `ip link set`",
        };
    }
    let count = cx.config.links.counts().find(|it| it.subject() == *subject);
    match count.and_then(|count| Some((links.tally(count)?.up, count.needed()))) {
        Some((up, needed)) => {
            format!("{up} links with {target} are up, of {needed} expected; {CHECK}")
        }
        None => format!("no link of the group {target} has carrier; {CHECK}"),
    }
}
