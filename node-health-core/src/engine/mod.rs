//! The engine: one pure step from an observation to its consequences.
//!
//! A step fires the timers that are due, updates the inventory, runs the detectors, and then makes
//! alerts of their findings and conditions of the alerts.

mod blind;
mod bounds;
mod causes;
mod commands;
mod devices;
mod grading;
mod history;
mod node;
mod operator;
mod restore;
mod start;
mod suggest;
pub mod tenant;
#[cfg(test)]
mod tests;
pub mod verdict;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use jiff::Timestamp;
use node_health_api::{Alert, Condition, ConditionStatus, Occurrence, SensorState, Status, Target};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use self::{
    causes::Causes, grading::Grading, history::History, node::Clearing, operator::Operator,
};
use crate::{
    model::{BootTime, Moment, Renames, SensorStatuses, Span, Step, Transition},
    rules::{AlertTable, Timers},
    signals::{
        Config, Context, Detectors, Fact, Inventory, Observation, catalog,
        kmsg::LogPosition,
        link::{self, LinkContext, LinkFact, Links},
    },
};

/// How long the first verdict waits for a sensor before that sensor counts as failed.
const START_LIMIT: Span = Span::secs(60);

/// After a pause, timers wait this long for the sensors that poll to take a new reading.
const CATCH_UP: Span = Span::secs(1);

/// The hub knows a pause by a missed deadline. So the engine has one this often while the start holds
/// timers back, or they would fire at its end on readings from before a pause.
const PAUSE_CHECK: Span = Span::secs(1);

/// Expiries are in wall time, and sleeps on the boot clock. The engine wakes this often while
/// something is to expire, to notice a step of the wall clock.
const WALL_CLOCK_CHECK: Span = Span::secs(30);

/// All that the agent knows. The state file and a recording's header hold exactly this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Engine {
    boot_id: SmolStr,
    machine_id: Option<SmolStr>,
    now: Moment,
    started_at: Timestamp,
    config: Arc<Config>,
    node_ready: Option<bool>,
    node_is_known: bool,
    clearing: Option<Clearing>,
    sensors: SensorStatuses,
    /// The sensors that have not yet reported in this run. Until all have, no timer fires and no
    /// condition changes, so that a restart does not make the Node's conditions flap.
    awaited: BTreeSet<SmolStr>,
    awaited_until: BootTime,
    /// No timer fires before this.
    paused_until: Option<BootTime>,
    /// How far the kernel log of this boot has been judged. It is stored with the alerts that came
    /// of it, so that each line counts once.
    log_position: Option<LogPosition>,
    inventory: Inventory,
    detectors: Detectors,
    operator: Operator,
    #[serde(rename = "board")]
    alerts: AlertTable,
    causes: Causes,
    history: History,
    timers: Timers,
    /// Each condition's status, and when it last changed.
    conditions: BTreeMap<SmolStr, (ConditionStatus, Timestamp)>,
    overflows: BTreeMap<SmolStr, u64>,
}

impl Engine {
    pub fn step(&mut self, observation: &Observation) -> Step {
        let Observation { at, fact } = observation;
        let mut step = Step::default();
        if !matches!(fact, Fact::Started { .. } | Fact::Paused) {
            self.advance(*at, &mut step);
        }
        let starting = !self.is_ready();
        self.apply(fact, *at, &mut step);
        let (detectors, cx) = &mut self.context(&mut step);
        detectors.run(cx, |_| true, |detector, cx| detector.on_fact(fact, cx));
        self.conclude(&mut step);
        // Timers that were held back during the start are due as soon as it ends.
        if starting && self.is_ready() {
            self.advance(*at, &mut step);
        }
        step
    }

    /// When a [`Fact::Tick`] is next needed.
    pub fn next_deadline(&self) -> Option<BootTime> {
        let timer = match self.is_ready() {
            true => self.timers.next(),
            false if self.timers.next().is_none() => Some(self.awaited_until),
            false => Some(self.awaited_until.min(self.now.boot + PAUSE_CHECK)),
        };
        let timer = timer.map(|timer| self.paused_until.map_or(timer, |until| until.max(timer)));
        let expiry = self.operator.next_expiry().map(|expiry| {
            let left = expiry.duration_since(self.now.wall).try_into();
            self.now.boot + Span(left.unwrap_or_default()).min(WALL_CLOCK_CHECK)
        });
        timer.into_iter().chain(expiry).min()
    }

    /// Whether every sensor has reported in this run. Publish no status before.
    pub fn is_ready(&self) -> bool {
        self.awaited.is_empty() && self.has_started()
    }

    /// False until the first [`Fact::Started`].
    pub fn has_started(&self) -> bool {
        !self.sensors.is_empty()
    }

    pub fn now(&self) -> Moment {
        self.now
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    pub fn log_position(&self) -> Option<LogPosition> {
        self.log_position
    }

    /// The targets that are close to an alert, each with what is still missing for one.
    pub fn pending(&self, now: BootTime) -> Vec<(Target, String)> {
        let detectors = self.detectors.iter();
        let pending = detectors.flat_map(|one| one.pending(now, &self.config, &self.inventory));
        pending.collect()
    }

    /// The last alerts, of this boot and earlier ones, oldest first.
    pub fn history(&self) -> Vec<Occurrence> {
        self.history.list(self.alerts.alerts())
    }

    /// The watched links of a device.
    pub fn links_of(&self, target: &Target) -> Vec<link::Link> {
        let ports = self.inventory.links.ports(target);
        ports.map(|(_, link)| link.clone()).collect()
    }

    /// It takes time in proportion to the devices, so call it only after a step that `changed`.
    pub fn status(&self) -> Status {
        let mut alerts: Vec<_> = self.alerts.alerts().cloned().collect();
        alerts.sort_by_key(Alert::rank);
        let sensors = catalog::sensors().filter_map(|sensor| self.sensors.get(sensor.name));
        let sensors: Vec<_> = sensors.cloned().collect();
        let condition = |name: SmolStr| -> Condition {
            let since = self
                .conditions
                .get(&name)
                .map_or(self.now.wall, |(_, since)| *since);
            verdict::condition(&name, &alerts, self.blind(&name), since)
        };
        Status {
            state: verdict::node_state(&alerts, &sensors, self.has_blind_critical_rule()),
            mode: self.config.mode(),
            silenced_until: self.operator.silence,
            conditions: self.config.conditions().map(condition).collect(),
            devices: devices::list(&self.inventory, &self.config, &alerts, &sensors),
            alerts,
            sensors,
            overflows: self.overflows.clone(),
            warnings: BTreeMap::new(),
        }
    }

    /// Moves the clock to `to`, and fires each timer on the way at its own time.
    fn advance(&mut self, to: Moment, step: &mut Step) {
        let end = to.boot.max(self.now.boot);
        self.paused_until.take_if(|until| *until <= end);
        let runs = self.paused_until.is_none();
        if runs && !self.awaited.is_empty() && end >= self.awaited_until {
            self.now = to.at(end);
            let detail = format!("it has not started in {START_LIMIT}; run `node-health doctor`");
            for sensor in self.awaited.clone() {
                self.set_sensor(&sensor, SensorState::Failed, &detail, step);
            }
        }
        while runs
            && self.is_ready()
            && let Some((time, subject, owner)) = self.timers.pop_due(end)
        {
            self.now = to.at(time.max(self.now.boot));
            if owner == Links::TIMER_OWNER {
                self.update_links(step, |links, cx| links.on_timer(&subject, cx));
            } else if owner == Links::NEIGHBOR_TIMER_OWNER {
                self.update_links(step, |links, cx| links.on_neighbor_timer(&subject, cx));
            } else if owner == bounds::TIMER_OWNER {
                self.set_over_bound(&subject.target, None, step);
            } else {
                let (detectors, cx) = &mut self.context(step);
                detectors.on_timer(&owner, &subject, cx);
            }
            self.conclude(step);
        }
        self.now = if end == to.boot { to } else { to.at(end) };
        if self.operator.next_expiry().is_some() {
            self.conclude(step);
        }
    }

    /// Updates the engine's own fields and the inventory, before the detectors get the fact.
    fn apply(&mut self, fact: &Fact, at: Moment, step: &mut Step) {
        match fact {
            Fact::Started {
                boot_id,
                machine_id,
                config,
            } => self.start(boot_id, machine_id.as_ref(), config, at, step),
            // One wait is not extended, or an agent that is always late would fire no timer.
            Fact::Paused => self.paused_until = self.paused_until.or(Some(at.boot + CATCH_UP)),
            Fact::Config(config) => {
                let links_changed = self.config.links != config.links
                    || self.config.detects(link::LINK_ERRORS) != config.detects(link::LINK_ERRORS);
                self.configure(config, step);
                if links_changed {
                    self.update_links(step, Links::configure);
                }
                self.carry_out_clear(step);
            }
            Fact::Stopping => self.inventory.boots.stop(),
            Fact::Node(node) => self.on_node(node, step),
            Fact::Command(command) => step.reply = Some(self.execute(command, step)),
            // A sensor that config has just stopped may still have a report in the queue.
            Fact::Sensor {
                sensor,
                state,
                detail,
            } if catalog::sensor(sensor).is_some_and(|sensor| self.config.runs(sensor)) => {
                self.set_sensor(sensor, *state, detail, step);
            }
            Fact::Lost { sensor, count } => {
                if let Some(sensor) = self.sensors.get_mut(sensor) {
                    sensor.lost = sensor.lost.saturating_add(*count);
                }
                step.changed = true;
            }
            Fact::Link(fact) => {
                self.update_links(step, |links, cx| links.on_fact(fact, at.boot, cx));
                if let LinkFact::Survey(_) = fact {
                    let bound = self.inventory.links.is_over_bound().then_some(Links::BOUND);
                    self.set_over_bound(link::SENSOR.name, bound, step);
                }
            }
            Fact::Lldp(fact) => self.update_links(step, |links, cx| links.on_lldp(fact, cx)),
            Fact::Rdma(fact) => {
                let renames = self.inventory.pci.rdma.on_fact(fact, step);
                self.rename(renames, step);
            }
            Fact::Kmsg(fact) => self.log_position = Some(fact.position()),
            Fact::Site(fact) => {
                let is_news = self.inventory.exporters.on_fact(fact, &self.config.rules);
                if is_news {
                    self.alerts.invalidate();
                    step.changed = true;
                }
            }
            Fact::Topology(fact) => {
                let had_gpu = self.inventory.pci.has_gpu();
                self.inventory.pci.on_fact(fact, step);
                if had_gpu != self.inventory.pci.has_gpu() {
                    self.alerts.invalidate();
                }
            }
            _ => {}
        }
    }

    fn configure(&mut self, config: &Arc<Config>, step: &mut Step) {
        self.inventory
            .exporters
            .configure(&self.config.rules, &config.rules);
        self.conditions
            .retain(|name, _| config.conditions().any(|it| it == *name));
        self.config = Arc::clone(config);
        let detail = match config.enabled {
            true => "switched off by sensors.disabled",
            false => "switched off by enabled: false",
        };
        for sensor in catalog::sensors().filter(|sensor| !config.runs(sensor)) {
            self.set_sensor(sensor.name, SensorState::Disabled, detail, step);
        }
        self.alerts.invalidate();
        step.changed = true;
    }

    fn set_sensor(&mut self, name: &str, state: SensorState, detail: &str, step: &mut Step) {
        let is_first = self.awaited.remove(name);
        if let Some(sensor) = self.sensors.get_mut(name)
            && (is_first || sensor.state != state || sensor.detail != detail)
        {
            (sensor.state, sensor.detail) = (state, detail.into());
            self.alerts.invalidate();
            step.changed = true;
        }
        if name == link::SENSOR.name && !state.works() {
            self.inventory.links.lose_events(self.now.boot);
        }
    }

    /// Runs `update` on the link inventory, and then tells the detectors what changed.
    fn update_links(
        &mut self,
        step: &mut Step,
        update: impl FnOnce(&mut Links, &mut LinkContext<'_>),
    ) {
        let mut cx = LinkContext {
            now: self.now.boot,
            config: &self.config,
            pci: &self.inventory.pci,
            alerts: &mut self.alerts,
            timers: &mut self.timers,
            step,
            changes: SmallVec::new(),
            renames: Renames::new(),
        };
        self.inventory.links.update(&mut cx, update);
        let (changes, renames) = (cx.changes, cx.renames);
        self.rename(renames, step);
        let (detectors, cx) = &mut self.context(step);
        for change in &changes {
            detectors.run_network(cx, |detector, cx| detector.on_link(change, cx));
        }
    }

    /// Moves the network detectors' findings, timers and fields to their links' new subjects.
    fn rename(&mut self, renames: Renames, step: &mut Step) {
        if renames.is_empty() {
            return;
        }
        let (detectors, cx) = &mut self.context(step);
        detectors.run_network(cx, |it, cx| {
            cx.timers.rename(cx.detector, &renames);
            it.on_rename(&renames);
        });
        for kind in catalog::kinds().filter(|kind| kind.is_of_network()) {
            self.alerts.rename(&kind.into(), &renames);
        }
        (step.renames, step.changed) = (renames, true);
    }

    fn context<'a>(&'a mut self, step: &'a mut Step) -> (&'a mut Detectors, Context<'a>) {
        let context = Context {
            now: self.now,
            config: &*self.config,
            inventory: &self.inventory,
            node_ready: self.node_ready,
            sensors: &self.sensors,
            alerts: &mut self.alerts,
            timers: &mut self.timers,
            step,
            detector: "",
        };
        (&mut self.detectors, context)
    }

    /// Ends what has expired, then brings the alerts and the conditions up to date.
    fn conclude(&mut self, step: &mut Step) {
        if self.operator.expire(self.now.wall, &mut self.alerts) {
            let silence = self.operator.silence;
            step.transitions.push(Transition::Silence(silence));
            step.changed = true;
            let (detectors, cx) = &mut self.context(step);
            detectors.run(cx, |_| silence.is_none(), |it, cx| it.on_silence_end(cx));
            self.alerts.invalidate();
        }
        self.count_overflows(step);
        if self.alerts.is_outdated(&causes::ROOTS) {
            let causes = Causes::find(&self.alerts, &self.config);
            if mem::replace(&mut self.causes, causes) != self.causes {
                self.alerts.invalidate();
            }
        }
        let grading = Grading {
            now: self.now.wall,
            config: &self.config,
            inventory: &self.inventory,
            sensors: &self.sensors,
            causes: &self.causes,
            history: &self.history,
            silenced: self.operator.silence.is_some(),
            silenced_on_node: self.node_is_known && self.operator.annotated_silence.is_some(),
        };
        let make = |(target, name): &_, entry: &_| grading.alert(target, name, entry);
        let earlier = step.transitions.len();
        let conditions_changed = self.alerts.update(make, self.node_is_known, step);
        self.history
            .note(&step.transitions[earlier..], self.now.wall);
        if conditions_changed && self.is_ready() {
            let config = Arc::clone(&self.config);
            config
                .conditions()
                .for_each(|name| self.update_condition(name));
        }
    }

    /// Notes when a condition's status changes. This must agree with [`verdict::condition`].
    fn update_condition(&mut self, name: SmolStr) {
        let status = if self.alerts.has_critical(&name) {
            ConditionStatus::True
        } else if self.alerts.has_doubtful(&name) || self.blind(&name).is_some() {
            ConditionStatus::Unknown
        } else {
            ConditionStatus::False
        };
        let now = (status, self.now.wall);
        let known = self.conditions.entry(name).or_insert(now);
        if known.0 != status {
            *known = now;
        }
    }
}
