//! The metrics that restate the status, so a series ends when its alert or device does.

use std::{collections::BTreeSet, fmt};

use node_health_api::{ConditionStatus, Health, Mode, NodeState, SensorState, Severity, Status};
use prometheus_client::metrics::gauge::ConstGauge;

use super::Page;

fn flag(set: bool) -> ConstGauge {
    ConstGauge::new(set.into())
}

fn count<T>(items: impl Iterator<Item = T>) -> ConstGauge {
    ConstGauge::new(items.count() as i64)
}

pub(super) fn write(status: &Status, page: &mut Page) -> fmt::Result {
    node(status, page)?;
    alerts(status, page)?;
    devices(status, page)
}

fn node(status: &Status, page: &mut Page) -> fmt::Result {
    let version = [([env!("CARGO_PKG_VERSION")], flag(true))];
    page.family("build_info", "The agent's version.", ["version"], version)?;

    let modes = Mode::ALL.iter();
    let modes = modes.map(|&mode| ([mode.as_str()], flag(mode == status.mode)));
    page.family("mode", "1 for the agent's present mode.", ["mode"], modes)?;

    let states = NodeState::ALL.iter();
    let states = states.map(|&state| ([state.as_str()], flag(state == status.state)));
    let help = "1 for the node's present state.";
    page.family("state", help, ["state"], states)?;

    // In lower case, as kube-state-metrics has them.
    let words = [
        (ConditionStatus::True, "true"),
        (ConditionStatus::False, "false"),
        (ConditionStatus::Unknown, "unknown"),
    ];
    let conditions = status.conditions.iter().flat_map(|condition| {
        let name = condition.name.as_str();
        words.map(|(value, word)| ([name, word], flag(value == condition.status)))
    });
    let help = "1 for each condition's present status.";
    page.family("condition", help, ["condition", "status"], conditions)?;

    let sensors = status.sensors.iter().flat_map(|sensor| {
        let (name, states) = (sensor.name.as_str(), SensorState::ALL.iter());
        states.map(move |&state| ([name, state.as_str()], flag(state == sensor.state)))
    });
    let help = "1 for each sensor's present state.";
    page.family("sensor_state", help, ["sensor", "state"], sensors)?;

    let warnings = [([], count(status.warnings.iter()))];
    let help = "Troubles of the agent itself, which `status` lists.";
    page.family("agent_warnings", help, [], warnings)
}

fn alerts(status: &Status, page: &mut Page) -> fmt::Result {
    let totals = Severity::ALL.iter().map(|&severity| {
        let all = status.alerts.iter();
        let alerts = all.filter(|alert| alert.severity == severity);
        ([severity.as_str()], count(alerts))
    });
    page.family("alerts", "Standing alerts.", ["severity"], totals)?;

    let each = status.alerts.iter().map(|alert| {
        let (severity, action) = (alert.severity.as_str(), alert.action.as_str());
        let signature = alert.signature.as_deref().unwrap_or_default();
        [&alert.id, &alert.target, severity, action, signature]
    });
    // An operator's alert may have the id of a built-in one, and a series must be unique.
    let mut written = BTreeSet::new();
    let unique = each.filter(|values| written.insert(*values));
    let each = unique.map(|values| (values, flag(true)));
    let labels = ["id", "target", "severity", "action", "signature"];
    page.family("alert", "1 for each standing alert.", labels, each)?;

    let each = status.alerts.iter().filter_map(|alert| {
        // Planned work on a switch must page nobody. A bond's member is softened for its bond alone.
        let is_planned = status.silenced_until.is_some() && alert.softened.is_some();
        let neighbor = alert.neighbor.as_ref().filter(|_| !is_planned)?;
        Some((
            [
                &*alert.id,
                &*alert.target,
                &*neighbor.system,
                &*neighbor.port,
            ],
            flag(true),
        ))
    });
    let help = "1 for each standing alert that names a switch port, and is not silenced.";
    page.family(
        "alert_neighbor",
        help,
        ["id", "target", "switch", "port"],
        each,
    )
}

fn devices(status: &Status, page: &mut Page) -> fmt::Result {
    let all = || status.devices.iter();
    let with = |health| all().filter(move |device| device.health == health);
    let total = |&health: &Health| ([health.as_str()], count(with(health)));
    let totals = Health::ALL.iter().map(total);
    page.family("devices", "Devices, by health.", ["health"], totals)?;

    // Unhealthy devices come first, so that `MAX_SERIES` drops only healthy ones. A device of
    // unknown health gets no series, since 0 would call it healthy.
    let unhealthy = with(Health::Unhealthy).map(|device| ([device.id.as_str()], flag(true)));
    let healthy = with(Health::Healthy).map(|device| ([device.id.as_str()], flag(false)));
    let each = unhealthy.chain(healthy);
    let help = "1 for an unhealthy device, 0 for a healthy one.";
    page.family("device_unhealthy", help, ["device"], each)
}
