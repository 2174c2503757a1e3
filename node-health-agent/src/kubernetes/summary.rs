//! The annotation `summary`, as this agent publishes it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use node_health_api::{
    Alert, Device, Mode, PciAddress, PciRange,
    summary::{Summary, SummaryAlert, VERSION},
};
use node_health_core::signals::{
    Config,
    sandbox::{FAILING, WEDGED},
};

/// `present` is the annotation that the Node has. It holds when each alert took its signature, which
/// so outlasts a restart of the agent.
pub fn encode(
    alerts: &[Alert],
    devices: &[Device],
    config: &Config,
    agent: &str,
    present: Option<&Summary>,
    now: Timestamp,
) -> String {
    let published = |alert: &Alert| {
        let mut all = present.iter().flat_map(|summary| &summary.alerts);
        let old = all.find(|old| old.id == alert.id && old.target == alert.target);
        let since = match old.filter(|old| old.since.as_second() >= alert.since.as_second()) {
            Some(old) if old.signature == alert.signature => old.since,
            // The fleet compares when nodes began to fail alike, not when they began to fail.
            Some(_) => now.max(alert.since),
            None => alert.since,
        };
        SummaryAlert {
            id: alert.id.clone(),
            target: alert.target.clone(),
            severity: alert.severity,
            action: alert.action,
            since: Timestamp::from_second(since.as_second()).unwrap_or(since),
            signature: alert.signature.clone(),
            softened: alert.softened,
            caused_by: alert.caused_by.clone(),
            neighbor: alert.neighbor.clone(),
        }
    };
    // The last are left out if there are too many, and the controller needs the sandbox alerts.
    let is_sandbox = |alert: &&Alert| alert.id == FAILING || alert.id == WEDGED;
    let (first, rest): (Vec<_>, Vec<_>) = alerts.iter().partition(is_sandbox);
    let summary = Summary {
        version: VERSION,
        window_seconds: config.sandbox.window.0.as_secs_f64().ceil() as u32,
        observe_only: config.observe_only,
        agent: Some(agent.into()),
        withdrawn: match config.mode() {
            Mode::Active => withdrawn(alerts, devices),
            _ => Vec::new(),
        },
        alerts: first.into_iter().chain(rest).map(published).collect(),
        omitted: None,
    };
    summary.encode()
}

/// VFs come last, since what does not fit is left off the end. `alerts` may have cleared, and be held.
fn withdrawn(alerts: &[Alert], devices: &[Device]) -> Vec<PciRange> {
    let held: BTreeSet<_> = alerts
        .iter()
        .filter(|it| it.withdraws_device())
        .map(|it| &it.target)
        .collect();
    let is_vf = |device: &&Device| {
        device
            .pci
            .as_ref()
            .is_some_and(|it| it.is_virtual_function())
    };
    let (vfs, others): (Vec<_>, Vec<_>) = devices
        .iter()
        .filter(|it| !it.offered || held.contains(&it.id))
        .partition(is_vf);
    let mut ranges = Vec::new();
    for devices in [others, vfs] {
        let mut addresses: Vec<PciAddress> =
            devices.iter().filter_map(|it| it.id.parse().ok()).collect();
        addresses.sort_unstable();
        ranges.extend(PciRange::covering(&addresses));
    }
    ranges
}
