//! `LinkMissing`: a link that config expects does not exist.
//!
//! Other links may come and go, since clouds detach NICs routinely.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Context, Detector};
use crate::{
    alerts::{Action, AlertKind, Finding, Severity, Threshold},
    facts::{Fact, link::LinkFact},
    ids::Subject,
    sensor::Sensor,
    time::{BootTime, Span},
};

/// Drivers that an operator's DaemonSet builds and loads take minutes. Our own choice.
const CRITICAL_AFTER: Threshold = Threshold::span(ID, "criticalAfter", Span::mins(10));

const ID: &str = "LinkMissing";

static LINK_MISSING: AlertKind = AlertKind {
    id: ID,
    sensor: Sensor::Link,
    thresholds: &[CRITICAL_AFTER],
    fires: "when a link of `links.expected` is absent; critical after {criticalAfter}",
    clears: "its return",
    advice: "See whether `lspci -k` lists the NIC with a driver, and what `dmesg` says of it. If \
             the interface was renamed or the node has other hardware, correct `links.expected`.",
    tenant_message: "A network interface of this node is missing.",
    survives_reboot: true,
    covered_by_redundancy: true,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LinkMissing {
    /// At most one for each entry of `links.expected`.
    #[serde(with = "crate::pairs")]
    since: BTreeMap<Subject, BootTime>,
}

impl LinkMissing {
    fn judge(&mut self, cx: &mut Context<'_>) {
        let mut missing = BTreeMap::new();
        for expected in &cx.config.links.expected {
            let Some(tally) = cx.inventory.links.tally(expected) else {
                return;
            };
            let (present, needed) = (tally.present, expected.needed());
            if present >= needed {
                continue;
            }
            let subject = expected.subject();
            let since = self.since.get(&subject).copied().unwrap_or(cx.now.boot);
            let deadline = since + cx.config.span(CRITICAL_AFTER);
            let was = cx
                .finding(&LINK_MISSING, &subject)
                .map(|finding| finding.severity);
            let late = cx.now.boot >= deadline;
            let severity = if late {
                Severity::Critical
            } else {
                was.unwrap_or(Severity::Warning)
            };
            let what = match expected.is_single() {
                true => format!("the expected link {expected} does not exist"),
                false => format!("{present} links with {expected} exist, of {needed} expected"),
            };
            let message =
                format!("{what}; check that the NIC is on the bus and its driver is loaded");
            cx.raise(
                &LINK_MISSING,
                &subject,
                Finding::new(severity, Action::Repair, message),
            );
            cx.about(&subject.target);
            cx.wake_at(&subject, (!late).then_some(deadline));
            missing.insert(subject, since);
        }
        for subject in cx
            .subjects(&LINK_MISSING)
            .iter()
            .filter(|id| !missing.contains_key(id))
        {
            cx.clear(&LINK_MISSING, subject);
            cx.wake_at(subject, None);
        }
        self.since = missing;
    }
}

impl Detector for LinkMissing {
    const KINDS: &[&AlertKind] = &[&LINK_MISSING];

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        if let Fact::Link(LinkFact::Survey(_)) | Fact::Config(_) = fact {
            self.judge(cx);
        }
    }

    fn on_timer(&mut self, _: &Subject, cx: &mut Context<'_>) {
        self.judge(cx);
    }

    fn on_release(&mut self, _: &str, _: &Subject, cx: &mut Context<'_>) {
        self.judge(cx);
    }
}
