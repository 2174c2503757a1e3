//! All paths, and which of them the present step has touched.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smol_str::{SmolStr, SmolStrBuilder};

use super::{SANDBOX_FAILING, path::Path, rules::MAX_PATHS};
use crate::{
    detectors::Context,
    facts::sandbox::Run,
    ids::{Subject, Target},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Paths {
    pub all: BTreeMap<Target, Path>,
    /// Reviewed together once the pods have voted, so that no clock stops on a half-made tally.
    #[serde(skip)]
    touched: Vec<Target>,
}

/// The name of a run's path, such as `bridge/eth0`, and the entry of `sandbox.paths` in it.
pub fn name<'a>(run: &Run, cx: &Context<'a>) -> (Target, Option<&'a SmolStr>) {
    let mut splits = cx.config.sandbox.paths.iter();
    let split = (run.pod.as_ref()).and_then(|pod| splits.find(|split| split.matches(pod)));
    let mut name = SmolStrBuilder::new();
    name.push_str(&run.plugin);
    name.push('/');
    name.push_str(&run.interface);
    if let Some(split) = split {
        name.push('/');
        name.push_str(&split.name);
    }
    (name.finish(), split.map(|split| &split.name))
}

impl Paths {
    /// Notes that the present fact is a try on this path. False if there is no room for the path.
    pub fn attempt(
        &mut self,
        target: &Target,
        split: Option<&SmolStr>,
        cx: &mut Context<'_>,
    ) -> bool {
        if !self.all.contains_key(target) {
            if self.all.len() >= MAX_PATHS {
                self.discard(Path::is_idle, cx);
            }
            if self.all.len() >= MAX_PATHS {
                cx.overflow("sandbox paths");
                return false;
            }
            self.all.entry(target.clone()).or_default().split = split.cloned();
        }
        cx.about(target);
        self.touch(target, |path| path.last_attempt = cx.now.boot);
        true
    }

    pub fn succeed(&mut self, target: &Target, split: Option<&SmolStr>, cx: &mut Context<'_>) {
        if self.attempt(target, split, cx) {
            self.touch(target, |path| path.succeed(target, cx));
        }
    }

    pub fn touch(&mut self, target: &Target, change: impl FnOnce(&mut Path)) {
        if let Some(path) = self.all.get_mut(target) {
            change(path);
            if !self.touched.contains(target) {
                self.touched.push(target.clone());
            }
        }
    }

    pub fn touch_all(&mut self) {
        self.touched = self.all.keys().cloned().collect();
    }

    pub fn is_deciding(&self, target: &Target) -> bool {
        self.all.get(target).is_some_and(Path::is_deciding)
    }

    /// Drops paths with their alerts and timers. No pod may be stuck on them.
    pub fn discard(&mut self, chosen: impl Fn(&Path) -> bool, cx: &mut Context<'_>) {
        for (target, mut path) in self.all.extract_if(.., |_, path| chosen(path)) {
            path.unwedge(&target, cx);
            let subject = Subject::whole(target);
            cx.clear(&SANDBOX_FAILING, &subject);
            cx.wake_at(&subject, None);
        }
    }

    pub fn review(&mut self, cx: &mut Context<'_>) {
        for target in self.touched.drain(..) {
            if let Some(path) = self.all.get_mut(&target) {
                path.review(&target, cx);
            }
        }
    }
}
