//! `LinkSpeedDegraded`: a link trained to less than config expects.

use crate::signals::{
    link::{LinkChange, SENSOR},
    prelude::*,
};

const LINK_SPEED_DEGRADED: &AlertKind = &AlertKind {
    id: "LinkSpeedDegraded",
    condition: NETWORK_LINK_PROBLEM,
    sensor: SENSOR,
    thresholds: &[],
    fires: "when a link runs below the `speed` of its entry in `links.expected`",
    clears: "the expected speed",
    advice: "Compare the advertised modes that `ethtool` shows with the switch port's, and check \
             that the cable and transceivers are rated for the speed.",
    tenant_message: "A network link of this node is slow.",
    survives_reboot: true,
    covered_by_redundancy: true,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkSpeed {}

impl LinkSpeed {
    fn judge(subject: &Subject, cx: &mut Context<'_>) {
        let (links, entries) = (&cx.inventory.links, cx.config.links.expected.iter());
        let entries = entries.filter(|entry| entry.speed.is_some());
        let link = links.get(subject).filter(|link| !link.phase.ends_alerts());
        let wanted =
            link.and_then(|link| entries.filter(|e| e.covers(link)).map(|e| e.speed).max()?);
        match (link, wanted, link.and_then(|link| link.speed)) {
            (Some(link), Some(wanted), Some(speed)) if speed < wanted => {
                let message = format!(
                    "{} runs at {speed}, not {wanted}; check the cable and the switch port's settings",
                    link.title()
                );
                let finding = Finding::warning(Action::Repair, message);
                cx.raise(LINK_SPEED_DEGRADED, subject, finding);
            }
            // A speed that cannot be read, as without carrier, proves nothing either way.
            (_, Some(_), None) => {}
            _ => cx.clear(LINK_SPEED_DEGRADED, subject),
        }
    }
}

impl Detector for LinkSpeed {
    fn kinds() -> &'static [&'static AlertKind] {
        &[LINK_SPEED_DEGRADED]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        let is_new_config = matches!(fact, Fact::Started { .. } | Fact::Config(_));
        if is_new_config && !cx.config.links.expects_speeds() {
            cx.set_findings(LINK_SPEED_DEGRADED, Vec::new());
        }
    }

    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {
        // Most nodes expect no speed, and this runs at each carrier change.
        if cx.config.links.expects_speeds() {
            Self::judge(&change.subject, cx);
        }
    }

    fn on_operator_clear(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        Self::judge(subject, cx);
    }
}
