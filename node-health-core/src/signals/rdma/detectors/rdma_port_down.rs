//! `RdmaPortDown`: an RDMA port that was Active, or is expected to be, is not.
//!
//! Where the port shares its cable with a watched link, `LinkDown` is the one alert for both.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use node_health_api::{PciAddress, Phase};

use crate::signals::{
    link::{Link, LinkChange},
    prelude::*,
    rdma::{PORTS, RdmaFact, RdmaPort, SENSOR, inventory::is_for_the_node},
    topology::TopologyFact,
};

/// As for `LinkDown`. Our own choice, as are the others here.
const HOLD: Threshold = Threshold::span(ID, "hold", Span::secs(5));

/// After a boot or a driver reload, a port must train and then wait for the subnet manager.
const GRACE: Threshold = Threshold::span(ID, "grace", Span::mins(2));

/// How far apart a port and its interface may report one change. Each can be a second late.
const LAG: Span = Span::secs(3);

/// A subnet manager sweeps its fabric every few seconds, and at once when a port comes up.
const INIT_FOR: Threshold = Threshold::span(ID, "initFor", Span::secs(60));

const ID: &str = "RdmaPortDown";

pub const RDMA_PORT_DOWN: &AlertKind = &AlertKind {
    id: ID,
    condition: NETWORK_LINK_PROBLEM,
    sensor: SENSOR,
    thresholds: &[HOLD, GRACE, INIT_FOR],
    fires: "when an RDMA port leaves Active, or an expected one is not Active, and no LinkDown says \
            so; after a boot or a driver reload it first has {grace} to become Active. Any port that \
            waits {initFor} for the subnet manager gets a warning",
    clears: "Active held for {hold}",
    advice: "See `ibstat` or `rdma link`. A port in Polling or Disabled has no signal: check the \
             cable and the switch port. One in INIT waits for the subnet manager. If the port is \
             meant to be unplugged, run `node-health alert clear RdmaPortDown --target TARGET`.",
    tenant_message: "An RDMA port of this node is down.",
    survives_reboot: true,
    covered_by_redundancy: true,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RdmaPortDown {
    /// The ports that have been Active. Others are unused, not broken.
    used: BTreeSet<Subject>,
    #[serde(with = "crate::model::pairs")]
    present: BTreeMap<Subject, RdmaPort>,
    /// The used ports that are down, each with the earliest time for its alert.
    #[serde(with = "crate::model::pairs")]
    down: BTreeMap<Subject, BootTime>,
    /// The same for the other ports that are down, in case config expects them.
    #[serde(with = "crate::model::pairs")]
    unused: BTreeMap<Subject, BootTime>,
    /// The ports that have a signal and are not Active, each with since when.
    #[serde(with = "crate::model::pairs")]
    initializing: BTreeMap<Subject, BootTime>,
    /// Whether the ports have been listed in this boot.
    listed: bool,
}

fn finding(port: &RdmaPort, severity: Severity) -> Finding {
    // Nothing that is done to this node helps a port that waits for the subnet manager.
    let (action, advice) = match port.has_signal() {
        true => (Action::None, "it has a signal, so check the subnet manager"),
        false => (
            Action::Repair,
            "check the cable, the transceiver and the switch port",
        ),
    };
    let (title, state, physical) = (port.title(), &port.state, &port.physical);
    let message = format!("{title} is {state} ({physical}), not ACTIVE; {advice}");
    Finding::new(severity, action, message)
}

/// For a port that is gone from sysfs. Unloading a driver does not repair a cable, so the alert ends
/// only once the adapter is removed or passed to a guest.
fn end_if_removed(subject: &Subject, cx: &mut Context<'_>) {
    let address = subject.target.parse().ok();
    if !address.is_some_and(|address| is_for_the_node(address, cx.inventory)) {
        cx.clear(RDMA_PORT_DOWN, subject);
    }
}

impl RdmaPortDown {
    fn on_ports(&mut self, count: usize, cx: &mut Context<'_>) {
        if count > PORTS.max {
            cx.drop_at(PORTS);
        }
        let (inventory, now) = (&cx.inventory.pci.rdma, cx.now.boot);
        for subject in inventory.replaced() {
            self.used.remove(subject);
            self.present.remove(subject);
            self.forget_wait(subject);
            cx.clear(RDMA_PORT_DOWN, subject);
        }
        let ports = inventory.ports().iter();
        let ports = ports.map(|port| (port.subject(), port.clone())).collect();
        let before = mem::replace(&mut self.present, ports);
        for subject in before.keys().cloned().chain(cx.subjects(RDMA_PORT_DOWN)) {
            if !self.present.contains_key(&subject) {
                self.forget_wait(&subject);
                // After a reboot, the topology says whether the adapter is still there.
                if before.contains_key(&subject) || subject.target.parse::<PciAddress>().is_err() {
                    end_if_removed(&subject, cx);
                }
            }
        }
        if self.used.len() > 2 * PORTS.max {
            self.used.retain(|id| self.present.contains_key(id));
        }
        let (is_first, grace) = (!mem::replace(&mut self.listed, true), cx.config.span(GRACE));
        for port in inventory.ports() {
            let subject = port.subject();
            let was = before.get(&subject);
            if was != Some(port) {
                cx.add_evidence(&subject.target);
            }
            if port.active {
                if was.is_none_or(|was| !was.active) {
                    self.forget_wait(&subject);
                    cx.restart_timer(&subject, cx.config.span(HOLD));
                }
                self.used.insert(subject);
                continue;
            }
            if port.has_signal() {
                self.initializing.entry(subject.clone()).or_insert(now);
            } else {
                self.initializing.remove(&subject);
            }
            if self.used.contains(&subject) {
                let link = port.link(&cx.inventory.links);
                let wait = match was {
                    None => grace,
                    Some(_) if link.is_some_and(|it| it.1.phase == Phase::Up) => LAG,
                    Some(_) => Span::default(),
                };
                self.down.entry(subject).or_insert(now + wait);
            } else {
                // A port of the first listing may have been down since the boot.
                let began = if is_first { BootTime::default() } else { now };
                self.unused.entry(subject).or_insert(began + grace);
            }
        }
        self.judge_all(true, cx);
    }

    fn forget_wait(&mut self, subject: &Subject) {
        for waits in [&mut self.down, &mut self.unused, &mut self.initializing] {
            waits.remove(subject);
        }
    }

    /// Whether `rdma.expected` needs this port to be Active. An entry that counts its ports needs
    /// an unused one only if the ports that have been Active are too few.
    fn is_expected(&self, port: &RdmaPort, inventory: &Inventory, config: &Config) -> bool {
        let rdma = &inventory.pci.rdma;
        let has_worked = |it: Subject| self.used.contains(&it) || rdma.has_failed(&it);
        let is_unused = !has_worked(port.subject());
        let counts = |it: &&RdmaPort| {
            (it.active || is_unused && has_worked(it.subject()))
                && !it.is_excluded(inventory, config)
        };
        let mut entries = config.rdma.expected.iter().filter(|it| it.covers(port));
        entries.any(|entry| {
            let usable = rdma.of_entry(entry).filter(counts).count() + rdma.in_pods(entry, config);
            let enough = usable >= entry.needed();
            entry.min_active.is_none() || !enough
        })
    }

    fn judge_all(&self, just_read: bool, cx: &mut Context<'_>) {
        let subjects = self.down.keys().chain(self.unused.keys());
        subjects.for_each(|subject| self.judge(subject, just_read, cx));
    }

    fn judge(&self, subject: &Subject, just_read: bool, cx: &mut Context<'_>) {
        let due = self.down.get(subject).or(self.unused.get(subject));
        let (Some(port), Some(&due)) = (self.present.get(subject), due) else {
            return;
        };
        let link = port.link(&cx.inventory.links).map(|(_, link)| link);
        let expected = self.is_expected(port, cx.inventory, cx.config);
        // InfiniBand adapters report Disabled for an empty socket too, so only Ethernet's counts.
        let switched_off = port.ethernet
            && match link {
                Some(link) => link.phase.ends_alerts(),
                None => port.physical == "Disabled" && !cx.config.links.admin_down_is_unhealthy,
            };
        let is_judged = expected || self.used.contains(subject) && !switched_off;
        let follows_link = |link: &Link| match link.phase {
            Phase::Up => false,
            phase => port.ethernet && (!expected || phase == Phase::Settling || link.serves_pods()),
        };
        let critical_at = (is_judged && !link.is_some_and(follows_link)).then_some(due);
        let init_since = self.initializing.get(subject);
        let warning_at = init_since.map(|since| *since + cx.config.span(INIT_FOR));
        let now = cx.now.boot;
        let has_come = |time: Option<BootTime>| time.is_some_and(|time| time <= now);

        let times = critical_at.into_iter().chain(warning_at);
        cx.set_timer(subject, times.filter(|time| now < *time).min());
        if link.is_some_and(|link| link.phase == Phase::Down)
            || port.is_excluded(cx.inventory, cx.config)
            || !is_judged && !has_come(warning_at) && !self.has_warned(subject, cx)
        {
            cx.clear(RDMA_PORT_DOWN, subject);
        } else if (has_come(critical_at) || has_come(warning_at))
            && (just_read || cx.can_confirm(RDMA_PORT_DOWN, subject))
        {
            let severity = match is_judged {
                true => cx.latch(RDMA_PORT_DOWN, subject, has_come(critical_at)),
                false => Severity::Warning,
            };
            cx.raise(RDMA_PORT_DOWN, subject, finding(port, severity));
        }
    }

    /// Whether the port had its warning before a reboot, and still waits for the subnet manager.
    fn has_warned(&self, subject: &Subject, cx: &Context<'_>) -> bool {
        let finding = cx.finding(RDMA_PORT_DOWN, subject);
        self.initializing.contains_key(subject)
            && finding.is_some_and(|it| it.severity == Severity::Warning)
    }
}

impl Detector for RdmaPortDown {
    fn kinds() -> &'static [&'static AlertKind] {
        &[RDMA_PORT_DOWN]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match fact {
            // A reboot has reset this detector, and must not make a dead port an unused one.
            Fact::Started { .. } => {
                let inventory = &cx.inventory.pci.rdma;
                let active = inventory.ports().iter().filter(|port| port.active);
                self.used.extend(active.map(RdmaPort::subject));
                let alerted = cx.subjects(RDMA_PORT_DOWN).into_iter();
                self.used
                    .extend(alerted.filter(|it| !inventory.was_never_active(it)));
            }
            Fact::Rdma(RdmaFact::RdmaPorts(ports)) => self.on_ports(ports.len(), cx),
            Fact::Topology(TopologyFact::Topology(_)) => {
                for subject in cx.subjects(RDMA_PORT_DOWN) {
                    let on_pci = subject.target.parse::<PciAddress>().is_ok();
                    if on_pci && !self.present.contains_key(&subject) {
                        end_if_removed(&subject, cx);
                    }
                }
            }
            Fact::Config(_) => self.judge_all(false, cx),
            _ => {}
        }
    }

    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {
        if change.phase == change.before || self.down.is_empty() && self.unused.is_empty() {
            return;
        }
        let name = cx.inventory.links.get(&change.subject).map(|it| &it.name);
        let follows = |subject: &&Subject| {
            let interface = self
                .present
                .get(subject)
                .and_then(|it| it.interface.as_ref());
            subject.target == change.subject.target || name.is_some() && interface == name
        };
        let down = self.down.keys().chain(self.unused.keys());
        for subject in down.filter(follows).cloned().collect::<Vec<_>>() {
            if change.phase == Phase::Unused && change.before == Phase::Down {
                // An operator has cleared `LinkDown`, and so said that the cable is meant to be out.
                self.on_operator_clear(ID, &subject, cx);
            } else if let Some(due) = self
                .down
                .get_mut(&subject)
                .or(self.unused.get_mut(&subject))
            {
                if change.phase == Phase::Up {
                    *due = (*due).max(cx.now.boot + LAG);
                }
                self.judge(&subject, false, cx);
            }
        }
    }

    fn on_rename(&mut self, renames: &Renames) {
        let renamed = |old: Subject| renames.get(&old).cloned().unwrap_or(old);
        self.used = mem::take(&mut self.used).into_iter().map(renamed).collect();
        rename_keys(&mut self.present, renames);
        for waits in [&mut self.down, &mut self.unused, &mut self.initializing] {
            rename_keys(waits, renames);
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        match self.present.get(subject) {
            Some(port) if port.active => cx.clear(RDMA_PORT_DOWN, subject),
            _ => self.judge(subject, false, cx),
        }
    }

    fn on_operator_clear(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        if self.present.get(subject).is_none_or(|port| !port.active) {
            self.used.remove(subject);
            self.unused.extend(self.down.remove_entry(subject));
            self.judge_all(false, cx);
        }
    }

    fn pending(&self, now: BootTime, config: &Config, inventory: &Inventory) -> Vec<Pending> {
        let is_expected = |port| self.is_expected(port, inventory, config);
        let expected = self.unused.iter();
        let expected = expected.filter(|(it, _)| self.present.get(it).is_some_and(is_expected));
        let waiting = self
            .down
            .iter()
            .chain(expected)
            .filter(|(_, due)| now < **due);
        let pending = waiting.filter_map(|(subject, due)| {
            let (title, left) = (self.present.get(subject)?.title(), due.since(now).rounded());
            let why = format!("{title} has {left} left to become Active");
            Some((subject.target.clone(), why))
        });
        pending.collect()
    }
}
