//! The types that every other module uses.

mod alert_kind;
mod command;
mod fact_summary;
pub(crate) mod pairs;
mod patterns;
mod regex;
mod sensor;
mod step;
mod subject;
mod time;

pub use self::{
    alert_kind::*, command::*, fact_summary::*, patterns::*, regex::*, sensor::*, step::*,
    subject::*, time::*,
};

/// With a hash that is quick on short keys, and still seeded at random.
pub(crate) type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// The same, in the order of insertion.
pub(crate) type IndexMap<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;
