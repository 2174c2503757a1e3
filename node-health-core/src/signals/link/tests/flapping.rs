use crate::sim::*;

const WARNING: [&str; 1] = ["warning LinkFlapping 0000:84:00.0"];
const CRITICAL: [&str; 1] = ["critical LinkFlapping 0000:84:00.0"];

/// Flaps that netlink merges: one message, with carrier up and the counter higher.
fn flap(sim: &mut Sim, times: u32) {
    sim.change("eth0", |link| link.carrier_losses += times);
}

#[test]
fn three_losses_warn_and_ten_quiet_minutes_clear_it() {
    let mut sim = node(json!({}));
    flap(&mut sim, 2);
    assert_eq!(sim.alerts(), NONE);
    assert_eq!(
        sim.engine.pending(sim.now.boot)[0].1,
        "2 of the 3 carrier losses in 10m that make LinkFlapping"
    );
    sim.wait(Span::secs(10));
    flap(&mut sim, 1);
    assert_eq!(
        (sim.alerts(), sim.health("eth0")),
        (vec![WARNING[0].into()], Health::Healthy)
    );
    sim.wait(Span::secs(599));
    assert_eq!(sim.alerts(), WARNING);
    sim.wait(Span::secs(1));
    assert_eq!(sim.alerts(), NONE);
}

#[test]
fn a_loss_every_five_minutes_is_a_near_miss() {
    let mut sim = node(json!({}));
    for _ in 0..20 {
        flap(&mut sim, 1);
        sim.wait(Span::mins(5));
    }
    assert_eq!(sim.ever_raised(), NONE);
}

#[test]
fn three_episodes_are_critical_until_the_link_is_quiet() {
    let mut sim = node(json!({}));
    for _ in 0..3 {
        sim.wait(Span::secs(30));
        flap(&mut sim, 1);
    }
    assert_eq!(
        (sim.alerts(), sim.health("eth0")),
        (vec![CRITICAL[0].into()], Health::Unhealthy)
    );
    sim.wait(Span::secs(590));
    flap(&mut sim, 2);
    assert_eq!(sim.alerts(), CRITICAL);
    sim.wait(Span::mins(10));
    assert_eq!(sim.alerts(), NONE);
}

#[test]
fn a_switch_reload_is_down_and_then_at_most_a_warning() {
    let mut sim = node(json!({}));
    sim.pull("eth0");
    sim.wait(Span::mins(4));
    assert_eq!(sim.alerts(), ETH0_DOWN);
    for _ in 0..3 {
        sim.plug("eth0");
        sim.wait(Span::secs(2));
        sim.pull("eth0");
        sim.wait(Span::secs(2));
    }
    sim.plug("eth0");
    sim.wait(Span::secs(5));
    assert_eq!(sim.alerts(), WARNING);
}

#[test]
fn a_loss_that_both_an_edge_and_a_message_report_counts_once() {
    let mut sim = node(json!({}));
    let state = sim.link("eth0").state.clone();
    for carrier_losses in 1..=20 {
        for carrier in [false, true] {
            let (address, name) = (state.address, state.name.clone());
            sim.tell(Fact::Link(LinkFact::Edge {
                address,
                name,
                carrier,
                carrier_losses,
                mtu: 1500,
                commanded: false,
            }));
            sim.wait(Span::millis(20));
        }
        if carrier_losses % 5 == 0 {
            flap(&mut sim, 5);
        }
    }
    assert_eq!(
        sim.status().device("eth0").unwrap().carrier_losses,
        Some(20)
    );
    assert!(
        sim.alert("LinkFlapping")
            .unwrap()
            .message
            .contains("lost carrier 20 times")
    );
}

#[test]
fn the_devices_count_is_exact_beyond_the_entries_that_are_kept() {
    let mut sim = node(json!({}));
    (0..1000).for_each(|_| flap(&mut sim, 1));
    assert_eq!(
        sim.status().device("eth0").unwrap().carrier_losses,
        Some(1000)
    );
}

#[test]
fn old_counters_at_the_first_start_are_only_a_baseline() {
    let mut link = nic("eth0", PCI0);
    link.state.carrier_losses = 90_000;
    let mut sim = Sim::with_links(json!({}), vec![link]);
    flap(&mut sim, 1);
    assert_eq!(sim.ever_raised(), NONE);
}

#[test]
fn a_driver_reload_that_resets_the_counter_invents_no_fault() {
    let mut link = nic("eth0", PCI0);
    link.state.carrier_losses = 500;
    let mut sim = Sim::with_links(json!({}), vec![link]);
    sim.remove("eth0", None);
    let mut reloaded = nic("eth0", PCI0);
    reloaded.state.carrier_losses = 7;
    sim.add(reloaded);
    assert_eq!(sim.ever_raised(), NONE);
    flap(&mut sim, 3);
    assert_eq!(sim.alerts(), WARNING);
}

#[test]
fn losses_during_a_short_gap_count_and_those_of_a_long_one_do_not() {
    for (gap, expected) in [(Span::mins(1), &WARNING[..]), (Span::mins(11), &NONE)] {
        let mut sim = node(json!({}));
        sim.link("eth0").state.carrier_losses += 5;
        sim.pass(gap);
        sim.restart();
        assert_eq!(sim.alerts(), expected, "{gap}");
    }
}

#[test]
fn lost_events_are_made_good_from_the_counter() {
    let mut sim = node(json!({}));
    let link = &mut sim.link("eth0").state;
    (link.carrier, link.carrier_losses) = (false, 4);
    sim.tell(Fact::Lost {
        sensor: link::SENSOR.name.into(),
        count: 7,
    });
    sim.survey();
    assert_eq!(sim.alerts(), [ETH0_DOWN[0], WARNING[0]]);
    assert_eq!(sim.status().sensors[0].lost, 7);
}

#[test]
fn flaps_outlast_a_restart_but_not_a_reboot() {
    let mut sim = node(json!({}));
    flap(&mut sim, 3);
    sim.restart();
    assert_eq!(sim.alerts(), WARNING);
    sim.reboot();
    assert_eq!(sim.alerts(), NONE);
}

#[test]
fn a_port_that_is_meant_to_be_unplugged_loses_its_flaps_too() {
    let mut sim = node(json!({}));
    flap(&mut sim, 2);
    sim.pull("eth0");
    assert_eq!(sim.alerts(), [ETH0_DOWN[0], WARNING[0]]);
    sim.clear("LinkDown").unwrap();
    assert_eq!(sim.alerts(), NONE);
    sim.plug("eth0");
    sim.pull("eth0");
    assert_eq!(sim.alerts(), ETH0_DOWN);
}

#[test]
fn an_expected_port_cannot_be_declared_unplugged() {
    let mut sim = node(json!({"links": {"expected": ["eth0"]}}));
    flap(&mut sim, 2);
    sim.pull("eth0");
    sim.clear("LinkDown").unwrap();
    assert_eq!(sim.alerts(), [ETH0_DOWN[0], WARNING[0]]);
}

#[test]
fn config_overrides_thresholds_and_switches_the_detector_off() {
    let mut sim = node(json!({"detectors": {"LinkFlapping": {"losses": 5, "window": "60s"}}}));
    flap(&mut sim, 4);
    assert_eq!(sim.alerts(), NONE);
    flap(&mut sim, 1);
    assert_eq!(sim.alerts(), WARNING);
    sim.configure(json!({"detectors": {"LinkFlapping": {"enabled": false}}}));
    assert_eq!(sim.alerts(), NONE);
}

#[test]
fn a_storm_stops_rewording_its_alert_yet_turns_critical() {
    let mut sim = node(json!({}));
    let mut flap = |times, pause| {
        for _ in 0..times {
            sim.pull("eth0");
            sim.plug("eth0");
            sim.wait(pause);
        }
        let alert = sim.alert("LinkFlapping").unwrap();
        let words = alert.message.split([')', ';']).nth(1).unwrap();
        format!("{}{words}", alert.severity)
    };
    let quick = Span::millis(1);
    assert_eq!(flap(100, quick), "warning lost carrier 100 times in 10m");
    assert_eq!(
        flap(900, quick),
        "warning lost carrier over 100 times in 10m"
    );
    assert_eq!(
        flap(3, Span::secs(31)),
        "critical lost carrier over 100 times in 10m"
    );
    assert_eq!(
        flap(2, Span::mins(9)),
        "critical lost carrier 3 times in 10m"
    );
}

#[test]
fn a_storm_that_outlasts_a_silence_turns_critical() {
    let mut sim = node(json!({"detectors": {"LinkFlapping": {"episodes": 1}}}));
    let until = sim.now.wall + Span::secs(150).0;
    sim.command(Command::Silence { until }).unwrap();
    for _ in 0..160 {
        sim.pull("eth0");
        sim.plug("eth0");
        sim.wait(Span::secs(1));
    }
    assert!(sim.alert("LinkFlapping").unwrap().is_critical());
}

#[test]
fn the_message_names_the_window_of_the_present_config() {
    let mut sim = node(json!({}));
    for (window, losses) in [("10m", 3), ("20m", 6)] {
        sim.configure(json!({"detectors": {"LinkFlapping": {"window": window}}}));
        for _ in 0..3 {
            sim.pull("eth0");
            sim.plug("eth0");
        }
        let message = sim.alert("LinkFlapping").unwrap().message;
        assert!(
            message.contains(&format!(" lost carrier {losses} times in {window}; reseat")),
            "{message}"
        );
    }
}
