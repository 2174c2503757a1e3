//! What comes out of one step of the engine.

use jiff::Timestamp;

use crate::{
    alerts::Alert,
    facts::{link::LinkInterest, sandbox::SandboxRequest},
    ids::Target,
    operator::Reply,
};

#[derive(Debug, Default)]
pub struct Step {
    /// The status may differ from the one before.
    pub changed: bool,
    /// Something that must outlive a restart changed, though the status may not have.
    pub worth_saving: bool,
    pub transitions: Vec<Transition>,
    pub requests: Vec<Request>,
    /// The targets for which this observation is evidence.
    pub about: Vec<Target>,
    /// The answer, if the observation was an operator's command.
    pub reply: Option<Reply>,
    /// Each bound that kept something out, until the engine has counted it.
    pub(crate) overflows: Vec<&'static str>,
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
    /// A bound kept something out, for the `count`th time.
    Overflow {
        bound: &'static str,
        count: u64,
    },
}

/// What the engine wants of a sensor. A later request of one kind replaces an earlier one.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Follow these links, and survey them all now.
    Link(LinkInterest),
    Sandbox(SandboxRequest),
    /// Look at the PCI devices now.
    Topology,
}
