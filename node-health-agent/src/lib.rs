//! The node-health agent and its command line.
//!
//! Sensors send observations to the [`hub`], which runs the engine; outputs read its snapshots.
//! This API is internal to node-health and may change in any release.

pub mod agent;
pub mod channel;
pub mod check;
pub mod cli;
pub mod clock;
pub mod config;
pub mod controller;
pub mod hub;
mod identity;
pub mod kubernetes;
mod memory;
pub mod metrics;
pub mod outputs;
pub mod recorder;
mod reports;
pub mod sensors;
pub mod store;
mod survival;
mod sysfs;
