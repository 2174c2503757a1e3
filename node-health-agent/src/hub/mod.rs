//! The hot path: takes observations, runs the engine, and publishes what comes out.
//!
//! It waits for nothing but its input and the engine's next deadline.

pub mod catch_up;
mod handle;
mod pod_labels;
mod queries;
mod requests;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use node_health_api::Status;
use node_health_core::{
    engine::Engine,
    model::{BootTime, Moment, Reply, Span, Transition},
    signals::{Config, Fact, Observation},
};
use tokio::{
    sync::{broadcast, mpsc, watch},
    time::sleep,
};

pub use self::{
    handle::{Handle, Saved, Snapshots, with_config},
    pod_labels::PodLabels,
    requests::Requests,
};
use crate::{clock, metrics::Metrics, recorder::Recorder};

/// A sensor that finds the queue full waits, so a backlog stays in its ring, where loss is counted.
const QUEUE: usize = 256;

/// How many transitions the log or the writer of Events may lag behind before it loses some.
const NOTICES: usize = 256;

/// In a storm of link events, changes to counts and wording are published at most this often, so
/// that the agent and its clients are free when a fault comes. A new verdict never waits.
const STORM_INTERVAL: Span = Span::millis(100);

/// Evidence, Events and the log wait this long after a verdict, or until the next input. On busy
/// cores they would otherwise delay the client that is reading the verdict.
const NOTICE_DELAY: Duration = Duration::from_millis(2);

/// The topic of the warning that the agent does not serve AMD's socket. It then leaves AMD's labels
/// on the Node alone too.
pub const AMD_WARNING: &str = "amd";

/// The status at one moment, with the config that it was judged by.
#[derive(Debug)]
pub struct Snapshot {
    pub status: Status,
    pub config: Arc<Config>,
    /// When the first observation behind this change happened, by the kernel's timestamp.
    pub cause: BootTime,
    /// Whether the status reflects the Node's annotations.
    pub knows_node: bool,
}

/// A transition, for Events and the log.
#[derive(Clone, Debug)]
pub struct Notice {
    pub at: Moment,
    pub transition: Transition,
    /// The short form of `explain`, for an alert that was raised.
    pub why: Option<String>,
}

enum Input {
    Observation(Observation),
    Visit(Box<dyn FnOnce(&mut Hub) + Send>),
}

pub struct Hub {
    pub engine: Engine,
    pub recorder: Recorder,
    requests: Requests,
    metrics: Arc<Metrics>,
    warnings: BTreeMap<String, String>,
    /// The time of the first change to the status that is not yet published.
    cause: Option<BootTime>,
    /// The same for a storm's minor changes, which wait until `minor_due`.
    minor_cause: Option<BootTime>,
    minor_due: BootTime,
    /// The last step's transitions. Their evidence and notices wait until the verdict is published.
    unannounced: Vec<Transition>,
    snapshot: watch::Sender<Option<Arc<Snapshot>>>,
    config: watch::Sender<Arc<Config>>,
    notices: broadcast::Sender<Arc<Notice>>,
    /// Counts the steps that are worth saving.
    unsaved: watch::Sender<u64>,
}

impl Hub {
    /// The future is the hub's loop. The handle's first fact must be [`Fact::Started`].
    pub fn start(
        engine: Engine,
        recorder: Recorder,
        config: Arc<Config>,
    ) -> (Handle, impl Future<Output = ()>) {
        let (inputs, receiver) = mpsc::channel(QUEUE);
        let hub = Self {
            engine,
            recorder,
            requests: Requests::default(),
            metrics: Arc::default(),
            warnings: BTreeMap::new(),
            cause: None,
            minor_cause: None,
            minor_due: BootTime::default(),
            unannounced: Vec::new(),
            snapshot: watch::Sender::new(None),
            config: watch::Sender::new(config),
            notices: broadcast::Sender::new(NOTICES),
            unsaved: watch::Sender::new(0),
        };
        let handle = Handle {
            inputs,
            snapshot: hub.snapshot.subscribe(),
            config: hub.config.subscribe(),
            notices: hub.notices.clone(),
            unsaved: hub.unsaved.subscribe(),
            saved: watch::Sender::new((0, Ok(()))),
            requests: hub.requests.clone(),
            pod_labels: watch::Sender::default(),
            metrics: Arc::clone(&hub.metrics),
        };
        (handle, hub.run(receiver))
    }

    async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
        let mut batch = Vec::new();
        // Until the start has been processed, the deadlines are those of an earlier run.
        let mut started = false;
        loop {
            tokio::select! {
                biased;
                count = inputs.recv_many(&mut batch, QUEUE) => if count == 0 { return },
                () = clock::sleep_until(self.engine.next_deadline()) => {}
                () = clock::sleep_until(self.minor_cause.map(|_| self.minor_due)) => {}
                () = sleep(NOTICE_DELAY), if !self.unannounced.is_empty() => self.announce(),
            }
            let due = self.engine.next_deadline();
            let due = due.filter(|due| started && *due <= clock::boot());
            started = true;
            if let Some(due) = due {
                catch_up::gather(&mut inputs, &mut batch).await;
                batch = in_order(batch, due);
            }
            let observed = batch.iter().any(|it| matches!(it, Input::Observation(_)));
            for input in batch.drain(..) {
                self.announce();
                match input {
                    Input::Observation(observation) => drop(self.step(observation)),
                    Input::Visit(visit) => visit(&mut self),
                }
            }
            // Timers fire here and not in the `select!`, where a steady stream of visits would
            // starve them. After observations they wait a round, since older ones may be queued.
            if !observed && due.is_some() {
                let (at, fact) = (clock::now(), Fact::Tick);
                self.announce();
                self.step(Observation { at, fact });
            }
            self.publish();
        }
    }

    fn step(&mut self, observation: Observation) -> Option<Reply> {
        let step = self.engine.step(&observation);
        if step.changed {
            let signal = observation.fact.of_signal();
            let stormy = signal.is_some_and(|it| it.comes_in_storms());
            let cause = match stormy && step.transitions.is_empty() {
                true => &mut self.minor_cause,
                false => &mut self.cause,
            };
            cause.get_or_insert(observation.at.boot);
        }
        if step.changed || step.worth_saving {
            self.unsaved.send_modify(|count| *count += 1);
        }
        if let Fact::Config(config) = &observation.fact {
            self.config.send_replace(Arc::clone(config));
        }
        self.metrics.observe(&observation, &step);
        self.recorder.rename(&step.renames);
        self.recorder.record(observation, &step.evidence_for);
        for request in step.requests {
            self.requests.post(request);
        }
        self.unannounced.extend(step.transitions);
        step.reply
    }

    /// Tells, by an Event and the log, why an operator's annotation has no effect.
    pub fn ignore(&mut self, why: String) {
        self.unannounced.push(Transition::Ignored(why));
    }

    /// Stores each transition's evidence, and sends its notice. It must run before the next input,
    /// while the engine and the recorder are as the transition's step left them.
    fn announce(&mut self) {
        for transition in self.unannounced.drain(..) {
            let why = self.recorder.on_transition(&transition, &self.engine);
            let notice = Notice {
                at: self.engine.now(),
                transition,
                why,
            };
            // This fails only if there is no receiver.
            let _ = self.notices.send(Arc::new(notice));
        }
    }

    fn publish(&mut self) {
        let now = clock::boot();
        let minor = self.minor_cause.take_if(|_| now >= self.minor_due);
        self.cause = self.cause.or(minor);
        if let Some(cause) = self.cause.take_if(|_| self.engine.is_ready()) {
            (self.minor_cause, self.minor_due) = (None, now + STORM_INTERVAL);
            let mut status = self.engine.status();
            status.warnings = self.warnings.clone();
            let snapshot = Snapshot {
                status,
                config: Arc::clone(self.engine.config()),
                cause,
                knows_node: self.engine.knows_node(),
            };
            self.snapshot.send_replace(Some(Arc::new(snapshot)));
        }
    }
}

/// The observations in the order of [`catch_up::order`], and then the visits.
fn in_order(batch: Vec<Input>, deadline: BootTime) -> Vec<Input> {
    let (mut backlog, mut visits) = (Vec::new(), Vec::new());
    for input in batch {
        match input {
            Input::Observation(observation) => backlog.push(observation),
            visit => visits.push(visit),
        }
    }
    catch_up::order(&mut backlog, deadline, clock::now());
    backlog
        .into_iter()
        .map(Input::Observation)
        .chain(visits)
        .collect()
}
