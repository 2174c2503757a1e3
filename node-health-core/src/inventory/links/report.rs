//! Judges links, groups and counts, and tells the detectors what changed.

use std::{collections::BTreeMap, mem};

use super::{LinkChange, Links, TIMER_OWNER, Update};
use crate::{
    ids::Subject,
    inventory::{groups::group_subject, link::Phase},
};

impl Links {
    /// Tells the detectors of a link, and of the sets that it belongs to.
    pub(super) fn report(&mut self, subject: &Subject, losses: u32, cx: &mut Update<'_>) {
        if self.report_link(subject, losses, cx) {
            self.report_sets_of(subject, losses, cx);
        }
    }

    /// Returns whether there was news.
    pub(super) fn report_link(
        &mut self,
        subject: &Subject,
        losses: u32,
        cx: &mut Update<'_>,
    ) -> bool {
        let Some(link) = self.links.get_mut(subject) else {
            return false;
        };
        let phase = link.judge(cx.now, &cx.config.links);
        let before = mem::replace(&mut link.phase, phase);
        cx.timers.set(TIMER_OWNER, subject, link.grace_end(cx.now));
        cx.changes.push(LinkChange {
            subject: subject.clone(),
            before,
            phase,
            losses,
        });
        // Redundancy is weighed anew when a bond comes into use, and when routine work ends.
        cx.regrouped |= before != phase && (before == Phase::Unused || before.is_undecided());
        let news = before != phase || losses > 0;
        cx.step.changed |= news;
        news
    }

    pub(super) fn report_sets_of(&mut self, subject: &Subject, losses: u32, cx: &mut Update<'_>) {
        let Some(link) = self.links.get(subject) else {
            return;
        };
        let config = cx.config;
        let mut news = Vec::new();
        for group in config
            .links
            .redundant
            .iter()
            .filter(|g| g.iter().any(|p| link.matches(p)))
        {
            let covered = self
                .members(group)
                .any(|m| m.phase == Phase::Up && m.name != link.name);
            let (id, phase) = (group_subject(group), self.group_phase(group));
            cx.step.about.push(id.target.clone());
            news.push((id, phase, if covered { 0 } else { losses }));
        }
        for count in config
            .links
            .expected
            .iter()
            .filter(|e| !e.is_single() && e.covers(link))
        {
            cx.step.about.push(count.subject().target);
            news.push((count.subject(), self.count_phase(count), 0));
        }
        for (subject, phase, losses) in news {
            self.report_set(subject, phase, losses, cx);
        }
    }

    pub(super) fn report_sets(&mut self, cx: &mut Update<'_>) {
        let config = cx.config;
        let counts = config
            .links
            .expected
            .iter()
            .filter(|expected| !expected.is_single());
        let phases: BTreeMap<_, _> = (self.groups(config).map(|(id, phase, _)| (id, phase)))
            .chain(counts.map(|count| (count.subject(), self.count_phase(count))))
            .collect();
        for (subject, before) in self.sets.extract_if(.., |id, _| !phases.contains_key(id)) {
            cx.ended(subject, before);
        }
        for (subject, phase) in phases {
            self.report_set(subject, phase, 0, cx);
        }
    }

    fn report_set(&mut self, subject: Subject, phase: Phase, losses: u32, cx: &mut Update<'_>) {
        let before = self
            .sets
            .insert(subject.clone(), phase)
            .unwrap_or(Phase::Unused);
        cx.step.changed |= before != phase;
        cx.regrouped |= before != phase;
        cx.changes.push(LinkChange {
            subject,
            before,
            phase,
            losses,
        });
    }
}

impl Update<'_> {
    pub(super) fn ended(&mut self, subject: Subject, before: Phase) {
        self.step.changed = true;
        self.changes.push(LinkChange {
            subject,
            before,
            phase: Phase::Off,
            losses: 0,
        });
    }
}
