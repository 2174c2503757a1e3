//! The operator's own alerts, and the silence.

use std::collections::BTreeMap;

use jiff::Timestamp;
use node_health_api::{AlertId, Target, text};
use serde::{Deserialize, Serialize};
use smol_str::{SmolStr, format_smolstr};

use crate::{
    model::{
        Done, FIRST_RELEASE_IDS, Finding, MAX_MESSAGE_BYTES, MAX_OPERATOR_ALERTS, OperatorAlert,
        Refusal, Reply, Subject, check_alert_id,
    },
    rules::{AlertName, AlertTable, Origin},
};

const MAX_TARGET_BYTES: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Operator {
    /// The active operator alerts by [`key`], with their expiries.
    alerts: BTreeMap<SmolStr, Option<Timestamp>>,
    /// The silence that a command asked for, and the one on the Node. The later one applies.
    pub commanded_silence: Option<Timestamp>,
    pub annotated_silence: Option<Timestamp>,
    /// The silence in force at the last step.
    pub silence: Option<Timestamp>,
}

/// The id, and after a space any target. The first release had no targets, and stored the id alone.
fn key(id: &str, target: &str) -> SmolStr {
    format_smolstr!("{id} {target}").trim_end().into()
}

impl Operator {
    /// `target` is the device that the alert's own names, or else that name.
    pub fn raise(
        &mut self,
        alert: &OperatorAlert,
        target: &Target,
        now: Timestamp,
        table: &mut AlertTable,
    ) -> Reply {
        let (id, key) = (&alert.id, key(&alert.id, target));
        alert.validate(now).map_err(Refusal::Invalid)?;
        if self.alerts.len() >= MAX_OPERATOR_ALERTS && !self.alerts.contains_key(&key) {
            return Err(Refusal::TooMany);
        }
        let line = |text: &Option<String>| {
            let text = text.as_deref()?.trim();
            (!text.is_empty()).then(|| text::clean(text, MAX_MESSAGE_BYTES))
        };
        let message = line(&alert.message).unwrap_or_else(|| "raised by an operator".into());
        let finding = Finding {
            tenant_message: line(&alert.tenant_message),
            ..Finding::new(alert.severity, alert.action, message)
        };
        let (name, subject) = (
            AlertName::new(id.clone(), Origin::Operator),
            Subject::whole(target.clone()),
        );
        table.recur(name.clone(), &subject.target, now);
        table.raise(name, &subject, finding);
        self.alerts.insert(key, alert.until);
        let on = if target.is_empty() { "" } else { " on " };
        Ok(Done::new(match alert.until {
            Some(until) => format!("raised {id}{on}{target} until {until:.0}"),
            None => format!("raised {id}{on}{target} until it is cleared"),
        }))
    }

    pub fn forget(&mut self, id: &AlertId, target: &Target) {
        self.alerts.remove(&key(id, target));
    }

    /// Ends what has expired, and returns whether the silence changed.
    pub fn expire(&mut self, now: Timestamp, table: &mut AlertTable) -> bool {
        // This runs at each step, and mostly an operator has set nothing.
        let silence = self
            .silence
            .or(self.commanded_silence)
            .or(self.annotated_silence);
        if self.alerts.is_empty() && silence.is_none() {
            return false;
        }
        let is_over = |_: &_, until: &mut Option<_>| until.is_some_and(|until| until <= now);
        for (key, _) in self.alerts.extract_if(.., is_over) {
            let (id, target) = key.split_once(' ').unwrap_or((&key, ""));
            table.clear(
                AlertName::new(id.into(), Origin::Operator),
                &Subject::whole(target),
            );
        }
        // An expired silence is removed, so that a step back of the wall clock cannot restore it.
        self.commanded_silence.take_if(|until| *until <= now);
        self.annotated_silence.take_if(|until| *until <= now);
        let before = self.silence;
        self.silence = self.commanded_silence.max(self.annotated_silence);
        self.silence != before
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        let expiries = self.alerts.values().flatten().copied();
        expiries.chain(self.silence).min()
    }
}

impl OperatorAlert {
    fn validate(&self, now: Timestamp) -> Result<(), String> {
        let id = &self.id;
        let mut messages = self.message.iter().chain(&self.tenant_message);
        check_alert_id(id)?;
        if text::clean(self.target.trim(), MAX_TARGET_BYTES) != self.target {
            Err(format!(
                "{:?} is not a target: use up to {MAX_TARGET_BYTES} bytes of plain text",
                text::clean(&self.target, 80)
            ))
        } else if FIRST_RELEASE_IDS.split(' ').any(|reserved| id == reserved) {
            Err(format!("{id} is a built-in alert; choose another id"))
        } else if let Some(text) = messages.find(|text| text.len() > MAX_MESSAGE_BYTES) {
            Err(format!(
                "a message of {} bytes is over the limit of {MAX_MESSAGE_BYTES}",
                text.len()
            ))
        } else if self.until.is_some_and(|until| until <= now) {
            Err("the alert would have expired already; give a longer time".into())
        } else {
            Ok(())
        }
    }
}
