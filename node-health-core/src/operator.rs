//! What operators tell the engine: their own alerts, clearing, and silence.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    alerts::{Action, AlertId, AlertKind, Board, Finding, Severity},
    ids::{Subject, Target},
    text,
};

pub const MAX_ALERTS: usize = 64;
pub const MAX_MESSAGE_BYTES: usize = 1024;
/// An id is a condition's reason, and must fit where a label value does.
const MAX_ID_BYTES: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Command {
    Raise(OperatorAlert),
    /// With no target, every alert with this id.
    Clear {
        id: AlertId,
        target: Option<Target>,
    },
    /// A time in the past ends the silence.
    Silence {
        until: Timestamp,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OperatorAlert {
    pub id: AlertId,
    pub severity: Severity,
    pub message: Option<String>,
    pub tenant_message: Option<String>,
    pub until: Option<Timestamp>,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raise(alert) => write!(f, "raise {:?}", alert.id),
            Self::Clear { id, .. } => write!(f, "clear {id:?}"),
            Self::Silence { until } => write!(f, "silence until {until:.0}"),
        }
    }
}

pub type Reply = Result<Done, Refusal>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Done {
    pub message: String,
    /// The fault behind a cleared alert is still there.
    pub still_present: bool,
}

impl Done {
    pub(crate) fn new(message: String) -> Self {
        Self {
            message,
            still_present: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{MAX_ALERTS} operator alerts stand already, which is the limit; clear one first")]
    TooMany,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Operator {
    /// The standing operator alerts, with their expiries.
    alerts: BTreeMap<AlertId, Option<Timestamp>>,
    /// The silence that a command asked for, and the one on the Node. The later one holds.
    pub commanded_silence: Option<Timestamp>,
    pub annotated_silence: Option<Timestamp>,
    /// The silence in force at the last step.
    pub silence: Option<Timestamp>,
}

impl Operator {
    pub fn raise(&mut self, alert: &OperatorAlert, now: Timestamp, board: &mut Board) -> Reply {
        let id = &alert.id;
        alert.validate(now).map_err(Refusal::Invalid)?;
        if self.alerts.len() >= MAX_ALERTS && !self.alerts.contains_key(id) {
            return Err(Refusal::TooMany);
        }
        let line = |text: &Option<String>| {
            let text = text
                .as_deref()
                .map(str::trim)
                .filter(|text| !text.is_empty());
            text.map(|text| text::clean(text, MAX_MESSAGE_BYTES))
        };
        let message = line(&alert.message).unwrap_or_else(|| "raised by an operator".into());
        let finding = Finding {
            tenant_message: line(&alert.tenant_message),
            ..Finding::new(alert.severity, Action::None, message)
        };
        board.raise(id.clone(), &Subject::default(), finding);
        self.alerts.insert(id.clone(), alert.until);
        Ok(Done::new(match alert.until {
            Some(until) => format!("raised {id} until {until:.0}"),
            None => format!("raised {id} until it is cleared"),
        }))
    }

    pub fn has(&self, id: &str) -> bool {
        self.alerts.contains_key(id)
    }

    pub fn forget(&mut self, id: &str) {
        self.alerts.remove(id);
    }

    /// Ends what has expired, and returns whether the silence changed.
    pub fn expire(&mut self, now: Timestamp, board: &mut Board) -> bool {
        for (id, _) in self
            .alerts
            .extract_if(.., |_, until| until.is_some_and(|at| at <= now))
        {
            board.clear(id, &Subject::default());
        }
        // Dropped for good, so that a clock that steps back does not bring a silence back.
        self.commanded_silence.take_if(|until| *until <= now);
        self.annotated_silence.take_if(|until| *until <= now);
        let before = self.silence;
        self.silence = self.commanded_silence.max(self.annotated_silence);
        self.silence != before
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.alerts
            .values()
            .flatten()
            .copied()
            .chain(self.silence)
            .min()
    }
}

impl OperatorAlert {
    fn validate(&self, now: Timestamp) -> Result<(), String> {
        let id = &self.id;
        let too_long = |text: &&String| text.len() > MAX_MESSAGE_BYTES;
        if id.len() > MAX_ID_BYTES
            || !id.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !id.chars().all(text::is_name_character)
        {
            Err(format!(
                "{:?} is not an alert id: use up to {MAX_ID_BYTES} letters, digits, '-', '_' and \
                 '.', starting with a letter or digit",
                text::clean(id, 80)
            ))
        } else if AlertKind::find(id).is_some() {
            Err(format!("{id} is a built-in alert; choose another id"))
        } else if let Some(text) = self
            .message
            .iter()
            .chain(&self.tenant_message)
            .find(too_long)
        {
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
