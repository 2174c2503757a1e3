//! Why a condition cannot be `False`: something that would show its faults is not being watched.

use node_health_api::{
    Action, ConditionType, SensorState, SensorStatus, Severity,
    conditions::{
        GPU_PROBLEM, KERNEL_PROBLEM, MEMORY_PROBLEM, REBOOT_RECOMMENDED, STORAGE_PROBLEM,
    },
};

use super::Engine;
use crate::{
    model::Sensor,
    signals::{
        catalog, kernel, kmsg, memory,
        site::{METRIC_UNREADABLE, Rule},
        storage, tasks, topology,
    },
};

/// The reason and the message of a condition that is `Unknown`.
pub type Blind = (&'static str, String);

/// The sensors that a condition needs, but the node's state does not: the first release's chart and
/// unit give no access to the log, and `check` must go on passing under them.
const NEEDS: [(&ConditionType, &Sensor); 5] = [
    (KERNEL_PROBLEM, kmsg::SENSOR),
    (KERNEL_PROBLEM, kernel::SENSOR),
    (KERNEL_PROBLEM, tasks::SENSOR),
    (STORAGE_PROBLEM, storage::SENSOR),
    (MEMORY_PROBLEM, memory::SENSOR),
];

/// A sensor that does not work, and that the condition needs on every node.
pub(super) fn missing_sensor<'a>(
    condition: &str,
    sensors: impl IntoIterator<Item = &'a SensorStatus>,
) -> Option<&'a SensorStatus> {
    let mut stopped = sensors.into_iter().filter(|status| !status.state.works());
    stopped.find(|status| {
        let failed = status.state == SensorState::Failed;
        let sensor = catalog::sensor(&status.name);
        let needed = sensor.is_some_and(|it| (failed || it.required) && serves(it, condition))
            || NEEDS
                .iter()
                .any(|(of, it)| of.name == condition && it.name == status.name);
        // Any sensor might have found a fault that a reboot cures.
        needed || failed && condition == REBOOT_RECOMMENDED.name
    })
}

fn serves(sensor: &Sensor, condition: &str) -> bool {
    sensor.conditions.iter().any(|it| it.name == condition)
}

fn by_sensor(sensor: &SensorStatus) -> Blind {
    let SensorStatus {
        name,
        state,
        detail,
        ..
    } = sensor;
    let reason = match state {
        SensorState::Unsupported => "SensorUnsupported",
        SensorState::Disabled => "SensorDisabled",
        _ => "SensorFailed",
    };
    (reason, format!("the {name} sensor is {state}: {detail}"))
}

impl Engine {
    pub(super) fn blind(&self, condition: &str) -> Option<Blind> {
        let for_log = || {
            self.stopped(kmsg::SENSOR)
                .filter(|_| self.needs_log(condition))
        };
        let mut rules = self.config.rules.0.iter().filter(|it| {
            let asks_for_reboot = (it.severity, it.action) == (Severity::Critical, Action::Reboot);
            it.condition == condition || asks_for_reboot && condition == REBOOT_RECOMMENDED.name
        });
        let sensor = missing_sensor(condition, self.sensors.values()).or_else(for_log);
        sensor
            .map(by_sensor)
            .or_else(|| self.passed_bound(condition))
            .or_else(|| rules.find_map(|rule| self.blind_rule(rule)))
    }

    /// Whether a rule that could make the node unhealthy cannot read its source.
    pub(super) fn has_blind_critical_rule(&self) -> bool {
        let mut rules = self.config.rules.0.iter();
        rules.any(|it| it.severity == Severity::Critical && self.blind_rule(it).is_some())
    }

    fn blind_rule(&self, rule: &Rule) -> Option<Blind> {
        self.stopped(rule.sensor()).map(by_sensor).or_else(|| {
            let (id, problem) = (&rule.id, self.inventory.exporters.problem(rule)?);
            Some((
                METRIC_UNREADABLE,
                format!("the metric of the rule {id} is not known: {problem}"),
            ))
        })
    }

    fn stopped(&self, sensor: &Sensor) -> Option<&SensorStatus> {
        self.sensors.get(sensor.name).filter(|it| !it.state.works())
    }

    /// Without its probe, a sensor of storage or memory relies on the log.
    fn needs_log(&self, condition: &str) -> bool {
        let lacks_probe = |sensor: &Sensor| {
            let state = self.sensors.get(sensor.name).map(|it| it.state);
            serves(sensor, condition) && state == Some(SensorState::Degraded)
        };
        condition == GPU_PROBLEM.name && self.may_have_gpu()
            || [storage::SENSOR, memory::SENSOR]
                .into_iter()
                .any(lacks_probe)
    }

    /// The topology sensor is unsupported only on a machine with no PCI devices.
    fn may_have_gpu(&self) -> bool {
        let unlisted = self.stopped(topology::SENSOR);
        self.inventory.pci.has_gpu()
            || unlisted.is_some_and(|it| it.state != SensorState::Unsupported)
    }

    fn passed_bound(&self, condition: &str) -> Option<Blind> {
        let is_its = |sensor| condition == REBOOT_RECOMMENDED.name || serves(sensor, condition);
        self.sensors.values().find_map(|status| {
            let bound = status.over_bound.as_ref()?;
            let message = || format!("there are more {bound} than the agent can follow");
            catalog::sensor(&status.name)
                .is_some_and(is_its)
                .then(|| ("BoundReached", message()))
        })
    }
}
