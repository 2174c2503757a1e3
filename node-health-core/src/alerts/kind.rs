//! The fixed facts about each built-in alert, which its detector declares.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{config::Config, detectors, sensor::Sensor, time::Span};

#[derive(Debug)]
pub struct AlertKind {
    pub id: &'static str,
    /// Decides the condition. While this sensor is disabled, the alert does not show.
    pub sensor: Sensor,
    pub thresholds: &'static [Threshold],
    /// When it fires and what clears it, for `explain`. `{name}` stands for a threshold's value.
    pub fires: &'static str,
    pub clears: &'static str,
    /// What to try, at more length than the message.
    pub advice: &'static str,
    /// Shown to tenants when it is critical. It names nothing of the node.
    pub tenant_message: &'static str,
    /// True of alerts about a present state, which a reboot does not cure by itself.
    pub survives_reboot: bool,
    /// True if the other members of a bond or group take over from a link with this fault.
    pub covered_by_redundancy: bool,
}

impl AlertKind {
    pub fn find(id: &str) -> Option<&'static Self> {
        detectors::kinds().find(|kind| kind.id == id)
    }

    /// `template` with the thresholds that `config` gives.
    pub fn fill(&self, template: &str, config: &Config) -> String {
        let thresholds = self.thresholds.iter();
        let own = thresholds.map(|threshold| (threshold.name, config.limit(*threshold)));
        own.chain(config.sandbox.limits())
            .fold(template.to_owned(), |text, (name, limit)| {
                text.replace(&format!("{{{name}}}"), &limit.to_string())
            })
    }
}

/// A figure that config may override, as `detectors.<alert>.<name>`.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    pub alert: &'static str,
    pub name: &'static str,
    pub default: Limit,
}

impl Threshold {
    pub const fn count(alert: &'static str, name: &'static str, default: u32) -> Self {
        Self {
            alert,
            name,
            default: Limit::Count(default),
        }
    }

    pub const fn span(alert: &'static str, name: &'static str, default: Span) -> Self {
        Self {
            alert,
            name,
            default: Limit::Span(default),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Limit {
    Count(u32),
    Span(Span),
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::Span(span) => span.fmt(f),
        }
    }
}
