//! What comes out of one step of the engine.

use std::{any::Any, fmt, sync::Arc};

use jiff::Timestamp;
use node_health_api::{Alert, Target};
use smallvec::SmallVec;

use super::{Renames, Reply, Sensor};

#[derive(Debug, Default)]
pub struct Step {
    /// The status may differ from the one before.
    pub changed: bool,
    /// Something that must outlive a restart changed, though the status may not have.
    pub worth_saving: bool,
    pub transitions: Vec<Transition>,
    pub requests: Vec<Arc<dyn Request>>,
    /// The targets for which this observation is evidence.
    pub evidence_for: SmallVec<[Target; 1]>,
    /// Kernel events for the metrics: each kind, its target, and how many.
    pub counts: Vec<(&'static str, Target, u64)>,
    /// The links that are known by another subject from now on.
    pub renames: Renames,
    /// The answer, if the observation was an operator's command.
    pub reply: Option<Reply>,
    /// The name of a bound for each item that was dropped at it, until the engine has counted it.
    pub(crate) overflows: Vec<&'static str>,
    /// Those of them that may hide a fault, each with the sensor that would have found it.
    pub(crate) unwatched: Vec<(&'static Sensor, &'static str)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Transition {
    Raised(Alert),
    /// Its severity changed.
    Regraded(Alert),
    Cleared {
        alert: Alert,
        by_operator: bool,
    },
    /// `None` when the silence ends.
    Silence(Option<Timestamp>),
    /// An item was dropped at a bound, for the `count`th time.
    Overflow {
        bound: &'static str,
        count: u64,
    },
    /// An annotation that an operator has set has no effect, and why.
    Ignored(String),
}

impl fmt::Display for Transition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raised(alert) | Self::Regraded(alert) => {
                let grade = if alert.is_critical() {
                    "critical"
                } else {
                    "a warning"
                };
                write!(f, "{} is {grade}: {}", alert.title(), alert.message)
            }
            Self::Cleared { alert, by_operator } => match by_operator {
                true => write!(f, "{} was cleared by an operator", alert.title()),
                false => write!(f, "{} has cleared", alert.title()),
            },
            Self::Silence(Some(until)) => write!(f, "new alerts stay warnings until {until:.0}"),
            Self::Silence(None) => write!(f, "the silence is over, and alerts count in full again"),
            Self::Overflow { bound, count } => {
                write!(f, "the bound on {bound} has kept out {count}")
            }
            Self::Ignored(why) => f.write_str(why),
        }
    }
}

/// What the engine wants of a sensor. Each kind of request is a type, which its signal defines and
/// its sensor subscribes to. A later request replaces an earlier one of the same type.
pub trait Request: Any + fmt::Debug + Send + Sync {}

impl dyn Request {
    pub fn downcast<T: Request>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}
