//! `DiskErrors`.

use std::collections::BTreeMap;

use smol_str::SmolStr;

use super::kinds::*;
use crate::signals::{
    prelude::*,
    storage::{Layout, ReadLayout, SENSOR, visible_disk},
};

/// A volume that is being detached fails its last requests, and is gone within this time.
const DETACH: Span = Span::secs(3);

const DISKS: Bound = Bound {
    name: "disks with errors",
    max: 1024,
    sensor: SENSOR,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IoErrors(BTreeMap<SmolStr, Errors>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Errors {
    sources: TwoSources,
    window: Window,
    /// That of the first.
    kind: SmolStr,
    /// When the agent learnt of the first.
    noted: BootTime,
    /// The disk's, as first read after that.
    instance: Option<u64>,
    /// The disk was still there when it would have been detached.
    stayed: bool,
    /// There have been enough for a critical alert.
    were_many: bool,
}

impl IoErrors {
    pub fn add(
        &mut self,
        disk: &str,
        kind: &str,
        (source, count, time): (Source, u64, BootTime),
        cx: &mut Context<'_>,
    ) {
        let (disk, window) = (visible_disk(disk), cx.config.span(WINDOW));
        if cx.now.boot.since(time) >= window || !cx.has_room(&self.0, &disk, DISKS) {
            return;
        }
        let errors = self.0.entry(disk.clone()).or_insert_with(|| {
            cx.request(ReadLayout);
            Errors {
                kind: kind.into(),
                noted: cx.now.boot,
                ..Errors::default()
            }
        });
        let news = errors.sources.add(source, count, time);
        if news > 0 {
            // The log's old lines may come after the probe's new events.
            let time = errors
                .window
                .last_time()
                .map_or(time, |last| last.max(time));
            errors.window.add(news, time, window);
            errors.were_many |= errors.window.sum(time, window) >= cx.config.count(ERRORS);
            cx.count("disk-error", &disk, news);
        }
    }

    pub fn on_layout(&mut self, layout: &Layout, now: BootTime) {
        self.0.retain(|name, errors| {
            let is_late = now.since(errors.noted) >= DETACH;
            errors.stayed |= is_late;
            match layout.disks.get(name) {
                Some(disk) => *errors.instance.get_or_insert(disk.instance) == disk.instance,
                // This reading may have begun before the disk came.
                None => !is_late && errors.instance.is_none(),
            }
        });
    }

    pub fn forget(&mut self, disk: &str) {
        self.0.remove(disk);
    }

    pub fn judge(&mut self, layout: &Layout, cx: &mut Context<'_>) {
        let (now, window) = (cx.now.boot, cx.config.span(WINDOW));
        let end = |errors: &Errors| errors.window.last_time().unwrap_or_default() + window;
        self.0.retain(|_, errors| now < end(errors));
        let due = self.0.values().map(|errors| match errors.noted + DETACH {
            check if check > now => check,
            _ => end(errors),
        });
        cx.set_timer(&Subject::part("", DISK_ERRORS.id), due.min());
        let findings = self.0.iter().filter_map(|(disk, errors)| {
            errors.instance?;
            let target = layout.target_of_disk(disk);
            let is_system = layout.is_system(disk);
            let (title, kind) = (layout.title(disk), &errors.kind);
            let message = format!("{title} has had {kind} errors; see its SMART log and its link");
            let severity = critical_if(is_system && errors.were_many);
            let finding = Finding::new(severity, Action::None, message);
            (is_system || errors.stayed).then(|| (Subject::part(target, disk.clone()), finding))
        });
        cx.set_findings(DISK_ERRORS, findings.collect());
    }

    pub fn pending(&self, layout: &Layout, now: BootTime, config: &Config) -> Vec<Pending> {
        let (limit, window) = (config.count(ERRORS), config.span(WINDOW));
        let near = self.0.iter().filter_map(|(disk, errors)| {
            let count = errors.window.sum_below(limit, now, window)?;
            let why = format!("{count} of {limit} I/O errors in {window} for a critical alert");
            Some((layout.target_of_disk(disk), why)).filter(|_| layout.is_system(disk))
        });
        near.collect()
    }
}
