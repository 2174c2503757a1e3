//! Judges links, groups and counts again, and lists the results for the detectors.

use std::{collections::BTreeMap, mem};

use node_health_api::Phase;

use super::{Link, LinkChange, LinkContext, Links, groups::group_subject};
use crate::{
    model::Subject,
    signals::{catalog, link::LinkClass},
};

impl Links {
    /// Reports a link and, if it has changed, the sets that it belongs to.
    pub(super) fn report(&mut self, subject: &Subject, losses: u32, cx: &mut LinkContext<'_>) {
        if self.report_link(subject, losses, cx) {
            self.report_sets_of(subject, losses, cx);
        }
    }

    /// Returns whether the link has a new phase or new losses.
    pub(super) fn report_link(
        &mut self,
        subject: &Subject,
        losses: u32,
        cx: &mut LinkContext<'_>,
    ) -> bool {
        let Some(index) = self.index_of(subject) else {
            return false;
        };
        let link = &mut self.links[index];
        let (before, phase) = (link.review(cx.now, &cx.config.links), link.phase);
        cx.timers
            .set(Self::TIMER_OWNER, subject, link.grace_end(cx.now));
        cx.push(subject.clone(), before, phase, losses);
        // Redundancy changes when a bond comes into use, and when routine work ends.
        if before != phase && (before == Phase::Unused || before.is_undecided()) {
            cx.invalidate_around(subject, link);
        }
        let changed = before != phase || losses > 0;
        if changed && link.neighbor.is_some() {
            // The wording of its alerts depends on whether it is up.
            let kinds = catalog::kinds().filter(|kind| Self::CABLE_FAULTS.contains(&kind.id));
            kinds.for_each(|kind| cx.alerts.invalidate_one(kind.into(), &subject.target));
            if phase == Phase::Up {
                self.await_neighbor(subject, cx);
            }
        }
        cx.step.changed |= changed;
        changed
    }

    pub(super) fn report_sets_of(
        &mut self,
        subject: &Subject,
        losses: u32,
        cx: &mut LinkContext<'_>,
    ) {
        let config = &cx.config.links;
        let has_sets = !config.redundant.is_empty() || config.counts().next().is_some();
        let Some(link) = has_sets.then(|| self.links.get(subject)).flatten() else {
            return;
        };
        let mut sets = Vec::new();
        for group in config.redundant.iter().filter(|group| link.is_in(group)) {
            // A member's loss is the group's only if no other member is up.
            let mut others = self.members(group).filter(|other| other.name != link.name);
            let covered = others.any(|other| other.phase == Phase::Up);
            let losses = if covered { 0 } else { losses };
            sets.push((group_subject(group), self.group_phase(group), losses));
        }
        for count in config.counts().filter(|count| count.covers(link)) {
            sets.push((count.subject(), self.count_phase(count), 0));
        }
        for (subject, phase, losses) in sets {
            cx.step.evidence_for.push(subject.target.clone());
            self.report_set(subject, phase, losses, cx);
        }
    }

    /// Reports every group and count, and ends those that config no longer has.
    pub(super) fn report_sets(&mut self, cx: &mut LinkContext<'_>) {
        let groups = self.groups(cx.config).map(|(id, phase, _)| (id, phase));
        let counts = cx.config.links.counts();
        let counts = counts.map(|count| (count.subject(), self.count_phase(count)));
        let phases: BTreeMap<_, _> = groups.chain(counts).collect();
        for (subject, before) in self.sets.extract_if(.., |id, _| !phases.contains_key(id)) {
            cx.report_end(subject, before);
        }
        for (subject, phase) in phases {
            self.report_set(subject, phase, 0, cx);
        }
    }

    fn report_set(
        &mut self,
        subject: Subject,
        phase: Phase,
        losses: u32,
        cx: &mut LinkContext<'_>,
    ) {
        let known = self.sets.entry(subject.clone()).or_insert(Phase::Unused);
        let before = mem::replace(known, phase);
        if before != phase {
            cx.step.changed = true;
            cx.alerts.invalidate();
        }
        cx.push(subject, before, phase, losses);
    }
}

impl LinkContext<'_> {
    /// Has the alerts made again whose redundancy depends on this link. Most links have no members,
    /// and a thousand of them may change at once, so they must not cost a pass over all alerts.
    pub(super) fn invalidate_around(&mut self, subject: &Subject, link: &Link) {
        if link.identity.class == LinkClass::Virtual {
            let kinds = catalog::kinds().filter(|kind| kind.covered_by_redundancy);
            kinds.for_each(|kind| self.alerts.invalidate_one(kind.into(), &subject.target));
        } else {
            self.alerts.invalidate();
        }
    }

    pub(super) fn report_end(&mut self, subject: Subject, before: Phase) {
        self.step.changed = true;
        self.push(subject, before, Phase::Off, 0);
    }

    fn push(&mut self, subject: Subject, before: Phase, phase: Phase, losses: u32) {
        self.changes.push(LinkChange {
            subject,
            before,
            phase,
            losses,
        });
    }
}
