//! What the link sensor reports, and what the engine asks of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use node_health_api::PciAddress;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{CARRIER_SENSOR, SENSOR, Speed};
use crate::model::{BootTime, FactSummary, LinkPattern, Request, SignalFact};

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

    pub const fn is_here(self) -> bool {
        self.namespace.is_none()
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

/// What kind of link it is, and on which device. Only a survey has this, since it is read from sysfs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkIdentity {
    pub class: LinkClass,
    /// For a virtual link, its kind, such as `veth`.
    pub driver: Option<SmolStr>,
    pub pci: Option<PciAddress>,
    /// Tells apart the ports of one PCI function. Empty for the first.
    pub port: SmolStr,
    /// The permanent hardware address, which tells a card from another in the same slot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mac: Option<SmolStr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub altnames: Vec<SmolStr>,
}

impl LinkIdentity {
    /// A link that is on no PCI function, and of which nothing else is known.
    pub fn new(class: LinkClass, driver: Option<SmolStr>) -> Self {
        Self {
            class,
            driver,
            pci: None,
            port: SmolStr::default(),
            mac: None,
            altnames: Vec::new(),
        }
    }

    /// Whether the pattern matches the link's name, an alternative name or its PCI address.
    pub fn is_named(&self, name: &str, pattern: &LinkPattern) -> bool {
        pattern.matches(name, self.pci) || pattern.is_one_of(&self.altnames)
    }

    /// Whether the two cannot be the same port. A port may get another driver, so the address decides.
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        match (&self.mac, &other.mac) {
            (Some(own), Some(other)) => own != other,
            _ => self.class != other.class || self.pci.is_none() && self.driver != other.driver,
        }
    }

    /// A VF's link health is its PF's, so only its own name or address selects it, and no glob.
    pub fn is_selected(&self, name: &str, pattern: &LinkPattern) -> bool {
        !(pattern.is_glob() && self.class == LinkClass::VirtualFunction)
            && self.is_named(name, pattern)
    }
}

/// A NIC whose interfaces are all in other namespaces, and its driver.
pub type NicInPod = (PciAddress, Option<SmolStr>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkDescription {
    pub state: LinkState,
    pub identity: LinkIdentity,
    pub speed: Option<Speed>,
}

/// The present state of every link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkSurvey {
    /// An event from after this time is newer than the survey.
    pub begun: BootTime,
    pub links: Vec<LinkDescription>,
    /// The watched links that were moved into pods, and are still there.
    pub away: Vec<LinkState>,
    #[serde(rename = "lent")]
    pub in_pods: Vec<NicInPod>,
}

impl LinkSurvey {
    /// What it found of one target.
    fn describe(&self, target: &str) -> String {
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

/// What the kernel sends no event for, so that the sensor polls it. Links are given by their index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkDetails {
    /// The links that show carrier, though their driver has detached the device.
    pub detached: BTreeSet<u32>,
    /// The bonds that are up without carrier, and have an address on them or on a link above them.
    pub addressed: BTreeSet<u32>,
    /// The 802.3ad bonds, each with those of its members that have carrier.
    pub lacp: Vec<(u32, Vec<LacpMember>)>,
    /// Why a link has no carrier, for those whose driver tells.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<(u32, SmolStr)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<(u32, ErrorCounts)>,
}

/// A driver's totals of what a link has received. `None` is a count that cannot be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorCounts {
    /// Frames with a wrong checksum.
    pub crc: Option<u64>,
    /// Blocks that forward error correction could not repair.
    pub fec: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LacpMember {
    pub name: SmolStr,
    /// The id of its aggregator; `None` if it has no LACP partner.
    pub aggregator: Option<u16>,
}

impl LinkDetails {
    fn describe(&self) -> String {
        let members = self.lacp.iter().flat_map(|(_, members)| members);
        let members = members.map(|LacpMember { name, aggregator }| match aggregator {
            Some(id) => format!("; {name} is in aggregator {id}"),
            None => format!("; {name} has no LACP partner"),
        });
        let (detached, addressed) = (self.detached.len(), self.addressed.len());
        let reasons = self
            .reasons
            .iter()
            .map(|(index, why)| format!("; link {index}: {why}"));
        let errors = self.errors.iter().filter_map(|(index, counts)| {
            let [crc, fec] = [counts.crc, counts.fec].map(Option::unwrap_or_default);
            (crc > 0 || fec > 0)
                .then(|| format!("; link {index} has {crc} CRC and {fec} FEC errors"))
        });
        let members: String = members.chain(reasons).chain(errors).collect();
        format!(
            "{detached} links detached, {addressed} bonds with an address and no carrier{members}"
        )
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
        /// If this differs from the known MTU, a change is under way, which some drivers carry out in a worker.
        mtu: u32,
        /// A user's process was running, so this may be a side effect of its command, such as an
        /// MTU change. The edge is then only shown, and the netlink message after it is judged.
        commanded: bool,
    },
    Gone {
        address: LinkAddress,
        name: SmolStr,
        moved_to: Option<LinkAddress>,
    },
    Survey(Arc<LinkSurvey>),
    /// A setting was changed through ethtool, such as the number of channels.
    Tuned {
        address: LinkAddress,
        name: SmolStr,
    },
    Details(Arc<LinkDetails>),
}

impl SignalFact for LinkFact {
    fn items(&self) -> usize {
        match self {
            Self::Survey(survey) => survey.links.len(),
            Self::Details(details) => details.lacp.len() + details.errors.len() / 8,
            _ => 0,
        }
    }

    fn excerpt(&self, target: &str) -> Option<String> {
        match self {
            Self::Survey(survey) => Some(survey.describe(target)),
            _ => None,
        }
    }

    fn comes_in_storms(&self) -> bool {
        matches!(self, Self::State(_) | Self::Edge { .. } | Self::Gone { .. })
    }

    fn summary(&self) -> FactSummary {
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
                FactSummary::event(SENSOR, failure, text).on(link.name.clone())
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
                FactSummary::event(CARRIER_SENSOR, !carrier, text).on(name.clone())
            }
            Self::Gone { name, moved_to, .. } => {
                let text = if moved_to.is_some() {
                    "moved to another namespace"
                } else {
                    "removed"
                };
                FactSummary::event(SENSOR, false, text.into()).on(name.clone())
            }
            Self::Tuned { name, .. } => {
                FactSummary::event(SENSOR, false, "tuned through ethtool".into()).on(name.clone())
            }
            Self::Details(details) => FactSummary::reading(SENSOR.name, details.describe()),
            Self::Survey(survey) => FactSummary::reading(
                SENSOR.name,
                format!("surveyed {} links", survey.links.len()),
            ),
        }
    }
}

/// Which virtual links the sensor should report, besides all hardware. It also asks for a survey.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkInterest {
    /// The watched links.
    pub addresses: BTreeSet<LinkAddress>,
    /// The beginnings of names to report. A whole name ends in NUL.
    pub prefixes: BTreeSet<SmolStr>,
    pub kinds: BTreeSet<SmolStr>,
    /// Whether config expects a speed. Speed changes bring no event, so it must be polled.
    pub speeds: bool,
    /// Whether config has a name that no link has. A link may take it as an alternative name, of
    /// which the probe sends no event, so the survey must be repeated.
    pub unmatched_names: bool,
}

/// The links whose [`LinkDetails`] the sensor should poll, by their index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DetailsInterest {
    pub hardware: Vec<u32>,
    pub bonds: Vec<u32>,
    /// For their error counters and their reasons.
    pub ports: Vec<u32>,
    /// False while config switches `LinkErrors` off.
    pub counts_errors: bool,
}

/// The watched links that may have a cable, by their index, for the LLDP sensor.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortInterest(pub BTreeMap<u32, Port>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: SmolStr,
    /// The index of the bond or bridge above it.
    pub master: Option<u32>,
}

impl Request for PortInterest {}

impl Request for DetailsInterest {}

impl Request for LinkInterest {}

impl LinkInterest {
    /// The indexes of the watched links that are not in pods.
    pub fn indexes_here(&self) -> BTreeSet<u32> {
        let here = self.addresses.iter().filter(|at| at.is_here());
        here.map(|address| address.index).collect()
    }

    /// The same test that the link probe makes in the kernel.
    pub fn covers(&self, address: LinkAddress, name: &str, kind: Option<&str>) -> bool {
        let name = format!("{name}\0");
        self.addresses.contains(&address)
            || address.is_here()
                && (kind.is_none_or(|kind| self.kinds.contains(kind))
                    || self
                        .prefixes
                        .iter()
                        .any(|prefix| name.starts_with(prefix.as_str())))
    }
}
