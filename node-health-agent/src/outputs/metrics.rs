//! Prometheus metrics.

use std::time::Duration;

use node_health_core::{engine::Engine, facts::Observation};

use crate::hub::Handle;

#[derive(Debug, Default)]
pub struct Metrics {}

impl Metrics {
    /// On the hot path, after the engine has taken the observation.
    pub fn observe(&self, _: &Observation, _: &Engine) {}

    /// `latency` is the time since the kernel event, for a write that reports a change.
    pub fn node_write(&self, _succeeded: bool, _latency: Option<Duration>) {}
}

/// `GET /metrics`.
pub fn router(_: &Handle) -> axum::Router {
    axum::Router::new()
}
