//! What is known of a link's cable: the switch port at its other end, and why it has no carrier.

use std::{borrow::Cow, sync::Arc};

use node_health_api::{Neighbor, Phase};

use super::{Link, LinkContext, Links};
use crate::{
    model::{Span, Subject},
    signals::{
        link::{LinkAddress, LinkClass, LinkDetails, Port, PortInterest},
        lldp::LldpFact,
    },
};

/// The most links that are listened to and polled. The LLDP filter has room for them and their masters.
const MAX_PORTS: usize = 256;

/// Switches announce themselves every 30 s by default.
const FORGET_AFTER: Span = Span::mins(10);

impl Links {
    /// The alerts whose fault may lie in the cable or the switch, and that so name the switch port.
    pub(crate) const CABLE_FAULTS: [&str; 7] = [
        "LinkDown",
        "LinkFlapping",
        "LinkSpeedDegraded",
        "LinkErrors",
        "RdmaPortDown",
        "RdmaLinkErrors",
        "RdmaRateDegraded",
    ];

    /// It has a timer for each link that has carrier again, and has yet to hear its neighbor.
    pub(crate) const NEIGHBOR_TIMER_OWNER: &str = "neighbors";

    pub(crate) fn on_lldp(&mut self, fact: &LldpFact, cx: &mut LinkContext<'_>) {
        let LldpFact::Heard {
            index, neighbor, ..
        } = fact;
        if let Some(subject) = self.subjects.get(&LinkAddress::here(*index))
            && let Some(link) = self.links.get_mut(subject)
        {
            cx.timers.set(Self::NEIGHBOR_TIMER_OWNER, subject, None);
            link.set_neighbor(Some(neighbor), cx);
        }
    }

    /// Call it when a link has gained carrier.
    pub(super) fn await_neighbor(&mut self, subject: &Subject, cx: &mut LinkContext<'_>) {
        let Some(link) = self
            .links
            .get_mut(subject)
            .filter(|it| it.neighbor.is_some())
        else {
            return;
        };
        let due = Some(cx.now + FORGET_AFTER);
        cx.timers.set(Self::NEIGHBOR_TIMER_OWNER, subject, due);
        // The sensor reports the same neighbor again only after a request.
        if !std::mem::replace(&mut link.replugged, true) {
            self.request_ports(cx);
        }
    }

    /// A link that is down or in a pod cannot hear its neighbor, and so keeps it.
    pub(crate) fn on_neighbor_timer(&mut self, subject: &Subject, cx: &mut LinkContext<'_>) {
        let could_hear = |link: &&mut Link| link.phase == Phase::Up && !link.is_in_pod();
        if let Some(link) = self.links.get_mut(subject).filter(could_hear) {
            link.set_neighbor(None, cx);
        }
    }

    pub(super) fn take_reasons(&mut self, details: &LinkDetails, cx: &mut LinkContext<'_>) {
        for (subject, link) in &mut self.links {
            let mut reasons = details.reasons.iter();
            let own = reasons.find(|(index, _)| link.address() == Some(LinkAddress::here(*index)));
            let reason = own.map(|(_, reason)| reason);
            if link.reason.as_ref() != reason {
                link.reason = reason.cloned();
                cx.step.evidence_for.push(subject.target.clone());
                cx.alerts.invalidate();
            }
        }
    }

    /// Hardware comes first, in case there are too many.
    pub(super) fn port_interest(&self, cx: &mut LinkContext<'_>) -> PortInterest {
        let classes = [
            LinkClass::Physical,
            LinkClass::VirtualFunction,
            LinkClass::Virtual,
        ];
        let of_class = |class| {
            self.links
                .values()
                .filter(move |it| it.identity.class == class)
        };
        let mut ports = classes.into_iter().flat_map(of_class).filter_map(|link| {
            let (name, master) = (link.name.clone(), link.master);
            Some((
                link.address().filter(|at| at.is_here())?.index,
                Port { name, master },
            ))
        });
        let interest = PortInterest(ports.by_ref().take(MAX_PORTS).collect());
        // Many virtual links are no loss, since they have no cable.
        let is_hardware = |index| {
            self.at(LinkAddress::here(index))
                .is_some_and(|it| it.1.identity.pci.is_some())
        };
        if ports.next().is_some_and(|(index, _)| is_hardware(index)) {
            cx.step.overflows.push("links with LLDP and error counters");
        }
        interest
    }

    pub(super) fn request_ports(&self, cx: &mut LinkContext<'_>) {
        let interest = self.port_interest(cx);
        cx.step.requests.push(Arc::new(interest));
    }

    /// The link of an alert's subject. An RDMA port has a part of its own, so there it is the device's only link.
    pub fn cabled(&self, subject: &Subject) -> Option<&Link> {
        self.get(subject).or_else(|| {
            let mut ports = self.ports(&subject.target);
            ports
                .next()
                .filter(|_| ports.next().is_none())
                .map(|it| it.1)
        })
    }
}

impl Link {
    fn set_neighbor(&mut self, neighbor: Option<&Arc<Neighbor>>, cx: &mut LinkContext<'_>) {
        self.replugged = false;
        if self.neighbor.as_ref() != neighbor {
            self.neighbor = neighbor.cloned();
            cx.alerts.invalidate();
            cx.step.changed = true;
        }
    }

    /// Puts the switch port and the driver's reason before the advice that ends `message`.
    pub fn locate<'a>(&self, message: &'a str) -> Cow<'a, str> {
        let is_up = self.phase == Phase::Up;
        let reason = self.reason.as_ref().filter(|_| !is_up);
        if self.neighbor.is_none() && reason.is_none() {
            return message.into();
        }
        let tense = if is_up { "is" } else { "was" };
        let place = self
            .neighbor
            .as_ref()
            .map(|it| format!("; it {tense} on {it}"));
        let reason = reason.map(|it| format!("; the driver says: {it}"));
        let (what, advice) = message.split_at(message.find("; ").unwrap_or(message.len()));
        [
            what,
            &place.unwrap_or_default(),
            &reason.unwrap_or_default(),
            advice,
        ]
        .concat()
        .into()
    }
}
