//! Those who act on a node's health: tenants, Prometheus, node-problem-detector, SLURM and NICo.

#![allow(clippy::unwrap_used, reason = "the helpers of tests fail as tests do")]

mod check;
mod listener;
mod metrics;
mod nico;
mod npd;
mod query;
mod rig;
mod slurm;
mod tenant;
