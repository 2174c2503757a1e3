//! From alerts and sensors to the verdicts on conditions and on the node.

use jiff::Timestamp;
use node_health_api::{
    Alert, Condition, ConditionStatus, NodeState, SensorState, SensorStatus, text,
};
use smol_str::SmolStr;

use super::blind::Blind;
use crate::signals::catalog;

/// The alerts that a condition's message quotes. It only counts the rest.
const MAX_ALERTS_IN_MESSAGE: usize = 3;
const MAX_MESSAGE_BYTES: usize = 1024;

/// `alerts` must be in the order of [`Alert::rank`]. `since` is the condition's transition time.
pub fn condition(
    name: &str,
    alerts: &[Alert],
    blind: Option<Blind>,
    since: Timestamp,
) -> Condition {
    let causes: Vec<_> = alerts.iter().filter(|it| it.makes_true(name)).collect();
    let is_doubtful = |alert: &&Alert| alert.condition == name && alert.is_doubtful();
    let (status, reason, message) = if let Some(first) = causes.first() {
        (
            ConditionStatus::True,
            first.id.as_str(),
            quote(&causes).into(),
        )
    } else if let Some((reason, message)) = blind {
        (
            ConditionStatus::Unknown,
            reason,
            text::clean(&message, MAX_MESSAGE_BYTES).into(),
        )
    } else if let Some(alert) = alerts.iter().find(is_doubtful) {
        (
            ConditionStatus::Unknown,
            "AlertExpired",
            alert.message.clone(),
        )
    } else {
        (
            ConditionStatus::False,
            "NoCriticalAlert",
            SmolStr::new_static("no critical alert stands"),
        )
    };
    Condition {
        name: name.into(),
        status,
        reason: reason.into(),
        message,
        last_transition_time: since,
    }
}

fn quote(alerts: &[&Alert]) -> String {
    let (quoted, rest) = alerts.split_at(alerts.len().min(MAX_ALERTS_IN_MESSAGE));
    let messages: Vec<_> = quoted.iter().map(|alert| alert.message.as_str()).collect();
    let message = text::clean(&messages.join(" | "), MAX_MESSAGE_BYTES);
    match rest.len() {
        0 => message,
        more => format!("{message} | and {more} more"),
    }
}

pub(super) fn node_state(
    alerts: &[Alert],
    sensors: &[SensorStatus],
    has_blind_rule: bool,
) -> NodeState {
    if alerts.iter().any(Alert::is_critical) {
        NodeState::Unhealthy
    } else if has_blind_rule || is_unknown(alerts, sensors) {
        NodeState::Unknown
    } else if alerts.is_empty() {
        NodeState::Healthy
    } else {
        NodeState::Degraded
    }
}

/// Whether the node could be at fault without a critical alert to show it.
pub(super) fn is_unknown(alerts: &[Alert], sensors: &[SensorStatus]) -> bool {
    let is_required = |name| catalog::sensor(name).is_some_and(|sensor| sensor.required);
    sensors
        .iter()
        .any(|it| it.state == SensorState::Failed || it.over_bound.is_some())
        || !sensors
            .iter()
            .any(|it| it.state.works() && is_required(&it.name))
        || alerts.iter().any(Alert::is_doubtful)
}
