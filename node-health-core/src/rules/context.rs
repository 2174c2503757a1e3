//! What a detector can read and do while it handles an event.

use std::{collections::BTreeMap, sync::Arc};

use node_health_api::{Alert, Severity, Target};

use super::{AlertName, AlertTable, Timers};
use crate::model::{
    AlertKind, BootTime, Finding, Moment, Request, Sensor, SensorStatuses, Span, Step, Subject,
};

/// How often a timer that waits for a failed sensor checks it again.
const SENSOR_RECHECK: Span = Span::secs(5);

/// The config and the inventory are parameters because the signals define their types.
pub struct Context<'a, Config, Inventory> {
    /// Its boot time never runs backwards.
    pub now: Moment,
    pub config: &'a Config,
    pub inventory: &'a Inventory,
    /// Whether the Node is Ready; `None` if that is not known.
    pub node_ready: Option<bool>,
    pub(crate) sensors: &'a SensorStatuses,
    pub(crate) alerts: &'a mut AlertTable,
    pub(crate) timers: &'a mut Timers,
    pub(crate) step: &'a mut Step,
    /// The name of the detector that is running, which its timers are kept under.
    pub(crate) detector: &'static str,
}

/// A limit on a detector's map. `status` counts what was dropped under its name.
#[derive(Clone, Copy)]
pub struct Bound {
    pub name: &'static str,
    pub max: usize,
    /// What is dropped may be a fault, so this sensor's conditions are then `Unknown` for a while.
    pub sensor: &'static Sensor,
}

/// Findings.
impl<C, I> Context<'_, C, I> {
    /// Raises a finding, or replaces the subject's present one. The alert keeps its start time.
    pub fn raise(&mut self, kind: impl Into<AlertName>, subject: &Subject, finding: Finding) {
        self.alerts.raise(kind.into(), subject, finding);
    }

    /// Raises these findings, and clears every other of their kind. It scans all alerts.
    pub fn set_findings(&mut self, kind: &AlertKind, findings: Vec<(Subject, Finding)>) {
        for subject in self.subjects(kind) {
            if findings.iter().all(|(own, _)| *own != subject) {
                self.clear(kind, &subject);
            }
        }
        for (subject, finding) in findings {
            self.raise(kind, &subject, finding);
        }
    }

    /// Notes that the fault behind a standing alert has happened again, so that a `clear` from
    /// before now leaves it.
    pub fn recur(&mut self, kind: &AlertKind, target: &Target) {
        self.recur_at(kind, target, self.now.boot);
    }

    /// The same, for a fault that the agent has learnt of late.
    pub fn recur_at(&mut self, kind: impl Into<AlertName>, target: &Target, time: BootTime) {
        self.alerts
            .recur(kind.into(), target, self.now.at(time).wall);
    }

    /// It does nothing if there is no such finding.
    pub fn clear(&mut self, kind: impl Into<AlertName>, subject: &Subject) {
        self.alerts.clear(kind.into(), subject);
    }

    /// The subject's present finding, which may date from before a reboot.
    pub fn finding(&self, kind: &AlertKind, subject: &Subject) -> Option<&Finding> {
        let entry = self.alerts.get(kind.into(), &subject.target)?;
        entry.parts.get(&subject.part)
    }

    /// The severity of a finding that stays critical, once it has been, until it is cleared.
    pub fn latch(&self, kind: &AlertKind, subject: &Subject, critical: bool) -> Severity {
        match self.finding(kind, subject) {
            _ if critical => Severity::Critical,
            Some(finding) => finding.severity,
            None => Severity::Warning,
        }
    }

    /// The alert that users see on the target. It changes only at the end of a step.
    pub fn alert(&self, kind: &AlertKind, target: &Target) -> Option<&Alert> {
        self.alerts.get(kind.into(), target)?.alert.as_ref()
    }

    /// Whether that alert is critical, after silence and redundancy were applied.
    pub fn is_critical(&self, kind: &AlertKind, target: &Target) -> bool {
        self.alert(kind, target).is_some_and(Alert::is_critical)
    }

    /// Every subject with a finding of this kind. It scans all alerts, so avoid it on each event.
    pub fn subjects(&self, kind: &AlertKind) -> Vec<Subject> {
        self.alerts.subjects(&kind.into())
    }
}

/// Timers. A detector has one for each subject, and its `on_timer` runs when that expires.
impl<C, I> Context<'_, C, I> {
    /// Moves the timer to `time`, or cancels it.
    pub fn set_timer(&mut self, subject: &Subject, time: Option<BootTime>) {
        // A time that has passed would fire again and again within one step.
        let soonest = BootTime(self.now.boot.0.saturating_add(1));
        let time = time.map(|time| time.max(soonest));
        self.timers.set(self.detector, subject, time);
    }

    /// Starts the timer again from now. Use it to clear a finding after a quiet time.
    pub fn restart_timer(&mut self, subject: &Subject, span: Span) {
        self.set_timer(subject, Some(self.now.boot + span));
    }

    /// Whether `due` has come. If not, the timer is set for then. Use it for a fault that must last
    /// some time before it counts.
    pub fn hold_until(&mut self, subject: &Subject, due: BootTime) -> bool {
        let over = self.now.boot >= due;
        self.set_timer(subject, (!over).then_some(due));
        over
    }

    /// Whether the kind's sensor works. If not, the timer is set to ask again. Call it before a
    /// timer confirms a fault, since the fault may have ended while the sensor was down.
    pub fn can_confirm(&mut self, kind: &AlertKind, subject: &Subject) -> bool {
        self.can_confirm_by(kind.sensor, subject)
    }

    /// The same, for a fault that another sensor reports.
    pub fn can_confirm_by(&mut self, sensor: &Sensor, subject: &Subject) -> bool {
        let sensor = self.sensors.get(sensor.name);
        let works = sensor.is_some_and(|sensor| sensor.state.works());
        if !works {
            self.restart_timer(subject, SENSOR_RECHECK);
        }
        works
    }
}

/// Other effects.
impl<C, I> Context<'_, C, I> {
    pub fn request(&mut self, request: impl Request) {
        self.step.requests.push(Arc::new(request));
    }

    /// Keeps the present fact for `explain`, in case the target gets an alert.
    pub fn add_evidence(&mut self, target: &Target) {
        if !self.step.evidence_for.contains(target) {
            self.step.evidence_for.push(target.clone());
        }
    }

    /// Adds to the metric of kernel events. `target` is empty for the node itself.
    pub fn count(&mut self, kind: &'static str, target: &str, events: u64) {
        if events > 0 {
            self.step.counts.push((kind, target.into(), events));
        }
    }

    /// Has the state file written. A change to a finding does that by itself.
    pub fn save(&mut self) {
        self.step.worth_saving = true;
    }

    /// Counts one item that was dropped at the bound of this name, such as "sandbox pods".
    pub fn overflow(&mut self, bound: &'static str) {
        self.step.overflows.push(bound);
    }

    /// The same for an item that may be at fault.
    pub fn drop_at(&mut self, bound: Bound) {
        self.overflow(bound.name);
        self.step.unwatched.push((bound.sensor, bound.name));
    }

    /// Whether `key` is in `map` or fits there. If not, the overflow is counted.
    pub fn has_room<K: Ord, V>(&mut self, map: &BTreeMap<K, V>, key: &K, bound: Bound) -> bool {
        let fits = map.len() < bound.max || map.contains_key(key);
        if !fits {
            self.drop_at(bound);
        }
        fits
    }
}
