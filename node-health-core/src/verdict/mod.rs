//! From alerts and sensors to the verdicts on conditions, devices and the node.

mod devices;

use smol_str::SmolStr;

pub(crate) use self::devices::devices;
use crate::{
    alerts::{Alert, ConditionType},
    sensor::{SensorState, SensorStatus},
    status::{ConditionStatus, NodeState},
    text,
};

/// Alerts spelled out in a condition's message. The rest are counted.
const MAX_ALERTS_IN_MESSAGE: usize = 3;
const MAX_MESSAGE_BYTES: usize = 1024;

/// The sensor, if any, that keeps a condition from being `False`.
pub(crate) fn blind_spot<'a>(
    kind: ConditionType,
    sensors: impl IntoIterator<Item = &'a SensorStatus>,
) -> Option<&'a SensorStatus> {
    sensors.into_iter().find(|sensor| {
        let (own, failed) = (
            sensor.name.condition() == kind,
            sensor.state == SensorState::Failed,
        );
        // Any sensor might have seen a fault that a reboot cures.
        failed && (own || kind == ConditionType::RebootRecommended)
            || own && sensor.name.leads() && !sensor.state.sees()
    })
}

/// A condition's status, reason and message. `alerts` come in the status's order.
pub fn condition(
    kind: ConditionType,
    alerts: &[Alert],
    sensors: &[SensorStatus],
) -> (ConditionStatus, SmolStr, String) {
    let causes: Vec<_> = alerts
        .iter()
        .filter(|a| a.conditions().any(|c| c == kind))
        .collect();
    if let Some(first) = causes.first() {
        let named = causes
            .iter()
            .take(MAX_ALERTS_IN_MESSAGE)
            .map(|alert| alert.message.as_str());
        let mut message = text::clean(&named.collect::<Vec<_>>().join(" | "), MAX_MESSAGE_BYTES);
        if causes.len() > MAX_ALERTS_IN_MESSAGE {
            message += &format!(" | and {} more", causes.len() - MAX_ALERTS_IN_MESSAGE);
        }
        return (ConditionStatus::True, first.id.clone(), message);
    }
    if let Some(sensor) = blind_spot(kind, sensors) {
        let reason = match sensor.state {
            SensorState::Unsupported => "SensorUnsupported",
            SensorState::Disabled => "SensorDisabled",
            _ => "SensorFailed",
        };
        let message = format!(
            "the {} sensor is {}: {}",
            sensor.name, sensor.state, sensor.detail
        );
        return (
            ConditionStatus::Unknown,
            reason.into(),
            text::clean(&message, MAX_MESSAGE_BYTES),
        );
    }
    match alerts
        .iter()
        .find(|alert| alert.condition == kind && alert.is_doubtful())
    {
        Some(alert) => (
            ConditionStatus::Unknown,
            "AlertExpired".into(),
            alert.message.clone(),
        ),
        None => (
            ConditionStatus::False,
            "NoCriticalAlert".into(),
            "no critical alert stands".into(),
        ),
    }
}

pub fn node_state(alerts: &[Alert], sensors: &[SensorStatus]) -> NodeState {
    let blind = sensors
        .iter()
        .any(|sensor| sensor.state == SensorState::Failed)
        || !sensors
            .iter()
            .any(|sensor| sensor.name.leads() && sensor.state.sees())
        || alerts.iter().any(Alert::is_doubtful);
    if alerts.iter().any(Alert::is_critical) {
        NodeState::Unhealthy
    } else if blind {
        NodeState::Unknown
    } else if alerts.is_empty() {
        NodeState::Healthy
    } else {
        NodeState::Degraded
    }
}
