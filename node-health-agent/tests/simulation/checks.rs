//! What must hold at every moment. The figures are the documented defaults.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use node_health_agent::kubernetes::{marks::is_message, node::Node};
use node_health_api::{
    Alert, ConditionStatus, Health, Mode, NodeState, SensorState, Status,
    conditions::{NETWORK_LINK_PROBLEM, OPERATOR_ALERT, PCIE_PROBLEM, POD_SANDBOX_PROBLEM},
};
use node_health_core::{
    engine::tenant,
    model::{Sensor, Transition},
    signals::{Fact, catalog, link, pcie, sandbox, topology},
};

use crate::{
    api::Connection,
    events::RETRY,
    machine::{EXPECTED, GPU, GROUP, PORTS},
    world::World,
};

/// Each observation takes a microsecond.
const SLACK: Duration = Duration::from_millis(1);
const HOLD: Duration = Duration::from_secs(5).saturating_add(SLACK);
pub const GRACE: Duration = Duration::from_secs(30).saturating_add(SLACK);
const GPU_RESET: Duration = GRACE;
pub const WINDOW: Duration = Duration::from_mins(10);
/// The slowest repair, and the longest pause after a failed write.
const CONVERGENCE: Duration = Duration::from_secs(71);

impl World {
    fn port(&self, target: &str) -> Option<usize> {
        let pci = target.parse().ok();
        self.machine
            .ports
            .iter()
            .position(|port| Some(port.pci) == pci)
    }

    pub fn is_expected(&self, number: usize) -> bool {
        number == EXPECTED && !self.config.links.expected.is_empty()
    }

    fn is_grouped(&self, number: usize) -> bool {
        number < 2 && !self.config.links.redundant.is_empty()
    }

    /// For how long the agent has been able to detect a state that began at `since`.
    fn observed_for(&self, sensor: &Sensor, since: Duration) -> Option<Duration> {
        Some(self.now - self.working_since(sensor)?.max(since))
    }

    /// The target's links.
    fn members(&self, target: &str) -> std::ops::Range<usize> {
        self.port(target).map_or(0..2, |number| number..number + 1)
    }

    /// A loss is counted when the agent learns of it, up to a window late.
    fn blamable_losses(&self, target: &str, windows: u32) -> usize {
        let ports = self.machine.ports[self.members(target)].iter();
        let losses = ports.flat_map(|port| &port.blamable_losses);
        losses
            .filter(|at| self.now - **at <= WINDOW * windows + GRACE)
            .count()
    }

    /// An alert needs its cause at the moment that it is raised, and a fix when it clears.
    pub fn check_transition(&mut self, transition: &Transition, fact: &Fact) {
        match transition {
            Transition::Raised(alert) => {
                self.log(format_args!("    raised {}", alert.title()));
                self.reach(&alert.id);
                // A sensor that config switches on again shows what it last knew.
                let is_new = !matches!(fact, Fact::Sensor { .. }) && !self.may_be_reenabled(alert);
                if is_new {
                    assert!(self.has_cause(alert), "raised without cause: {alert:?}");
                }
                if let Some(number) = self.port(&alert.target).filter(|_| alert.id == "LinkDown") {
                    let port = &mut self.machine.ports[number];
                    port.still_dead = port.is_dark();
                    // An old alert may have another cause, while the link is now in its grace.
                    let had_carrier = self.knowledge.had_carrier[number];
                    port.known_dead |= is_new && port.is_dark() && had_carrier;
                }
            }
            Transition::Regraded(alert) if alert.id == "LinkMissing" && alert.is_critical() => {
                self.log(format_args!("    critical {}", alert.title()));
                let softened = |old: &Alert| old.id == alert.id && old.softened.is_some();
                let was = self.last_status.as_ref();
                let unsilenced = was.is_none_or(|was| was.alerts.iter().any(softened));
                assert!(unsilenced || self.has_cause(alert), "no cause: {alert:?}");
            }
            Transition::Cleared { alert, by_operator } => {
                self.log(format_args!("    cleared {}", alert.title()));
                if let Some(number) = self.port(&alert.target).filter(|_| alert.id == "LinkDown") {
                    let dead = std::mem::take(&mut self.machine.ports[number].still_dead);
                    let excused = *by_operator || !self.config.runs(link::SENSOR);
                    assert!(!dead || excused, "cleared without a fix: {alert:?}");
                }
            }
            _ => {}
        }
    }

    fn may_be_reenabled(&self, alert: &Alert) -> bool {
        self.last_status.as_ref().is_none_or(|last| {
            let disabled = last
                .sensors
                .iter()
                .filter(|it| it.state == SensorState::Disabled);
            let mut conditions =
                disabled.flat_map(|it| catalog::sensor(&it.name).unwrap().conditions);
            conditions.any(|kind| kind.name == alert.condition)
        })
    }

    fn has_cause(&self, alert: &Alert) -> bool {
        let machine = &self.machine;
        let is_down = |number: usize| {
            let (port, expected) = (&machine.ports[number], self.is_expected(number));
            let excused = port
                .excused_at
                .is_some_and(|at| self.now + SLACK * 2 < at + GRACE);
            port.is_dark() && !excused && (port.ever_had_carrier || expected)
                || expected && port.present && !port.kernel.admin_up
        };
        match alert.id.as_str() {
            "LinkDown" => {
                let members = self.members(&alert.target);
                members.clone().any(is_down)
                    && !machine.ports[members]
                        .iter()
                        .any(|port| port.kernel.carrier)
            }
            "LinkFlapping" => self.blamable_losses(&alert.target, 2) >= 3,
            "LinkMissing" => !machine.ports[EXPECTED].present,
            "PCIeFatalError" => machine.fatal,
            "PCIeDeviceUnresponsive" => machine.gpu_silent_since.is_some(),
            "SandboxWedged" => machine.was_wedged,
            // No simulated reboot has a shutdown.
            "UncleanReboot" => self.boots > 0,
            // It follows a fault by up to the time for which a pod stays stuck.
            "SandboxFailing" => self.reached.contains("broken CNI"),
            _ => alert.condition == OPERATOR_ALERT.name,
        }
    }

    /// Whether the agent has had the time to detect that the alert's cause is gone.
    fn is_stale(&self, alert: &Alert) -> bool {
        let machine = &self.machine;
        let works = |sensor| self.working_since(sensor).is_some();
        match alert.id.as_str() {
            "LinkDown" => machine.ports[self.members(&alert.target)]
                .iter()
                .any(|port| {
                    port.kernel.carrier
                        && self.observed_for(link::SENSOR, port.changed_at) > Some(HOLD)
                }),
            "LinkFlapping" => self.blamable_losses(&alert.target, 2) == 0,
            "LinkMissing" => works(link::SENSOR) && !self.has_cause(alert),
            "PCIeDeviceUnresponsive" => works(topology::SENSOR) && !self.has_cause(alert),
            _ if alert.condition == OPERATOR_ALERT.name => !self
                .knowledge
                .operator_alerts
                .contains_key(alert.id.as_str()),
            _ => !self.has_cause(alert),
        }
    }

    /// The critical faults that the agent has had the time to detect, and whether another link
    /// covers for each.
    fn certain_faults(&self) -> Vec<(&str, String, bool)> {
        let (machine, mut faults) = (&self.machine, Vec::new());
        let is_down = |number: usize| {
            let port = &machine.ports[number];
            port.is_dark()
                && (self.knowledge.had_carrier[number] || self.is_expected(number))
                && self.observed_for(link::SENSOR, port.worked_on_at) > Some(GRACE)
        };
        for number in (0..PORTS).filter(|number| is_down(*number)) {
            let target = machine.ports[number].pci.to_string();
            faults.push(("LinkDown", target, self.is_grouped(number)));
        }
        if self.is_grouped(0) && is_down(0) && is_down(1) {
            faults.push(("LinkDown", GROUP.into(), false));
        }
        let expected = &machine.ports[EXPECTED];
        let missing_for = self.observed_for(link::SENSOR, expected.changed_at);
        if self.is_expected(EXPECTED) && !expected.present && missing_for > Some(WINDOW + SLACK) {
            faults.push(("LinkMissing", expected.kernel.name.to_string(), false));
        }
        if self.knowledge.fatal
            && self.config.runs(pcie::SENSOR)
            && self.working_since(pcie::SENSOR).is_some()
        {
            faults.push(("PCIeFatalError", GPU.into(), false));
        }
        let lasted = |sensor, since: Option<Duration>| self.observed_for(sensor, since?);
        if lasted(topology::SENSOR, machine.gpu_silent_since) > Some(GPU_RESET) {
            faults.push(("PCIeDeviceUnresponsive", GPU.into(), false));
        }
        if lasted(sandbox::SENSOR, machine.cni_broken_since) > Some(WINDOW + RETRY * 2) {
            faults.push(("SandboxWedged", "bridge/eth0".into(), false));
        }
        faults
    }

    pub fn check_status(&mut self) {
        if self.machine.cni_broken_since.is_some() {
            self.reach("broken CNI");
        }
        let Some(snapshot) = self
            .agent
            .as_ref()
            .and_then(|agent| agent.published.clone())
        else {
            return;
        };
        let status = &snapshot.status;
        let says = |kind| status.condition(kind).unwrap().status;
        let find = |id: &str, target: &str| {
            let mut alerts = status.alerts.iter();
            alerts.find(|alert| alert.id == id && alert.target == target)
        };
        for alert in &status.alerts {
            assert!(!self.is_stale(alert), "it outlives its cause: {alert:?}");
        }
        for (id, target, covered) in self.certain_faults() {
            let alert = find(id, &target)
                .unwrap_or_else(|| panic!("no {id} on {target}: {:#?}", status.alerts));
            let device = status.device(&target);
            assert!(device.is_none_or(|device| device.health == Health::Unhealthy));
            if covered {
                assert!(!alert.is_critical(), "{alert:?}");
            } else if self.knowledge.silence.is_none() && !self.may_be_silenced(status) {
                assert_eq!(says(&alert.condition), ConditionStatus::True, "{alert:?}");
                let hidden = status.mode != Mode::Active;
                assert!(hidden || tenant::view(status).state == NodeState::Unhealthy);
            }
        }
        for id in self.knowledge.operator_alerts.keys() {
            assert!(find(id, "").is_some(), "{id} was acknowledged, and is lost");
        }
        for (number, port) in self.machine.ports.iter().enumerate() {
            let losses = port.certain_losses.iter();
            let flaps = losses.filter(|at| self.now - **at < WINDOW - SLACK).count() >= 3;
            let flapping = find("LinkFlapping", &port.pci.to_string()).is_some();
            assert!(flapping || !flaps, "eth{number} flaps unnoticed");
            let health = status.device(&port.pci.to_string()).map(|it| it.health);
            let is_hidden = !port.known_dead || !self.config.runs(link::SENSOR);
            assert!(
                is_hidden || health != Some(Health::Healthy),
                "dead eth{number} is healthy"
            );
            self.knowledge.had_carrier[number] |=
                port.kernel.carrier && self.working_since(link::SENSOR).is_some();
        }
        for sensor in catalog::sensors() {
            let runs = self.config.runs(sensor);
            if self.working_since(sensor).is_none() && (runs || sensor.required) {
                self.reach("no data");
                if let Some(condition) = sensor.conditions.first() {
                    assert_ne!(
                        says(condition.name),
                        ConditionStatus::False,
                        "{sensor:?} has no data"
                    );
                }
                assert!(!runs || matches!(status.state, NodeState::Unknown | NodeState::Unhealthy));
                let hidden = !runs || status.mode != Mode::Active;
                assert!(hidden || tenant::view(status).state != NodeState::Healthy);
            }
        }
    }

    /// The agent may not yet know that the annotation is gone.
    fn may_be_silenced(&self, status: &Status) -> bool {
        self.reached.contains("deaf watch") && status.silenced_until.is_some()
    }

    /// Between two snapshots, a status may change and change back.
    pub fn check_transition_times(&mut self, status: Status) {
        let transitions = std::mem::take(&mut self.transitions);
        let before = self.last_status.iter().flat_map(|last| &last.conditions);
        for (old, new) in before.zip(&status.conditions) {
            let moved = old.last_transition_time != new.last_transition_time;
            let changed = old.status != new.status;
            assert!(
                moved == changed || moved && transitions > 1,
                "{old:#?} {new:#?}"
            );
        }
        self.last_status = Some(status);
    }

    /// A planner that is not `informed` has missed the outcome of its own last write.
    pub fn check_write(&mut self, before: &Node, informed: bool) {
        let after = self.api.read();
        assert_eq!(after.condition("Ready"), before.condition("Ready"));
        assert_eq!(self.api.node["metadata"]["labels"]["theirs"], "kept");
        for new in after.conditions.iter().filter(|_| informed) {
            if let Some(old) = before
                .condition(&new.kind)
                .filter(|old| old.status == new.status)
            {
                assert_eq!(
                    old.last_transition_time, new.last_transition_time,
                    "{new:?}"
                );
            }
        }
    }

    /// Even a deaf watch must not keep an annotation from the agent for over a minute.
    fn check_silence(&mut self) {
        let published = self.agent.as_ref().and_then(|it| it.published.as_ref());
        if let (Some((set_at, until)), Some(snapshot)) = (self.api.silence, published)
            && self.api.connection == Connection::Up
            && self.now > set_at + Duration::from_mins(1)
            && self.moment().wall < until
        {
            assert!(
                snapshot.status.silenced_until >= Some(until),
                "the silence is not heard"
            );
            self.reach("silenced by annotation");
        }
    }

    pub fn check_node(&mut self) {
        self.check_silence();
        let disturbed_at = self.api.disturbed_at.max(self.api.deaf_until);
        let calm = self.api.connection == Connection::Up && self.now > disturbed_at + CONVERGENCE;
        let published = self
            .agent
            .as_ref()
            .and_then(|agent| agent.published.as_ref());
        let Some(snapshot) = published.filter(|_| calm).map(Arc::clone) else {
            return;
        };
        let (status, node) = (&snapshot.status, self.api.read());
        let labels = node.metadata.labels.iter().flatten();
        let labels = labels.filter_map(|(key, _)| key.strip_prefix("node-health/"));
        let labels: BTreeSet<_> = labels.map(String::from).collect();
        if status.mode != Mode::Active {
            let annotations = node.metadata.annotations.iter().flatten();
            let is_ours = |key: &str| !key.rsplit('/').next().is_some_and(is_message);
            let annotations = annotations.filter(|(key, _)| is_ours(key)).count();
            let left = (node.conditions.len() - 1, labels.len(), annotations);
            assert_eq!(left, (0, 0, 0), "switched off, yet: {:#}", self.api.node);
            return self.reach("switched off");
        }
        // The Node may skip a flapping link's brief recoveries, but never a fault.
        let may_hold = status.alerts.iter().any(|alert| alert.id == "LinkFlapping");
        let mut wanted = BTreeSet::new();
        for own in &status.conditions {
            let shown = node.condition(&own.name).map(|shown| shown.status.as_str());
            let held = may_hold && own.name == NETWORK_LINK_PROBLEM.name;
            let agrees = shown == Some(own.status.as_str()) || held && shown == Some("True");
            assert!(agrees, "the Node says {shown:?} of {own:?}");
            let label = match node_health_api::conditions::find(&own.name).unwrap() {
                NETWORK_LINK_PROBLEM => "network",
                PCIE_PROBLEM => "pcie",
                POD_SANDBOX_PROBLEM => "status",
                _ => continue,
            };
            wanted.extend((shown == Some("True")).then(|| label.to_owned()));
        }
        let faulty = status.devices.iter().filter(|device| device.at_fault);
        wanted.extend(faulty.map(|device| match device.id.as_str() {
            GROUP => "device.b73dac2df920d23f.state".into(),
            id => format!("device.{}.state", id.replace([':', '.'], "_")),
        }));
        assert!(
            labels == wanted || may_hold && labels.is_superset(&wanted),
            "{labels:?}, not {wanted:?}"
        );
        self.reach("converged");
    }
}
