//! One pod: its latest sandbox, and the paths that it is stuck on.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{
    Alarm, Paths,
    capture::{Capture, FIRST_RETRY, Failure, Round},
    path::Vote,
    rules::{FAILING_AFTER, FORGET_AFTER, MAX_PER_POD, RETRY_WITHIN, RUNTIME},
    signatures::{Cause, Weight, recognize},
};
use crate::{
    config::Config,
    detectors::Context,
    facts::sandbox::{End, Run},
    ids::{Subject, Target},
    time::{BootTime, Span},
};

const RUNTIME_PATH: Target = Target::new_static(RUNTIME);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pod {
    namespace: SmolStr,
    sandbox: Sandbox,
    /// The container id before this one, for which a killed run's delegates may still start.
    previous: SmolStr,
    stuck: Vec<Stuck>,
    alarm: Alarm,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Sandbox {
    container: SmolStr,
    /// The ADDs under way: the process id, and whether it is for a secondary interface.
    adds: Vec<(u32, bool)>,
    /// When its last ADD ended, until `runtime` has its verdict.
    added: Option<BootTime>,
    failed: bool,
    secondary_failed: bool,
    deleted: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stuck {
    path: Target,
    primary: bool,
    since: BootTime,
    /// The process id and start of its latest run, while that lasts.
    running: Option<(u32, BootTime)>,
    /// When it last failed, and whether that was a hang.
    failure: Option<(BootTime, bool)>,
    text: Option<Arc<str>>,
    signature: Option<Cause>,
    heard: Option<Round>,
    vote: Option<Vote>,
}

/// What a pod acts on.
pub struct Scene<'a, 'b> {
    pub paths: &'a mut Paths,
    pub capture: &'a mut Capture,
    pub cx: &'a mut Context<'b>,
}

pub struct Ending<'a> {
    pub took: Span,
    pub end: End,
    pub text: Option<&'a Arc<str>>,
}

impl Sandbox {
    /// A secondary interface is at fault, or is what the run on `eth0` is waiting for.
    fn excuses_primary(&self) -> bool {
        self.secondary_failed || self.adds.iter().any(|(_, secondary)| *secondary)
    }

    /// Since when it has been the runtime's turn.
    fn ready(&self) -> Option<BootTime> {
        self.added.filter(|_| !self.failed && self.adds.is_empty())
    }
}

impl Pod {
    pub fn new(namespace: SmolStr) -> Self {
        Self {
            namespace,
            ..Self::default()
        }
    }

    /// `path` is `None` for loopback.
    pub fn start(&mut self, run: &Run, path: Option<&Target>, scene: &mut Scene<'_, '_>) {
        let now = scene.cx.now.boot;
        if run.container != self.sandbox.container {
            if run.container == self.previous {
                return;
            }
            self.replace_sandbox(run, scene);
        }
        if self.sandbox.adds.len() < MAX_PER_POD {
            let secondary = !run.is_primary() && !run.is_loopback();
            self.sandbox.adds.push((run.pid, secondary));
        } else {
            scene.cx.overflow("runs of one pod");
        }
        if let Some(path) = path
            && let Some(stuck) = self.stick(path, run.is_primary(), now, scene)
            && stuck.running.replace((run.pid, now)).is_none()
        {
            scene
                .paths
                .touch(path, |path| path.running = path.running.saturating_add(1));
        }
    }

    fn replace_sandbox(&mut self, run: &Run, scene: &mut Scene<'_, '_>) {
        let now = scene.cx.now.boot;
        // Had the time for a retry passed, its timer would have taken `added`.
        if self.sandbox.ready().is_some()
            && scene.paths.attempt(&RUNTIME_PATH, None, scene.cx)
            && let Some(stuck) = self.stick(&RUNTIME_PATH, false, now, scene)
        {
            stuck.failure = Some((now, false));
        }
        let sandbox = Sandbox {
            container: run.container.clone(),
            ..Sandbox::default()
        };
        self.previous = std::mem::replace(&mut self.sandbox, sandbox).container;
    }

    pub fn end(
        &mut self,
        run: &Run,
        path: Option<&Target>,
        ending: &Ending<'_>,
        scene: &mut Scene<'_, '_>,
    ) {
        let now = scene.cx.now.boot;
        let (current, failed) = (
            run.container == self.sandbox.container,
            !ending.end.is_success(),
        );
        if current {
            self.sandbox.adds.retain(|(pid, _)| *pid != run.pid);
            self.sandbox.added = Some(now);
        }
        let Some(path) = path else { return };
        if current && failed {
            self.sandbox.failed = true;
            self.sandbox.secondary_failed |= !run.is_primary();
        }
        if !failed || current && run.is_primary() && self.sandbox.excuses_primary() {
            // The end of an earlier sandbox's run says nothing of the run that is under way.
            let own = |stuck: &Stuck| stuck.running.is_none_or(|(pid, _)| pid == run.pid);
            return self.unstick(|stuck| stuck.path == *path && own(stuck), scene);
        }

        let began = BootTime(now.0.saturating_sub((BootTime(0) + ending.took).0));
        let Some(stuck) = self.stick(path, run.is_primary(), began, scene) else {
            return;
        };
        if stuck.running.take_if(|(pid, _)| *pid == run.pid).is_some() {
            scene
                .paths
                .touch(path, |path| path.running = path.running.saturating_sub(1));
        }
        let config = &scene.cx.config.sandbox;
        let hang = ending.end.is_kill() || ending.took >= config.hang_after();
        let before = stuck.failure.replace((now, hang));
        // Kills bring no new text, so an old one would excuse them for as long as the pod lives.
        if ending.end.is_kill() && before.is_some_and(|(_, hang)| hang) {
            (stuck.text, stuck.signature) = (None, None);
        }
        if let Some(text) = ending.text
            && stuck.text.as_ref() != Some(text)
        {
            stuck.signature = recognize(text, stuck.primary, config);
            stuck.text = Some(Arc::clone(text));
        }
        // A plugin that is killed writes nothing.
        if let Some(pod) = run.pod.as_ref().filter(|_| !ending.end.is_kill()) {
            let first_period = Span(ending.took.0.saturating_add(FIRST_RETRY.0));
            let failure = Failure {
                pod: &pod.uid,
                has_text: ending.text.is_some(),
                period: before.map_or(first_period, |(at, _)| now.since(at)),
                longest_rest: scene.paths.is_deciding(path).then(|| config.hang_after()),
            };
            scene.capture.note(&failure, &mut stuck.heard, now);
        }
    }

    pub fn delete(&mut self, container: &SmolStr) {
        self.sandbox.deleted |= *container == self.sandbox.container;
    }

    /// After a change of config.
    pub fn recognize_anew(&mut self, config: &Config) {
        for stuck in &mut self.stuck {
            let text = stuck.text.as_deref();
            stuck.signature = text.and_then(|text| recognize(text, stuck.primary, &config.sandbox));
        }
    }

    pub fn ring(&mut self) {
        self.alarm = Alarm::default();
    }

    /// Applies the passing of time, votes, and sets the timer. False if nothing is left to know.
    pub fn review(&mut self, uid: &SmolStr, scene: &mut Scene<'_, '_>) -> bool {
        let (now, config) = (scene.cx.now.boot, scene.cx.config);
        let mut started_at = self
            .sandbox
            .ready()
            .map(|at| at + config.span(RETRY_WITHIN));
        if started_at.take_if(|at| *at <= now).is_some() {
            self.sandbox.added = None;
            let on_runtime = |stuck: &Stuck| stuck.path == RUNTIME;
            // A pod that is deleted in mid-failure stops retrying too.
            if !(self.sandbox.deleted && self.stuck.iter().any(on_runtime)) {
                scene.paths.succeed(&RUNTIME_PATH, None, scene.cx);
                self.unstick(on_runtime, scene);
            }
        }
        let forget_after = config.span(FORGET_AFTER);
        let forget_at = |stuck: &Stuck| match (stuck.running, stuck.failure) {
            (None, Some((at, _))) => Some(at + forget_after),
            _ => None,
        };
        self.unstick(|stuck| forget_at(stuck).is_some_and(|at| at <= now), scene);

        // A hung run that outlives its sandbox, as after a restart of the runtime, holds up no pod.
        if self.sandbox.deleted {
            let hung = |(_, began): (u32, BootTime)| began + config.sandbox.hang_after() <= now;
            self.unstick(|stuck| stuck.running.is_some_and(hung), scene);
        }

        let mut next = started_at;
        for stuck in &mut self.stuck {
            let excused = stuck.primary && self.sandbox.excuses_primary();
            let hang_at = (stuck.running)
                .filter(|_| !excused)
                .map(|(_, began)| began + config.sandbox.hang_after());
            let overdue_at = stuck.since + config.span(FAILING_AFTER);
            let hangs = hang_at.is_some_and(|at| at <= now);
            stuck.vote(hangs, overdue_at <= now, &self.namespace, scene.paths);
            let overdue_at = stuck.vote.as_ref().map(|_| overdue_at);
            let times = [next, hang_at, overdue_at, forget_at(stuck)];
            next = times.into_iter().flatten().filter(|at| *at > now).min();
        }
        if self.stuck.is_empty() && next.is_none() && self.sandbox.adds.is_empty() {
            scene.cx.wake_at(&timer(uid), None);
            return false;
        }
        self.alarm.set([next], || timer(uid), scene.cx);
        true
    }

    fn stick(
        &mut self,
        path: &Target,
        primary: bool,
        since: BootTime,
        scene: &mut Scene<'_, '_>,
    ) -> Option<&mut Stuck> {
        if let Some(index) = self.stuck.iter().position(|stuck| stuck.path == *path) {
            return self.stuck.get_mut(index);
        }
        if self.stuck.len() >= MAX_PER_POD {
            scene.cx.overflow("paths of one pod");
            return None;
        }
        scene
            .paths
            .touch(path, |path| path.pods = path.pods.saturating_add(1));
        self.stuck.push(Stuck {
            path: path.clone(),
            primary,
            since,
            ..Stuck::default()
        });
        self.stuck.last_mut()
    }

    fn unstick(&mut self, chosen: impl Fn(&Stuck) -> bool, scene: &mut Scene<'_, '_>) {
        for stuck in self.stuck.extract_if(.., |stuck| chosen(stuck)) {
            scene.capture.forget(stuck.heard, scene.cx.now.boot);
            scene.paths.touch(&stuck.path, |path| {
                path.pods = path.pods.saturating_sub(1);
                path.running = path
                    .running
                    .saturating_sub(u32::from(stuck.running.is_some()));
                if let Some(vote) = &stuck.vote {
                    path.count(vote, &self.namespace, -1);
                }
            });
        }
    }
}

impl Stuck {
    /// The path's tally changes only when the vote does, so a retry costs it nothing.
    fn vote(&mut self, hangs: bool, long_stuck: bool, namespace: &SmolStr, paths: &mut Paths) {
        let hang = hangs || self.failure.is_some_and(|(_, hang)| hang);
        let cause = match &self.signature {
            _ if !hang && self.failure.is_none() => None,
            Some(signature) => Some(signature.clone()),
            None if self.path == RUNTIME => Some(Cause::RETRIES),
            None if !self.primary => Some(Cause::SECONDARY),
            None if hang => Some(Cause::HANG),
            None => Some(Cause::UNRECOGNIZED),
        };
        let vote = cause.map(|cause| Vote {
            overdue: long_stuck && matches!(cause.weight, Weight::Strong | Weight::Cluster),
            cause,
        });
        if vote != self.vote {
            paths.touch(&self.path, |path| {
                for (vote, change) in [(&self.vote, -1), (&vote, 1)] {
                    if let Some(vote) = vote {
                        path.count(vote, namespace, change);
                    }
                }
            });
            self.vote = vote;
        }
    }
}

/// A path's timer has a target, a pod's only a part, and the capture's neither.
pub fn timer(uid: &SmolStr) -> Subject {
    Subject::part(Target::default(), uid.clone())
}
