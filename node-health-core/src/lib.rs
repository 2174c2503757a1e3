//! The judgement of node-health: observations go in, verdicts come out.
//!
//! Nothing here reads a clock or does I/O, so a recording replays exactly and tests run in
//! simulated time. Start at [`engine::Engine`].
//!
//! This API is internal to node-health and may change in any release. What is serialised is not:
//! the state file and recordings hold these types, so a new field needs a default.

pub mod alerts;
pub mod config;
pub mod detectors;
pub mod engine;
pub mod facts;
pub mod ids;
pub mod inventory;
pub mod operator;
mod pairs;
#[cfg(test)]
mod scenarios;
pub mod sensor;
#[cfg(test)]
mod sim;
pub mod status;
pub mod step;
pub mod tenant;
pub mod text;
pub mod time;
mod timers;
pub mod verdict;

/// With a hash that is quick on short keys, and still seeded at random.
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
