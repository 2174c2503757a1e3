//! What the link sensor reports, and what the engine asks of it.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Summary;
use crate::{config::links::Speed, ids::PciAddress, sensor::Sensor, time::BootTime};

/// Where the kernel keeps an interface. It changes with a move or a driver reload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LinkAddress {
    /// The id of a pod's network namespace, or `None` for the node's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<i32>,
    pub index: u32,
}

impl LinkAddress {
    pub const fn here(index: u32) -> Self {
        Self {
            namespace: None,
            index,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LinkState {
    pub address: LinkAddress,
    pub name: SmolStr,
    pub admin_up: bool,
    pub carrier: bool,
    pub mtu: u32,
    /// The index of the bond or bridge above it.
    pub master: Option<u32>,
    /// The kernel's count, since the interface was made.
    pub carrier_losses: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LinkClass {
    Physical,
    VirtualFunction,
    Bond,
    Virtual,
}

/// What takes a look at sysfs to learn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkIdentity {
    pub class: LinkClass,
    /// For a virtual link, its kind, such as `veth`.
    pub driver: Option<SmolStr>,
    pub pci: Option<PciAddress>,
    /// Tells apart the ports of one PCI function. Empty for the first.
    pub port: SmolStr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkDescription {
    pub state: LinkState,
    pub identity: LinkIdentity,
    pub speed: Option<Speed>,
}

/// The present state of every link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkSurvey {
    /// Events from after this time know better than the survey.
    pub begun: BootTime,
    pub links: Vec<LinkDescription>,
    /// The followed links that are still where they were, in pods.
    pub away: Vec<LinkState>,
    /// NICs whose interfaces are all in other namespaces, with their drivers.
    pub lent: Vec<(PciAddress, Option<SmolStr>)>,
}

impl LinkSurvey {
    /// What it found of one target.
    pub fn describe(&self, target: &str) -> String {
        let pci = target.parse().ok();
        let is_target = |link: &&LinkDescription| {
            link.state.name == target || pci.is_some() && link.identity.pci == pci
        };
        let Some(link) = self.links.iter().find(is_target) else {
            return format!("survey: {} links, none named {target}", self.links.len());
        };
        let state = LinkFact::State(link.state.clone()).summary().text;
        let speed = link
            .speed
            .map(|speed| format!(", speed {speed}"))
            .unwrap_or_default();
        format!("survey: {}: {state}{speed}", link.state.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum LinkFact {
    /// A netlink message. One may stand for many carrier changes.
    State(LinkState),
    /// One carrier change, as the driver makes it.
    Edge {
        address: LinkAddress,
        name: SmolStr,
        carrier: bool,
        carrier_losses: u32,
        /// If it is new, an MTU change is under way, which some drivers carry out in a worker.
        mtu: u32,
        /// It may be the side effect of a command, such as an MTU change, that netlink has yet to
        /// tell of. So it is shown, but judged only from the message that follows.
        commanded: bool,
    },
    Gone {
        address: LinkAddress,
        name: SmolStr,
        moved_to: Option<LinkAddress>,
    },
    Survey(Arc<LinkSurvey>),
}

impl LinkFact {
    pub(super) fn summary(&self) -> Summary {
        let word = |up: bool| if up { "up" } else { "down" };
        let place = |address: &LinkAddress| match address.namespace {
            Some(id) => format!(", in namespace {id}"),
            None => String::new(),
        };
        match self {
            Self::State(link) => {
                let text = format!(
                    "carrier {}, admin {}, mtu {}, losses {}{}",
                    word(link.carrier),
                    word(link.admin_up),
                    link.mtu,
                    link.carrier_losses,
                    place(&link.address),
                );
                let failure = link.admin_up && !link.carrier;
                Summary::event(Sensor::Link, failure, text).on(link.name.clone())
            }
            Self::Edge {
                address,
                name,
                carrier,
                carrier_losses,
                ..
            } => {
                let (edge, place) = (word(*carrier), place(address));
                let text = format!("edge {edge}, losses {carrier_losses}{place}");
                Summary::event(Sensor::Carrier, !carrier, text).on(name.clone())
            }
            Self::Gone { name, moved_to, .. } => {
                let text = if moved_to.is_some() {
                    "moved to another namespace"
                } else {
                    "removed"
                };
                Summary::event(Sensor::Link, false, text.into()).on(name.clone())
            }
            Self::Survey(survey) => Summary::reading(
                Sensor::Link,
                format!("surveyed {} links", survey.links.len()),
            ),
        }
    }
}

/// Which virtual links the engine wants to hear of. It always wants to hear of hardware.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkInterest {
    /// The watched links.
    pub addresses: BTreeSet<LinkAddress>,
    /// Starts of names, where a name ends in NUL.
    pub prefixes: BTreeSet<SmolStr>,
    pub kinds: BTreeSet<SmolStr>,
    /// Whether config expects a speed. Speed changes bring no event, so it must be polled.
    pub speeds: bool,
}

impl LinkInterest {
    /// Of the watched links that are not in pods.
    pub fn indexes_here(&self) -> BTreeSet<u32> {
        let here = self.addresses.iter().filter(|at| at.namespace.is_none());
        here.map(|address| address.index).collect()
    }

    /// The same test that the link probe makes in the kernel.
    pub fn covers(&self, address: LinkAddress, name: &str, kind: Option<&str>) -> bool {
        let name = format!("{name}\0");
        self.addresses.contains(&address)
            || address.namespace.is_none()
                && (kind.is_none_or(|kind| self.kinds.contains(kind))
                    || self
                        .prefixes
                        .iter()
                        .any(|prefix| name.starts_with(prefix.as_str())))
    }
}
