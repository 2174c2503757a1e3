//! What detectors are built from. It knows no signal.

mod alert_table;
mod context;
pub mod shortage;
mod timers;
mod two_sources;
pub mod window;

pub use self::{
    alert_table::{AlertName, AlertTable, Entry, Origin},
    context::{Bound, Context},
    timers::Timers,
    two_sources::{Source, TwoSources},
    window::Window,
};
