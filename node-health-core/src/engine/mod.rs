//! The engine: one pure step from an observation to its consequences.

mod commands;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::{
    alerts::{Alert, AlertKind, Board, Circumstances, ConditionType},
    config::Config,
    detectors::{Context, Detectors},
    facts::{Fact, Observation},
    ids::Target,
    inventory::{
        Inventory,
        links::{self, Links, Update},
    },
    operator::Operator,
    sensor::{Sensor, SensorState, SensorStatus},
    status::{Condition, ConditionStatus, Status},
    step::{Step, Transition},
    time::{BootTime, Moment, Span},
    timers::Timers,
    verdict,
};

/// How long the first verdict waits for a sensor before that sensor counts as failed.
const START_LIMIT: Span = Span::secs(60);

/// Expiries are in wall time and sleeps on the boot clock, so a stepped clock shows this late.
const WALL_CLOCK_CHECK: Span = Span::secs(30);

/// All that the agent knows. The state file and a recording's header hold exactly this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Engine {
    boot_id: SmolStr,
    now: Moment,
    config: Arc<Config>,
    node_ready: Option<bool>,
    sensors: BTreeMap<Sensor, SensorStatus>,
    /// Sensors that have yet to report in this run, and how long they may take. Until they have,
    /// timers and conditions stand still, so that a restart makes nothing blink.
    awaited: BTreeSet<Sensor>,
    awaited_until: BootTime,
    inventory: Inventory,
    detectors: Detectors,
    operator: Operator,
    board: Board,
    timers: Timers,
    /// Each condition's status, and since when.
    conditions: BTreeMap<ConditionType, (ConditionStatus, Timestamp)>,
    overflows: BTreeMap<SmolStr, u64>,
}

impl Engine {
    pub fn step(&mut self, observation: &Observation) -> Step {
        let Observation { at, fact } = observation;
        let mut step = Step::default();
        if !matches!(fact, Fact::Started { .. }) {
            self.advance(*at, &mut step);
        }
        let starting = !self.is_ready();
        self.apply(fact, *at, &mut step);
        self.detect(&mut step, |detectors, cx| detectors.on_fact(fact, cx));
        self.settle(&mut step);
        // Timers that stood still during the start are due as soon as it ends.
        if starting && self.is_ready() {
            self.advance(*at, &mut step);
        }
        step
    }

    /// When a [`Fact::Tick`] would next change something.
    pub fn next_deadline(&self) -> Option<BootTime> {
        let timer = if self.is_ready() {
            self.timers.next()
        } else {
            Some(self.awaited_until)
        };
        let expiry = self.operator.next_expiry().map(|expiry| {
            let left = expiry
                .duration_since(self.now.wall)
                .try_into()
                .unwrap_or_default();
            self.now.boot + Span(left).min(WALL_CLOCK_CHECK)
        });
        timer.into_iter().chain(expiry).min()
    }

    /// Whether the status rests on this run's own readings. Publish none before.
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

    /// Faults in the making, each with why it is not yet an alert.
    pub fn pending(&self, now: BootTime) -> Vec<(Target, String)> {
        self.detectors.pending(now, &self.config, &self.inventory)
    }

    /// It takes time in proportion to the devices, so ask only after a step that `changed`.
    pub fn status(&self) -> Status {
        let mut alerts: Vec<_> = self.board.alerts().cloned().collect();
        alerts.sort_by_key(Alert::rank);
        let sensors: Vec<_> = self.sensors.values().cloned().collect();
        let condition = |&kind| {
            let (status, reason, message) = verdict::condition(kind, &alerts, &sensors);
            let since = self
                .conditions
                .get(&kind)
                .map_or(self.now.wall, |(_, since)| *since);
            Condition {
                kind,
                status,
                reason,
                message,
                last_transition_time: since,
            }
        };
        Status {
            state: verdict::node_state(&alerts, &sensors),
            mode: self.config.mode(),
            silenced_until: self.operator.silence,
            conditions: ConditionType::ALL.iter().map(condition).collect(),
            devices: verdict::devices(&self.inventory, &self.config, &alerts, &sensors),
            alerts,
            sensors,
            overflows: self.overflows.clone(),
            warnings: BTreeMap::new(),
        }
    }

    /// Moves the clock to `to`, firing each timer on the way at its own time.
    fn advance(&mut self, to: Moment, step: &mut Step) {
        let end = to.boot.max(self.now.boot);
        if !self.awaited.is_empty() && end >= self.awaited_until {
            self.now = to.at(end);
            for sensor in self.awaited.clone() {
                let detail =
                    format!("it has not started in {START_LIMIT}; run `node-health doctor`");
                self.set_sensor(sensor, SensorState::Failed, &detail, step);
            }
        }
        while self.is_ready()
            && let Some((time, subject, owner)) = self.timers.pop_due(end)
        {
            self.now = to.at(time.max(self.now.boot));
            if owner == links::TIMER_OWNER {
                self.update_links(step, |links, cx| links.on_timer(&subject, cx));
            } else {
                self.detect(step, |detectors, cx| {
                    detectors.on_timer(&owner, &subject, cx)
                });
            }
            self.settle(step);
        }
        self.now = if end == to.boot { to } else { to.at(end) };
        if self.operator.next_expiry().is_some() {
            self.settle(step);
        }
    }

    fn apply(&mut self, fact: &Fact, at: Moment, step: &mut Step) {
        match fact {
            Fact::Started { boot_id, config } => self.start(boot_id, config, at, step),
            Fact::Config(config) => {
                let links_changed = self.config.links != config.links;
                self.configure(config, step);
                if links_changed {
                    self.update_links(step, Links::configure);
                }
            }
            Fact::Node(node) => {
                self.node_ready = node.ready;
                self.operator.annotated_silence = node.silence_until;
            }
            Fact::Command(command) => step.reply = Some(self.obey(command, step)),
            Fact::Sensor {
                sensor,
                state,
                detail,
            } if self.config.runs(*sensor) => {
                self.set_sensor(*sensor, *state, detail, step);
            }
            Fact::Lost { sensor, count } => {
                if let Some(sensor) = self.sensors.get_mut(sensor) {
                    sensor.lost = sensor.lost.saturating_add(*count);
                }
                step.changed = true;
            }
            Fact::Link(fact) => {
                self.update_links(step, |links, cx| links.observe(fact, at.boot, cx))
            }
            Fact::Hardware(fact) => self.inventory.pci.observe(fact, step),
            Fact::Tick | Fact::Sensor { .. } | Fact::Sandbox(_) => {}
        }
    }

    fn start(&mut self, boot_id: &SmolStr, config: &Arc<Config>, at: Moment, step: &mut Step) {
        let last = (!self.boot_id.is_empty()).then_some(self.now.boot);
        let rebooted = last.is_some() && self.boot_id != *boot_id;
        if rebooted {
            self.detectors = Detectors::default();
            self.timers = Timers::default();
        }
        self.board.clear_all(|id| match AlertKind::find(id) {
            Some(kind) => rebooted && !kind.survives_reboot,
            // After a rollback, an alert that a newer release raised has no detector to clear it.
            None => !self.operator.has(id),
        });
        (self.boot_id, self.now, self.node_ready) = (boot_id.clone(), at, None);
        self.overflows.clear();
        self.awaited = Sensor::ALL.iter().copied().collect();
        self.awaited_until = at.boot + START_LIMIT;
        for &name in Sensor::ALL {
            let (state, detail) = (SensorState::Failed, "it has not started yet".into());
            self.sensors
                .entry(name)
                .or_insert(SensorStatus {
                    name,
                    state,
                    detail,
                    lost: 0,
                })
                .lost = 0;
        }
        self.configure(config, step);
        self.update_links(step, |links, cx| links.start(last, rebooted, cx));
    }

    fn configure(&mut self, config: &Arc<Config>, step: &mut Step) {
        self.config = Arc::clone(config);
        let key = if config.enabled {
            "sensors.disabled"
        } else {
            "enabled: false"
        };
        for &sensor in Sensor::ALL.iter().filter(|sensor| !config.runs(**sensor)) {
            self.set_sensor(
                sensor,
                SensorState::Disabled,
                &format!("switched off by {key}"),
                step,
            );
        }
        self.board.reconsider();
        step.changed = true;
    }

    fn set_sensor(&mut self, name: Sensor, state: SensorState, detail: &str, step: &mut Step) {
        let Some(sensor) = self.sensors.get_mut(&name) else {
            return;
        };
        if self.awaited.remove(&name) || sensor.state != state || sensor.detail != detail {
            (sensor.state, sensor.detail) = (state, detail.into());
            self.board.reconsider();
            step.changed = true;
        }
        if name == Sensor::Link && !state.sees() {
            self.inventory.links.go_blind(self.now.boot);
        }
    }

    fn update_links(&mut self, step: &mut Step, update: impl FnOnce(&mut Links, &mut Update<'_>)) {
        let mut cx = Update {
            now: self.now.boot,
            config: &self.config,
            timers: &mut self.timers,
            step,
            changes: Vec::new(),
            regrouped: false,
        };
        update(&mut self.inventory.links, &mut cx);
        let Update {
            changes, regrouped, ..
        } = cx;
        if regrouped {
            self.board.reconsider();
        }
        self.detect(step, |detectors, cx| {
            changes
                .iter()
                .for_each(|change| detectors.on_link(change, cx));
        });
    }

    fn detect(&mut self, step: &mut Step, tell: impl FnOnce(&mut Detectors, &mut Context<'_>)) {
        let mut cx = Context {
            now: self.now,
            config: &self.config,
            inventory: &self.inventory,
            node_ready: self.node_ready,
            sensors: &self.sensors,
            board: &mut self.board,
            timers: &mut self.timers,
            step,
            owner: "",
        };
        tell(&mut self.detectors, &mut cx);
    }

    /// Draws the conclusions: expiries, alerts, then conditions.
    fn settle(&mut self, step: &mut Step) {
        if self.operator.expire(self.now.wall, &mut self.board) {
            step.transitions
                .push(Transition::Silence(self.operator.silence));
            step.changed = true;
            if self.operator.silence.is_none() {
                self.detect(step, Detectors::on_silence_end);
            }
            self.board.reconsider();
        }
        for bound in step.overflows.drain(..) {
            let count = self
                .overflows
                .entry(SmolStr::new_static(bound))
                .or_default();
            *count = count.saturating_add(1);
            // Often enough to be seen, and seldom enough that a flood costs nothing.
            if count.is_power_of_two() {
                step.transitions.push(Transition::Overflow {
                    bound,
                    count: *count,
                });
                step.changed = true;
            }
        }
        if self.board.is_settled() {
            return;
        }
        let circumstances = Circumstances {
            now: self.now.wall,
            config: &self.config,
            inventory: &self.inventory,
            sensors: &self.sensors,
            silenced: self.operator.silence.is_some(),
        };
        self.board.settle(&circumstances, step);
        if self.is_ready() {
            for &kind in ConditionType::ALL {
                let status = self.condition_status(kind);
                if self
                    .conditions
                    .get(&kind)
                    .is_none_or(|(before, _)| *before != status)
                {
                    self.conditions.insert(kind, (status, self.now.wall));
                }
            }
        }
    }

    /// What [`verdict::condition`] will say, without a look at every alert.
    fn condition_status(&self, kind: ConditionType) -> ConditionStatus {
        if self.board.makes_true(kind) {
            ConditionStatus::True
        } else if self.board.doubts(kind)
            || verdict::blind_spot(kind, self.sensors.values()).is_some()
        {
            ConditionStatus::Unknown
        } else {
            ConditionStatus::False
        }
    }
}
