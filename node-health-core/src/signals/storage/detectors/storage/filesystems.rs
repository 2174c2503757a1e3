//! `FilesystemFailed`.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

use super::kinds::*;
use crate::signals::{
    prelude::*,
    storage::{Failure, Filesystem, Layout, ReadLayout},
};

/// A workload can break any number of loop images. So at this bound a fault is dropped only if its
/// filesystem is no system one.
const MAX_FAILED: usize = 1024;

/// A reading that comes sooner after a fault may have begun before its filesystem was mounted. And
/// a volume that is being detached is unmounted within this time.
const SETTLE: Span = Span::secs(3);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filesystems {
    failed: BTreeMap<SmolStr, Failed>,
    /// Those that were writable when first seen. Many roots are so only while they are being updated.
    were_writable: BTreeSet<SmolStr>,
    system: BTreeSet<SmolStr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Failed {
    failure: Failure,
    sources: TwoSources,
    /// When it last happened, and when the agent first learnt of it.
    time: BootTime,
    noted: BootTime,
    /// The filesystem's and its target, as first read after that. The target is kept, since the
    /// disk may go while the filesystem stays mounted.
    mount: Option<(u64, Target)>,
    has_settled: bool,
}

impl Filesystems {
    pub fn add(
        &mut self,
        device: &SmolStr,
        failure: Failure,
        (source, count, time): (Source, u64, BootTime),
        cx: &mut Context<'_>,
    ) {
        if !self.failed.contains_key(device) {
            cx.request(ReadLayout);
        }
        if let Some(failed) = self.note(device, failure, time, cx)
            && failure == Failure::Error
        {
            // A workload chooses how many loop devices there are.
            let name = if device.starts_with("loop") {
                "loop"
            } else {
                device
            };
            cx.count(
                "filesystem-error",
                name,
                failed.sources.add(source, count, time),
            );
        }
    }

    fn note(
        &mut self,
        device: &SmolStr,
        failure: Failure,
        time: BootTime,
        cx: &mut Context<'_>,
    ) -> Option<&mut Failed> {
        let is_known = self.failed.contains_key(device) || self.system.contains(device);
        if self.failed.len() >= MAX_FAILED && !is_known {
            cx.overflow("failed filesystems");
            return None;
        }
        let failed = self.failed.entry(device.clone()).or_insert(Failed {
            failure,
            sources: TwoSources::default(),
            time,
            noted: cx.now.boot,
            mount: None,
            has_settled: false,
        });
        (failed.failure, failed.time) = (failed.failure.max(failure), failed.time.max(time));
        if let Some((_, target)) = &failed.mount {
            cx.recur_at(FILESYSTEM_FAILED, target, time);
        }
        Some(failed)
    }

    /// The log says that the device was mounted at this time, so an earlier fault was another mount's.
    pub fn mounted(&mut self, device: &SmolStr, time: BootTime) {
        if self.failed.get(device).is_some_and(|it| it.time <= time) {
            self.failed.remove(device);
        }
    }

    pub fn on_layout(&mut self, before: Option<&Layout>, layout: &Layout, cx: &mut Context<'_>) {
        let (now, booted) = (cx.now.boot, cx.now.at(BootTime(0)).wall);
        self.failed.retain(
            |name, failed| match (layout.filesystems.get(name), &failed.mount) {
                (Some(now), Some((instance, _))) => now.instance == *instance,
                (None, Some(_)) => false,
                (found, None) => found.is_some() || now.since(failed.noted) < SETTLE,
            },
        );
        let system = layout.filesystems.iter().filter(|(_, it)| it.is_system);
        self.system = system.map(|(name, _)| name.clone()).collect();
        let mut were_writable = BTreeSet::new();
        for (name, filesystem) in &layout.filesystems {
            let last = before.and_then(|it| it.filesystems.get(name));
            let last = last.filter(|it| it.instance == filesystem.instance);
            // The count stays on the disk until an fsck, so a new mount's is only a baseline.
            let has_erred = match last {
                Some(last) => filesystem.errors > last.errors,
                None => before.is_none() && filesystem.last_error > Some(booted),
            };
            if filesystem.is_shut_down || has_erred {
                let failure = if has_erred {
                    Failure::Error
                } else {
                    Failure::ShutDown
                };
                self.note(name, failure, now, cx);
                cx.add_evidence(&layout.target_of_filesystem(name));
            }
            if last.map_or(!filesystem.is_read_only, |_| {
                self.were_writable.contains(name)
            }) {
                were_writable.insert(name.clone());
            }
            if let Some(failed) = self.failed.get_mut(name) {
                let known = before.filter(|_| last.is_some()).unwrap_or(layout);
                let mount = || (filesystem.instance, known.target_of_filesystem(name));
                failed.mount.get_or_insert_with(mount);
                failed.has_settled |= now.since(failed.noted) >= SETTLE;
            }
        }
        self.were_writable = were_writable;
    }

    pub fn forget(&mut self, device: &str) {
        self.failed.remove(device);
        self.were_writable.remove(device);
    }

    pub fn judge(&mut self, layout: &Layout, cx: &mut Context<'_>) {
        let checks = self.failed.values().map(|it| it.noted + SETTLE);
        let due = checks.filter(|check| *check > cx.now.boot).min();
        cx.set_timer(&Subject::part("", FILESYSTEM_FAILED.id), due);
        let findings = layout.filesystems.iter().filter_map(|(name, filesystem)| {
            let failed = self
                .failed
                .get(name)
                .filter(|it| filesystem.is_system || it.has_settled);
            let failed = failed.and_then(|it| Some((it.failure, it.mount.clone()?.1)));
            let turned = filesystem.is_system
                && filesystem.is_read_only
                && self.were_writable.contains(name);
            let turned = turned.then(|| (Failure::ReadOnly, layout.target_of_filesystem(name)));
            let (failure, target) = failed.or(turned)?;
            let finding = finding(name, filesystem, failure, layout);
            Some((Subject::part(target, name.clone()), finding))
        });
        cx.set_findings(FILESYSTEM_FAILED, findings.collect());
    }
}

fn finding(name: &str, filesystem: &Filesystem, failure: Failure, layout: &Layout) -> Finding {
    let what = match failure {
        Failure::Error => "has met an error",
        Failure::ReadOnly => "has turned read-only",
        Failure::ShutDown => "has shut down",
    };
    let device = match &filesystem.disks[..] {
        [disk] if disk == name => layout.name_with_serial(disk),
        [disk] => format!("{name} of {}", layout.name_with_serial(disk)),
        _ => name.to_owned(),
    };
    let (kind, mounts) = (&filesystem.kind, filesystem.mounts.join(" and "));
    let message = format!("{kind} on {device}, which holds {mounts}, {what}; unmount and check it");
    Finding::new(critical_if(filesystem.is_system), Action::None, message)
}
