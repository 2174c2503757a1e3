use crate::sim::*;

#[test]
fn a_missing_link_warns_and_is_critical_after_ten_minutes() {
    let mut sim = node(json!({"links": {"expected": ["eth2"]}}));
    sim.wait(Span::secs(599));
    sim.restart();
    assert_eq!(sim.alerts(), ["warning LinkMissing eth2"]);
    sim.wait(Span::secs(1));
    assert_eq!(sim.alerts(), ["critical LinkMissing eth2"]);
    assert!(sim.clear("LinkMissing").unwrap().still_present);
    sim.reboot();
    assert_eq!(sim.alerts(), ["critical LinkMissing eth2"]);
    sim.add(nic("eth2", "85:00.0"));
    assert_eq!(sim.alerts(), NONE);
}

#[test]
fn a_link_that_is_not_expected_may_go() {
    let mut sim = node(json!({"links": {"expected": ["eth0"]}}));
    sim.remove("eth1", None);
    sim.wait(Span::mins(20));
    assert_eq!(sim.ever_raised(), NONE);
}

#[test]
fn a_newly_expected_link_is_not_missing_before_it_was_looked_for() {
    let mut sim = Sim::with_links(json!({}), vec![crate::sim::software("tap0", "tun")]);
    sim.configure(json!({"links": {"expected": ["tap0"]}}));
    assert_eq!(
        (sim.ever_raised(), sim.health("tap0")),
        (vec![], Health::Healthy)
    );
}

#[test]
fn an_entry_that_leaves_the_config_takes_its_alert_along() {
    let mut sim = node(json!({"links": {"expected": ["eth2"]}}));
    sim.configure(json!({}));
    assert_eq!(sim.alerts(), NONE);
}

#[test]
fn a_count_is_missing_with_too_few_links_and_down_with_too_few_cables() {
    let mut sim = node(json!({"links": {"expected": [{"driver": "mlx5_core", "minUp": 3}]}}));
    assert_eq!(sim.alerts(), ["warning LinkMissing driver=mlx5_core"]);
    let mut uncabled = nic("eth2", "85:00.0");
    uncabled.state.carrier = false;
    sim.add(uncabled);
    assert_eq!(sim.alerts(), NONE);
    sim.wait(Span::secs(31));
    assert_eq!(sim.alerts(), ["critical LinkDown driver=mlx5_core"]);
    sim.plug("eth2");
    sim.wait(Span::secs(5));
    assert_eq!(sim.alerts(), NONE);
}

#[test]
fn a_count_adds_no_second_alert_to_a_links_own() {
    let mut sim = node(json!({"links": {"expected": [{"driver": "mlx5_core", "minUp": 2}]}}));
    sim.pull("eth0");
    assert_eq!(sim.alerts(), ETH0_DOWN);
}

#[test]
fn a_slow_link_warns_until_its_speed_is_seen_restored() {
    let mut sim = node(json!({"links": {"expected": [{"driver": "mlx5_core", "speed": "400G"}]}}));
    sim.link("eth0").speed = Some(Speed(200_000));
    sim.link("eth1").speed = Some(Speed(400_000));
    sim.survey();
    let slow = ["warning LinkSpeedDegraded 0000:84:00.0"];
    assert_eq!(
        (sim.alerts(), sim.health("eth0")),
        (vec![slow[0].into()], Health::Healthy)
    );
    assert!(
        sim.alert("LinkSpeedDegraded")
            .unwrap()
            .message
            .contains("runs at 200G, not 400G")
    );

    sim.link("eth0").speed = None;
    sim.reboot();
    assert_eq!(sim.alerts(), slow);
    // The link trains anew, and its message alone leads to a new reading.
    sim.link("eth0").speed = Some(Speed(400_000));
    sim.change("eth0", |link| link.carrier_losses += 1);
    assert_eq!(sim.alerts(), NONE);
}

#[test]
fn a_slow_link_stops_warning_once_config_expects_no_speed() {
    for is_running in [true, false] {
        let mut sim = node(json!({"links": {"expected": [{"name": "eth0", "speed": "400G"}]}}));
        sim.link("eth0").speed = Some(Speed(200_000));
        sim.survey();
        sim.assert_one("warning", "LinkSpeedDegraded", "0000:84:00.0");
        if is_running {
            sim.configure(json!({}));
        } else {
            sim.config = Default::default();
            sim.restart();
        }
        sim.assert_none();
    }
}
