//! `MemoryErrors` and `MemoryUncorrectable`.

use std::{collections::BTreeMap, mem};

use smol_str::SmolStr;

use super::kinds::*;
use crate::signals::{
    memory::{DimmCounts, SENSOR},
    prelude::*,
};

const DIMMS: Bound = Bound {
    name: "DIMMs with errors",
    max: 512,
    sensor: SENSOR,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Dimms {
    /// The totals that have been judged, of the DIMMs that have any.
    totals: BTreeMap<SmolStr, DimmCounts>,
    /// When those were read; before the first reading, the boot.
    read_at: BootTime,
    /// Whether this run of the agent has had a reading.
    is_live: bool,
    /// EDAC then counts the errors that machine checks tell of too.
    has_edac: bool,
    /// Corrected errors by DIMM. Those that no EDAC driver has placed are the node's.
    corrected: BTreeMap<Target, Window>,
}

impl Dimms {
    pub fn start(&mut self) {
        self.is_live = false;
    }

    pub fn on_reading(&mut self, dimms: &BTreeMap<SmolStr, DimmCounts>, cx: &mut Context<'_>) {
        let unseen = cx
            .now
            .boot
            .since(mem::replace(&mut self.read_at, cx.now.boot));
        // Errors from while no agent ran count only for their mean in a window, which one had at least.
        let windows = match mem::replace(&mut self.is_live, true) {
            true => 1,
            false => unseen
                .0
                .as_secs()
                .div_ceil(cx.config.span(WINDOW).0.as_secs().max(1)),
        };
        self.has_edac = !dimms.is_empty();
        let before = mem::take(&mut self.totals);
        for (label, now) in dimms.iter().filter(|it| *it.1 != DimmCounts::default()) {
            if !cx.has_room(&self.totals, label, DIMMS) {
                break;
            }
            self.totals.insert(label.clone(), *now);
            let before = before.get(label).copied().unwrap_or_default();
            // A total that has fallen was reset.
            let rise = |now: u64, before: u64| now.checked_sub(before).unwrap_or(now);
            let corrected = rise(now.corrected, before.corrected);
            let uncorrected = rise(now.uncorrected, before.uncorrected);
            cx.count("memory-corrected", label, corrected);
            cx.count("memory-uncorrected", label, uncorrected);
            self.add(label, corrected / windows.max(1), cx.now.boot, cx);
            if uncorrected > 0 {
                uncorrectable(label, cx.now.boot, cx);
            }
        }
        if self.totals != before {
            cx.save();
        }
    }

    /// Corrected errors of no known DIMM.
    pub fn add_unplaced(&mut self, count: u64, time: BootTime, cx: &mut Context<'_>) {
        if !self.has_edac {
            cx.count("memory-corrected", "", count);
            self.add(&Target::default(), count, time, cx);
        }
    }

    fn add(&mut self, label: &Target, count: u64, time: BootTime, cx: &mut Context<'_>) {
        let (limit, window) = (cx.config.count(ERRORS), cx.config.span(WINDOW));
        let is_old = cx.now.boot.since(time) >= window;
        if count == 0 || is_old || !cx.has_room(&self.corrected, label, DIMMS) {
            return;
        }
        let errors = self.corrected.entry(label.clone()).or_default();
        errors.add(count, time, window);
        cx.add_evidence(label);
        if errors.sum(time, window) >= limit {
            let (subject, title) = (Subject::whole(label.clone()), title(label));
            let message = format!(
                "{title} has had {limit} or more corrected errors in {window}; plan to replace it"
            );
            cx.raise(
                MEMORY_ERRORS,
                &subject,
                Finding::warning(Action::None, message),
            );
            cx.set_timer(&subject, Some(time + window));
        }
    }

    pub fn forget(&mut self, label: &Target) {
        self.corrected.remove(label);
    }

    pub fn pending(&self, now: BootTime, config: &Config) -> Vec<Pending> {
        let (limit, window) = (config.count(ERRORS), config.span(WINDOW));
        let near = self.corrected.iter().filter_map(|(label, errors)| {
            let count = errors.sum_below(limit, now, window)?;
            let why = format!("{count} of {limit} corrected memory errors in {window}");
            Some((label.clone(), why))
        });
        near.collect()
    }
}

fn title(label: &str) -> String {
    match label {
        "" => "a DIMM that the kernel cannot name".into(),
        label => format!("the memory at {label}"),
    }
}

/// One error is told by the machine check, by the lost page and by EDAC. Only EDAC names the DIMM,
/// so its alert takes the place of the node's.
pub fn uncorrectable(label: &Target, time: BootTime, cx: &mut Context<'_>) {
    let standing = cx.subjects(MEMORY_UNCORRECTABLE);
    let named = standing.into_iter().find(|it| !it.target.is_empty());
    let subject = match label.is_empty() {
        true => named.unwrap_or_default(),
        false => Subject::whole(label.clone()),
    };
    if !subject.target.is_empty() {
        cx.clear(MEMORY_UNCORRECTABLE, &Subject::default());
    }
    let title = title(&subject.target);
    let message =
        format!("{title} had an uncorrected error; have it replaced, then clear this alert");
    cx.add_evidence(&subject.target);
    cx.recur_at(MEMORY_UNCORRECTABLE, &subject.target, time);
    cx.raise(
        MEMORY_UNCORRECTABLE,
        &subject,
        Finding::critical(Action::Repair, message),
    );
}
