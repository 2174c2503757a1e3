//! Carries out operators' commands.

use super::Engine;
use crate::{
    alerts::{AlertId, AlertKind},
    config::Mode,
    detectors::link_down,
    ids::{Subject, device_id},
    inventory::link::Phase,
    operator::{Command, Done, Refusal, Reply},
    step::Step,
};

impl Engine {
    pub(super) fn obey(&mut self, command: &Command, step: &mut Step) -> Reply {
        step.worth_saving = true;
        match command {
            Command::Raise(alert) => {
                let mut done = self.operator.raise(alert, self.now.wall, &mut self.board)?;
                if let mode @ (Mode::ObserveOnly | Mode::Disabled) = self.config.mode() {
                    done.message += &format!(", but in mode {mode} nothing that acts hears of it");
                }
                Ok(done)
            }
            Command::Clear { id, target } => self.release(id, target.as_deref(), step),
            Command::Silence { until } => {
                self.operator.commanded_silence = Some(*until);
                let annotated = self.operator.annotated_silence;
                Ok(Done::new(match annotated.filter(|own| own > until) {
                    Some(until) => format!(
                        "new alerts stay warnings until {until:.0}, by the Node's annotation \
                         {}silence-until; remove that to end it sooner",
                        self.config.kubernetes.prefix()
                    ),
                    None if *until > self.now.wall => {
                        format!("new alerts stay warnings until {until:.0}")
                    }
                    None => "the node is not silenced".into(),
                }))
            }
        }
    }

    fn release(&mut self, id: &AlertId, target: Option<&str>, step: &mut Step) -> Reply {
        let chosen = |subject: &Subject| {
            let link = || self.inventory.links.ports(&subject.target);
            target.is_none_or(|t| subject.target == device_id(t) || link().any(|l| l.name == t))
        };
        let subjects: Vec<_> = self.board.subjects(id).into_iter().filter(chosen).collect();
        if subjects.is_empty() {
            let on = target
                .map(|target| format!(" on {target:?}"))
                .unwrap_or_default();
            let problem =
                format!("no alert {id:?} stands{on}; `node-health status` lists those that do");
            return Err(Refusal::NotFound(problem));
        }
        let mut unplugged = Vec::new();
        for subject in &subjects {
            let phase = self.inventory.links.get(subject).map(|link| link.phase);
            unplugged.push(id == link_down::ID && phase.is_some_and(|phase| phase != Phase::Up));
            self.board.clear(id.clone(), subject);
            self.operator.forget(id);
            self.detect(step, |detectors, cx| detectors.on_release(id, subject, cx));
            if id == link_down::ID {
                self.update_links(step, |links, cx| links.forget_carrier(subject, cx));
            }
        }
        // Only now, since a group's alert ends with those of its members.
        let (mut lines, mut still_present) = (Vec::new(), false);
        for (subject, unplugged) in subjects.iter().zip(unplugged) {
            let stands = self.board.finding(id.clone(), subject).is_some();
            let what = match AlertKind::find(id) {
                Some(_) => format!("{id} on {}", subject.target),
                None => id.to_string(),
            };
            still_present |= stands || unplugged;
            lines.push(if stands {
                format!("{what} stands again: the fault is still present")
            } else if unplugged {
                format!("cleared {what}, but the fault is still present: with no carrier, the port now counts as unused")
            } else {
                format!("cleared {what}")
            });
        }
        Ok(Done {
            message: lines.join("\n"),
            still_present,
        })
    }
}
