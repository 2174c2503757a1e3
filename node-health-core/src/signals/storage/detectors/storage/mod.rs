//! Judges faults of disks and filesystems by what each holds.
//!
//! A fault is noted under the kernel's name for its device, and judged only once the layout has been
//! read after it: the device may be new, or on its way out.

mod drives;
mod filesystems;
mod io_errors;
mod kinds;

use std::sync::Arc;

use self::{drives::Drives, filesystems::Filesystems, io_errors::IoErrors, kinds::*};
use crate::signals::{
    kmsg::LogLine,
    prelude::*,
    storage::{
        Event, Failure, Layout, NVME_SENSOR, ReadLayout, Report, SENSOR, StorageFact, visible_disk,
    },
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Storage {
    /// `None` until the first reading of this boot.
    layout: Option<Arc<Layout>>,
    io_errors: IoErrors,
    filesystems: Filesystems,
    drives: Drives,
}

impl Storage {
    fn on_report(&mut self, report: Report, line: &LogLine, cx: &mut Context<'_>) {
        let (Report { device, event }, time) = (report, line.time(cx.now.boot));
        let seen = (Source::Log, line.count(), time);
        match event {
            Event::IoError(kind) => self.io_errors.add(&device, kind, seen, cx),
            Event::Failed(failure) => self.filesystems.add(&device, failure, seen, cx),
            Event::Mounted => self.filesystems.mounted(&device, time),
            // An old line's name may be another drive's by now.
            Event::ControllerDead => self.drives.died(&device, line.in_first_read),
        }
        if event != Event::Mounted {
            self.add_evidence(&device, cx);
        }
    }

    fn add_evidence(&self, device: &Target, cx: &mut Context<'_>) {
        let layout = self.layout.as_deref();
        let target = layout.map(|it| match it.filesystems.contains_key(device) {
            true => it.target_of_filesystem(device),
            false => it.target_of_disk(&visible_disk(device)),
        });
        let target = self.drives.target_of(device).or(target);
        cx.add_evidence(target.as_ref().unwrap_or(device));
    }

    fn on_storage(&mut self, fact: &StorageFact, cx: &mut Context<'_>) {
        let now = cx.now.boot;
        match fact {
            StorageFact::Layout(layout) => {
                let before = self.layout.replace(Arc::clone(layout));
                self.io_errors.on_layout(layout, now);
                self.filesystems.on_layout(before.as_deref(), layout, cx);
                self.drives.on_layout(before.as_deref(), layout, cx);
                if layout.is_cut {
                    cx.overflow("disks and mounts");
                }
                if before.as_ref() != Some(layout) {
                    cx.save();
                }
            }
            StorageFact::IoErrors { disk, kind, count } => {
                self.io_errors
                    .add(disk, kind, (Source::Probe, *count, now), cx);
                self.add_evidence(disk, cx);
            }
            StorageFact::FilesystemErrors {
                device,
                is_shutdown,
                count,
            } => {
                let failure = if *is_shutdown {
                    Failure::ShutDown
                } else {
                    Failure::Error
                };
                self.filesystems
                    .add(device, failure, (Source::Probe, *count, now), cx);
                self.add_evidence(device, cx);
            }
            StorageFact::Controllers(controllers) => self.drives.on_controllers(controllers, cx),
        }
    }

    fn judge(&mut self, cx: &mut Context<'_>) {
        if let Some(layout) = &self.layout {
            self.drives.judge(layout, cx);
            self.io_errors.judge(layout, cx);
            self.filesystems.judge(layout, cx);
        }
    }
}

impl Detector for Storage {
    fn kinds() -> &'static [&'static AlertKind] {
        &[FILESYSTEM_FAILED, DISK_ERRORS, DISK_FAILING]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match (fact, LogLine::parsed(fact, Report::parse)) {
            (_, Some((line, report))) => self.on_report(report, line, cx),
            (Fact::Storage(fact), _) => self.on_storage(fact, cx),
            (Fact::Topology(_), _) => self.drives.on_topology(cx),
            (Fact::Config(config) | Fact::Started { config, .. }, _)
                if !config.runs(NVME_SENSOR) =>
            {
                self.drives.forget_controllers();
            }
            (Fact::Config(_), _) => {}
            _ => return,
        }
        self.judge(cx);
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        if cx.can_confirm_by(SENSOR, subject) {
            cx.request(ReadLayout);
            self.judge(cx);
        }
    }

    fn on_operator_clear(&mut self, id: &str, subject: &Subject, cx: &mut Context<'_>) {
        if id == FILESYSTEM_FAILED.id {
            self.filesystems.forget(&subject.part);
        } else if id == DISK_ERRORS.id {
            self.io_errors.forget(&subject.part);
        } else {
            self.drives.forget(&subject.target);
        }
        self.judge(cx);
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let layout = self.layout.as_deref();
        layout.map_or_else(Vec::new, |it| self.io_errors.pending(it, now, config))
    }
}
