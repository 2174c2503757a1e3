//! What a tenant may know of the node.

use std::cmp::Reverse;

use node_health_api::{Alert, Mode, NodeState, Severity, Status, TenantAlert, TenantView};

use super::verdict;
use crate::signals::catalog;

pub fn view(status: &Status) -> TenantView {
    let active = status.mode == Mode::Active;
    let alerts = status.alerts.iter().filter(|_| active);
    let mut alerts: Vec<_> = alerts.filter_map(tenant_alert).collect();
    // A tenant learns neither how many devices are at fault, nor which failed first.
    alerts.sort_by_key(|alert| (alert.id.clone(), Reverse(alert.severity)));
    alerts.dedup_by_key(|alert| alert.id.clone());
    alerts.sort_by_key(|alert| Reverse(alert.severity));

    // `status.state` is not enough: a critical alert that tenants may not see would hide `Unknown`.
    let state = match alerts.first().map(|alert| alert.severity) {
        Some(Severity::Critical) => NodeState::Unhealthy,
        _ if active
            && (status.state == NodeState::Unknown
                || verdict::is_unknown(&status.alerts, &status.sensors)) =>
        {
            NodeState::Unknown
        }
        Some(Severity::Warning) => NodeState::Degraded,
        None => NodeState::Healthy,
    };
    TenantView { state, alerts }
}

fn tenant_alert(alert: &Alert) -> Option<TenantAlert> {
    let given = alert.tenant_message.as_deref()?;
    // A built-in alert shows a constant, so that no detector can leak a name by mistake.
    let message = catalog::kind_of(alert).map_or(given, |kind| kind.tenant_message);
    Some(TenantAlert {
        id: alert.id.clone(),
        message: message.to_owned(),
        severity: alert.severity,
    })
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use serde_json::json;

    use super::*;
    use crate::sim::*;

    const NICS: [&str; 3] = ["secret0", "secret1", "secret2"];

    /// The first two NICs are a redundant pair.
    fn node() -> Sim {
        let nics = NICS.iter().enumerate();
        let nics = nics.map(|(index, name)| nic(name, &format!("0000:84:00.{index}")));
        Sim::with_links(json!({"links": {"redundant": [NICS[..2]]}}), nics.collect())
    }

    fn raise(sim: &mut Sim, id: &str, severity: Severity, tenant_message: Option<&str>) {
        let alert = OperatorAlert {
            message: Some("secret: ticket 7, switch 10.1.2.3".into()),
            tenant_message: tenant_message.map(String::from),
            ..OperatorAlert::new(id, severity)
        };
        sim.command(Command::Raise(alert)).unwrap();
    }

    fn silence(sim: &mut Sim) {
        let until = sim.now.at(sim.now.boot + Span::mins(5)).wall;
        sim.command(Command::Silence { until }).unwrap();
    }

    /// The state, then each alert.
    fn seen(sim: &Sim) -> String {
        let shown = view(&sim.status());
        let alerts = shown.alerts.iter();
        alerts.fold(shown.state.to_string(), |text, alert| {
            format!("{text}, {} {}", alert.severity, alert.id)
        })
    }

    #[test]
    fn one_redundant_link_down_shows_nothing_and_both_show_one_alert() {
        let mut sim = node();
        sim.pull(NICS[0]);
        assert_eq!(seen(&sim), "healthy");
        sim.pull(NICS[1]);
        assert_eq!(seen(&sim), "unhealthy, critical LinkDown");
        sim.pull(NICS[2]);
        assert_eq!(seen(&sim), "unhealthy, critical LinkDown");
    }

    #[test]
    fn an_operators_alert_shows_only_with_a_tenant_message() {
        let mut sim = node();
        raise(&mut sim, "Audit", Severity::Critical, None);
        assert_eq!(seen(&sim), "healthy");
        raise(
            &mut sim,
            "Cooling",
            Severity::Warning,
            Some("Expect throttling"),
        );
        assert_eq!(seen(&sim), "degraded, warning Cooling");
        raise(
            &mut sim,
            "Evacuate",
            Severity::Critical,
            Some("Leave by noon"),
        );
        assert_eq!(seen(&sim), "unhealthy, critical Evacuate, warning Cooling");
    }

    #[test]
    fn a_failed_sensor_is_unknown_even_behind_a_hidden_alert() {
        let mut sim = node();
        sim.sensor(link::SENSOR, SensorState::Failed);
        raise(&mut sim, "Audit", Severity::Critical, None);
        assert_eq!(seen(&sim), "unknown");
    }

    #[test]
    fn under_silence_a_new_fault_is_a_warning_unless_redundancy_hides_it() {
        let mut sim = node();
        silence(&mut sim);
        sim.pull(NICS[0]);
        assert_eq!(seen(&sim), "healthy");
        sim.pull(NICS[2]);
        assert_eq!(seen(&sim), "degraded, warning LinkDown");
    }

    #[test]
    fn either_off_switch_makes_the_view_healthy() {
        for config in [json!({"enabled": false}), json!({"observeOnly": true})] {
            let mut sim = node();
            sim.pull(NICS[2]);
            raise(&mut sim, "Evacuate", Severity::Critical, Some("Leave"));
            sim.configure(config);
            assert_eq!(seen(&sim), "healthy");
        }
    }

    #[test]
    fn every_built_in_message_is_plain_words() {
        for kind in catalog::kinds() {
            let plain = |c: char| c.is_ascii_alphabetic() || " .,;:'-".contains(c);
            assert!(kind.tenant_message.chars().all(plain), "{}", kind.id);
        }
    }

    fn random_event(sim: &mut Sim, rng: &mut Rng) {
        let name = NICS[rng.usize(..NICS.len())];
        let severity = *rng.choice(Severity::ALL).unwrap();
        match rng.u8(..16) {
            0..4 => sim.pull(name),
            4..8 => sim.plug(name),
            8..11 => sim.wait(Span::secs(rng.u64(..120))),
            11 => raise(sim, "secret-audit", severity, None),
            12 => raise(sim, "Evacuate", severity, Some("Leave")),
            13 => silence(sim),
            14 => _ = sim.clear("Evacuate"),
            _ => {
                let sensor = rng
                    .choice(catalog::sensors().collect::<Vec<_>>())
                    .unwrap()
                    .name
                    .into();
                let state = *rng.choice(SensorState::ALL).unwrap();
                sim.tell(Fact::Sensor {
                    sensor,
                    state,
                    detail: "secret /sys path".into(),
                });
            }
        }
    }

    /// An alert of any built-in kind, with a secret in every field that a detector fills.
    fn careless_alert(sim: &Sim, rng: &mut Rng) -> Alert {
        let kinds: Vec<_> = catalog::kinds().collect();
        let kind = rng.choice(kinds).unwrap();
        let secret = format!("secret-namespace/pod-{} at 10.1.2.3", rng.u32(..));
        Alert {
            caused_by: None,
            neighbor: None,
            from_rule: false,
            reboot_for_reset: false,
            id: kind.id.into(),
            target: secret.as_str().into(),
            severity: *rng.choice(Severity::ALL).unwrap(),
            action: *rng.choice(Action::ALL).unwrap(),
            since: sim.now.wall,
            message: secret.as_str().into(),
            condition: kind.condition.name.into(),
            classifications: smallvec::smallvec![secret.as_str().into()],
            signature: Some(secret.as_str().into()),
            tenant_message: rng.bool().then_some(secret.into()),
            softened: None,
        }
    }

    #[test]
    fn no_operator_text_address_or_pod_name_ever_reaches_a_tenant() {
        let mut alerts_shown = 0;
        for seed in 0..100 {
            let (mut sim, mut rng) = (node(), Rng::with_seed(seed));
            for _ in 0..40 {
                random_event(&mut sim, &mut rng);
                let mut status = sim.status();
                for _ in 0..rng.u8(..3) {
                    status.alerts.push(careless_alert(&sim, &mut rng));
                }
                let shown = view(&status);
                alerts_shown += shown.alerts.len();
                let text = serde_json::to_string(&shown).unwrap();
                // Every address has a digit.
                let leaks = text.contains("secret") || text.contains(|c: char| c.is_ascii_digit());
                assert!(!leaks, "seed {seed}: {text}");

                // Nor can the order, or what is hidden, be inferred from the view.
                status.alerts.retain(|alert| alert.tenant_message.is_some());
                status.devices.clear();
                rng.shuffle(&mut status.alerts);
                assert_eq!(view(&status), shown, "seed {seed}");
            }
        }
        assert!(
            alerts_shown > 1000,
            "the test saw too little: {alerts_shown}"
        );
    }
}
