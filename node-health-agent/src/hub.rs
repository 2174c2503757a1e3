//! The hot path: takes observations, runs the engine, and publishes what comes out.
//!
//! It waits for nothing but its input and the engine's next deadline.

use std::{collections::BTreeMap, sync::Arc};

use node_health_core::{
    config::Config,
    engine::Engine,
    facts::{Fact, Observation, link::LinkFact},
    operator::{Command, Reply},
    status::Status,
    step::Transition,
    time::{BootTime, Moment, Span},
};
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use crate::{
    clock,
    outputs::{log, metrics::Metrics},
    recorder::Recorder,
    sensors::Requests,
};

/// A sensor that finds the queue full waits, so a backlog stays in its ring, where loss is counted.
const QUEUE: usize = 256;

/// Transitions that the writer of Events may lag behind by.
const NOTICES: usize = 256;

/// A storm of link events that only changes counts and wording is published this far apart, so that
/// neither we nor our clients are busy with it when a fault comes. A verdict never waits.
const STORM_PACE: Span = Span::millis(100);

/// The status at one moment, with the config that it was judged by.
#[derive(Debug)]
pub struct Snapshot {
    pub status: Status,
    pub config: Arc<Config>,
    /// When the first observation behind this change happened, by the kernel's timestamp.
    pub cause: BootTime,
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
    /// Set while the status has changes that are not yet published.
    cause: Option<BootTime>,
    /// The same for changes that may wait, and until when they do.
    minor_cause: Option<BootTime>,
    paced_until: BootTime,
    /// Of the last step. Their evidence and Events wait until the verdict has gone out.
    unfiled: Vec<Transition>,
    snapshot: watch::Sender<Option<Arc<Snapshot>>>,
    config: watch::Sender<Arc<Config>>,
    notices: broadcast::Sender<Arc<Notice>>,
    /// Counts the steps that are worth saving.
    unsaved: watch::Sender<u64>,
}

/// How sensors and outputs reach the hub.
#[derive(Clone)]
pub struct Handle {
    inputs: mpsc::Sender<Input>,
    snapshot: watch::Receiver<Option<Arc<Snapshot>>>,
    config: watch::Receiver<Arc<Config>>,
    notices: broadcast::Sender<Arc<Notice>>,
    unsaved: watch::Receiver<u64>,
    saved: watch::Sender<Saved>,
    pub requests: Requests,
    pub metrics: Arc<Metrics>,
}

/// How far the state file has caught up, or why it has not.
pub type Saved = (u64, Result<(), String>);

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
            paced_until: BootTime::default(),
            unfiled: Vec::new(),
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
            metrics: Arc::clone(&hub.metrics),
        };
        (handle, hub.run(receiver))
    }

    async fn run(mut self, mut inputs: mpsc::Receiver<Input>) {
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                biased;
                count = inputs.recv_many(&mut batch, QUEUE) => if count == 0 { return },
                () = clock::sleep_until(self.engine.next_deadline()) => {
                    batch.push(Input::Observation(Observation { at: clock::now(), fact: Fact::Tick }));
                }
                () = clock::sleep_until(self.minor_cause.map(|_| self.paced_until)) => {}
            }
            for input in batch.drain(..) {
                self.file();
                match input {
                    Input::Observation(observation) => drop(self.step(observation)),
                    Input::Visit(visit) => visit(&mut self),
                }
            }
            self.publish();
            if !self.unfiled.is_empty() {
                // The watchers' tasks run on this thread.
                tokio::task::yield_now().await;
                self.file();
            }
        }
    }

    fn step(&mut self, observation: Observation) -> Option<Reply> {
        let step = self.engine.step(&observation);
        if step.changed {
            let stormy = matches!(
                observation.fact,
                Fact::Link(LinkFact::State(_) | LinkFact::Edge { .. })
            );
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
        self.metrics.observe(&observation);
        self.recorder.record(observation, &step.about);
        step.requests
            .into_iter()
            .for_each(|request| self.requests.post(request));
        self.unfiled.extend(step.transitions);
        step.reply
    }

    /// Runs before the next input, so the engine and the recorder are as their step left them.
    fn file(&mut self) {
        for transition in self.unfiled.drain(..) {
            let why = self.recorder.file(&transition, &self.engine);
            // With no receiver there is no one to tell.
            let _ = self.notices.send(Arc::new(Notice {
                at: self.engine.now(),
                transition,
                why,
            }));
        }
    }

    fn publish(&mut self) {
        let now = clock::boot();
        let minor = self.minor_cause.take_if(|_| now >= self.paced_until);
        self.cause = self.cause.or(minor);
        if let Some(cause) = self.cause.take_if(|_| self.engine.is_ready()) {
            (self.minor_cause, self.paced_until) = (None, now + STORM_PACE);
            let status = Status {
                warnings: self.warnings.clone(),
                ..self.engine.status()
            };
            let config = Arc::clone(self.engine.config());
            self.snapshot.send_replace(Some(Arc::new(Snapshot {
                status,
                config,
                cause,
            })));
        }
    }
}

impl Handle {
    pub async fn tell(&self, fact: Fact) {
        self.observe(Observation {
            at: clock::now(),
            fact,
        })
        .await;
    }

    pub async fn observe(&self, observation: Observation) {
        // The hub ends only with the process.
        let _ = self.inputs.send(Input::Observation(observation)).await;
    }

    /// Runs `visit` on the hot path, between two steps. It must be quick.
    pub async fn visit<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Hub) -> T + Send + 'static,
    ) -> T {
        let (answer, answered) = oneshot::channel();
        let visit = Box::new(move |hub: &mut Hub| drop(answer.send(visit(hub))));
        let _ = self.inputs.send(Input::Visit(visit)).await;
        match answered.await {
            Ok(answer) => answer,
            Err(_) => std::future::pending().await,
        }
    }

    /// Carries out a command. The second result says whether its effect is on disk.
    pub async fn command(&self, command: Command) -> (Reply, Result<(), String>) {
        let (reply, needed) = self
            .visit(|hub| {
                let reply = hub.step(Observation {
                    at: clock::now(),
                    fact: Fact::Command(command),
                });
                (
                    reply.expect("the engine answers every command"),
                    *hub.unsaved.borrow(),
                )
            })
            .await;
        let mut saved = self.saved.subscribe();
        let saved = saved.wait_for(|(count, _)| *count >= needed).await;
        (
            reply,
            saved
                .map_err(|error| error.to_string())
                .and_then(|saved| saved.1.clone()),
        )
    }

    /// Sets or ends the one warning on a topic, which `status` shows. A change is logged.
    pub async fn warn(&self, topic: &'static str, warning: Option<String>) {
        let new = warning.clone();
        let old = self.visit(move |hub| {
            let old = match new.clone() {
                Some(new) => hub.warnings.insert(topic.into(), new),
                None => hub.warnings.remove(topic),
            };
            if old != new {
                hub.cause.get_or_insert_with(clock::boot);
            }
            old
        });
        log::warning(topic, old.await, warning);
    }

    /// Waits for the first verdict.
    pub async fn snapshots(&self) -> Snapshots {
        let mut receiver = self.snapshot.clone();
        if receiver.wait_for(Option::is_some).await.is_err() {
            std::future::pending::<()>().await;
        }
        receiver.mark_changed();
        Snapshots(receiver)
    }

    /// `None` before the first verdict.
    pub fn snapshot(&self) -> Option<Arc<Snapshot>> {
        self.snapshot.borrow().clone()
    }

    pub fn config(&self) -> watch::Receiver<Arc<Config>> {
        self.config.clone()
    }

    pub fn notices(&self) -> broadcast::Receiver<Arc<Notice>> {
        self.notices.subscribe()
    }

    pub(crate) fn saving(&self) -> (watch::Receiver<u64>, watch::Sender<Saved>) {
        (self.unsaved.clone(), self.saved.clone())
    }
}

/// The snapshots from the first verdict on. A slow reader skips to the newest.
#[derive(Clone)]
pub struct Snapshots(watch::Receiver<Option<Arc<Snapshot>>>);

impl Snapshots {
    pub fn latest(&self) -> Arc<Snapshot> {
        self.0
            .borrow()
            .clone()
            .expect("made only once there is a snapshot")
    }

    /// The present snapshot at first, then each change. Cancel-safe.
    pub async fn next(&mut self) -> Arc<Snapshot> {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
        self.latest()
    }
}

/// Runs `task` for the part of the config that `select` picks, and anew whenever that changes.
pub async fn with_config<T: PartialEq + Clone, F: Future<Output = ()>>(
    hub: &Handle,
    select: impl Fn(&Config) -> T,
    task: impl Fn(T) -> F,
) {
    let mut config = hub.config();
    loop {
        let part = select(&config.borrow_and_update());
        let run = async {
            task(part.clone()).await;
            std::future::pending().await
        };
        let changed = async {
            config
                .wait_for(|config| select(config) != part)
                .await
                .is_ok()
        };
        tokio::select! {
            () = run => {}
            alive = changed => if !alive { return },
        }
    }
}
