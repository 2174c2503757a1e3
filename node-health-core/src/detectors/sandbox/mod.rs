//! `SandboxFailing` and `SandboxWedged`: the node is Ready, but cannot give pods a network.
//!
//! Each stuck pod casts a vote on its path, and each path keeps a tally, a clock and its alerts.
//! A run touches one pod and its paths, however many other pods are stuck. `docs/sandbox.md` states
//! the rule.

mod capture;
mod path;
mod paths;
mod pod;
mod rules;
mod signatures;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use smol_str::SmolStr;

pub use self::rules::{FAILING, WEDGED};
use self::{
    capture::Capture,
    path::Path,
    paths::Paths,
    pod::{Ending, Pod, Scene},
    rules::{FORGET_AFTER, MAX_PODS, RUNTIME, SANDBOX_FAILING, SANDBOX_WEDGED},
};
use super::{Context, Detector, Pending};
use crate::{
    HashMap,
    alerts::AlertKind,
    config::Config,
    facts::{
        Fact,
        sandbox::{Run, SandboxFact, SandboxRequest, Verb},
    },
    ids::Subject,
    inventory::Inventory,
    sensor::Sensor,
    step::Request,
    time::BootTime,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sandbox {
    /// By UID. No outcome depends on their order.
    #[serde(serialize_with = "sorted")]
    pods: HashMap<SmolStr, Pod>,
    paths: Paths,
    capture: Capture,
    /// The capture's deadline, as the sensor and the timer last heard it.
    capturing_until: Option<BootTime>,
}

fn sorted<S: Serializer>(pods: &HashMap<SmolStr, Pod>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pods.iter().collect::<BTreeMap<_, _>>())
}

/// When a timer is set for. It only ever moves earlier: one that rings too soon is set again, which
/// is cheaper than moving it at each retry.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Alarm(Option<BootTime>);

impl Alarm {
    fn set(
        &mut self,
        times: impl IntoIterator<Item = Option<BootTime>>,
        subject: impl FnOnce() -> Subject,
        cx: &mut Context<'_>,
    ) {
        let ahead = times.into_iter().flatten().filter(|at| *at > cx.now.boot);
        let next = ahead.min();
        if next.is_some_and(|next| self.0.is_none_or(|set| next < set)) {
            self.0 = next;
            cx.wake_at(&subject(), next);
        }
    }
}

impl Sandbox {
    /// A start has no `ending`.
    fn on_run(&mut self, run: &Run, ending: Option<&Ending<'_>>, cx: &mut Context<'_>) {
        if run.verb == Verb::Del
            && let Some(pod) = &run.pod
        {
            self.review_pod(&pod.uid, cx, |pod| pod.delete(&run.container));
        }
        if run.verb != Verb::Add || run.delegate {
            return;
        }
        let mut path = None;
        if !run.is_loopback() {
            let (target, split) = paths::name(run, cx);
            if !self.paths.attempt(&target, split, cx) {
                // The sandbox's failures go unseen, so its retries must not be the runtime's.
                return self.lose_sight_of_runtime();
            }
            if ending.is_some_and(|ending| ending.end.is_success()) {
                self.paths.touch(&target, |path| path.succeed(&target, cx));
            }
            path = Some(target);
        }
        let Some(named) = &run.pod else { return };
        if self.pods.len() >= MAX_PODS && !self.pods.contains_key(&named.uid) {
            cx.overflow("sandbox pods");
            return self.lose_sight_of_runtime();
        }
        let pod = (self.pods.entry(named.uid.clone()))
            .or_insert_with(|| Pod::new(named.namespace.clone()));
        let mut scene = Scene {
            paths: &mut self.paths,
            capture: &mut self.capture,
            cx,
        };
        match ending {
            None => pod.start(run, path.as_ref(), &mut scene),
            Some(ending) => pod.end(run, path.as_ref(), ending, &mut scene),
        }
        if !pod.review(&named.uid, &mut scene) {
            self.pods.remove(&named.uid);
        }
    }

    /// A sandbox that is not followed may be a success there.
    fn lose_sight_of_runtime(&mut self) {
        self.paths.touch(&RUNTIME.into(), Path::stop_clock);
    }

    fn review_pod(&mut self, uid: &SmolStr, cx: &mut Context<'_>, first: impl FnOnce(&mut Pod)) {
        let Some(pod) = self.pods.get_mut(uid) else {
            return;
        };
        first(pod);
        let mut scene = Scene {
            paths: &mut self.paths,
            capture: &mut self.capture,
            cx,
        };
        if !pod.review(uid, &mut scene) {
            self.pods.remove(uid);
        }
    }

    /// A success may have gone unseen.
    fn start_afresh(&mut self, cx: &mut Context<'_>) {
        for (uid, _) in self.pods.drain() {
            cx.wake_at(&pod::timer(&uid), None);
        }
        self.capture = Capture::default();
        for path in self.paths.all.values_mut() {
            path.start_afresh(cx.now.boot, cx.config.span(FORGET_AFTER));
        }
    }

    fn configure(&mut self, cx: &mut Context<'_>) {
        let config = cx.config;
        // No success can come on a path that config no longer makes.
        let gone = |path: &Path| {
            let made = |name: &SmolStr| config.sandbox.paths.iter().any(|own| own.name == *name);
            path.split.as_ref().is_some_and(|name| !made(name))
        };
        if self.paths.all.values().any(gone) {
            self.start_afresh(cx);
            self.paths.discard(gone, cx);
        }
        let mut uids: Vec<_> = self.pods.keys().cloned().collect();
        uids.sort_unstable();
        for uid in &uids {
            self.review_pod(uid, cx, |pod| pod.recognize_anew(config));
        }
    }

    fn conclude(&mut self, cx: &mut Context<'_>) {
        self.paths.review(cx);
        let until = self.capture.deadline();
        let before = std::mem::replace(&mut self.capturing_until, until);
        if until != before {
            cx.wake_at(&Subject::default(), until);
        }
        if until.is_some() != before.is_some() {
            cx.request(Request::Sandbox(SandboxRequest {
                capture_text: until.is_some(),
            }));
        }
    }
}

impl Detector for Sandbox {
    const KINDS: &[&AlertKind] = &[&SANDBOX_FAILING, &SANDBOX_WEDGED];

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match fact {
            Fact::Sandbox(SandboxFact::Started(run)) => self.on_run(run, None, cx),
            Fact::Sandbox(SandboxFact::Ended {
                run,
                took,
                end,
                text,
            }) => {
                let (took, end, text) = (*took, *end, text.as_ref());
                self.on_run(run, Some(&Ending { took, end, text }), cx);
            }
            Fact::Sandbox(SandboxFact::ScanGaveUp) => cx.overflow("environment scan"),
            Fact::Sandbox(SandboxFact::TooManyRuns) => {
                cx.overflow("running plugins");
                self.start_afresh(cx);
            }
            Fact::Started { .. } => {
                self.start_afresh(cx);
                self.configure(cx);
            }
            Fact::Config(_) if !cx.config.runs(Sensor::Sandbox) => self.start_afresh(cx),
            Fact::Config(_) => self.configure(cx),
            Fact::Lost { sensor, .. } if *sensor == Sensor::Sandbox => self.start_afresh(cx),
            Fact::Sensor { sensor, state, .. } if *sensor == Sensor::Sandbox && !state.sees() => {
                self.start_afresh(cx);
            }
            Fact::Node(_) => {}
            _ => return,
        }
        if !matches!(
            fact,
            Fact::Sandbox(SandboxFact::Started(_) | SandboxFact::Ended { .. })
        ) {
            self.paths.touch_all();
        }
        self.conclude(cx);
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        if !subject.target.is_empty() {
            self.paths.touch(&subject.target, Path::ring);
        } else if !subject.part.is_empty() {
            self.review_pod(&subject.part, cx, Pod::ring);
        } else {
            self.capture.close(cx.now.boot);
        }
        self.conclude(cx);
    }

    fn on_release(&mut self, id: &str, subject: &Subject, cx: &mut Context<'_>) {
        self.paths.touch(&subject.target, |path| match id {
            WEDGED => path.unwedge(&subject.target, cx),
            _ => path.release_warning(),
        });
        self.conclude(cx);
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let paths = self.paths.all.iter();
        paths
            .filter_map(|(target, path)| Some((target.clone(), path.pending(now, config)?)))
            .collect()
    }
}
