use serde_json::json;

use super::*;
use crate::{
    alerts::ConditionType,
    facts::{
        hardware::{Reporter, TransmitTimeout},
        link::LinkAddress,
    },
    status::{ConditionStatus, Health},
    time::Span,
};

const HANG: &str = "TransmitHang";
const FIRMWARE: &str = "FirmwareFault";

fn time_out(sim: &mut Sim, index: Option<u32>, count: u32) {
    sim.hardware(HardwareFact::TransmitTimeout(TransmitTimeout {
        name: "eth0".into(),
        index,
        pci: PCI0.parse().ok(),
        queue: 0,
        count,
    }));
}

/// As in mlx5, only `fw` has no way to recover.
fn reporter(name: &str, failing: bool, errors: u64) -> Reporter {
    Reporter {
        device: PCI0.into(),
        handle: format!("pci/{PCI0}").into(),
        name: name.into(),
        failing,
        errors,
        recoverable: name != "fw",
    }
}

fn report(sim: &mut Sim, name: &str, failing: bool, errors: u64) {
    sim.hardware(HardwareFact::Reporter(reporter(name, failing, errors)));
}

#[test]
fn a_hang_is_critical_from_the_third_timeout_and_ends_after_ten_quiet_minutes() {
    let mut sim = machine(json!({}));
    for _ in 0..4 {
        sim.wait(Span::mins(6));
        time_out(&mut sim, Some(1), 1);
        sim.assert_one("warning", HANG, PCI0);
    }
    assert!(sim.why_not().starts_with("2 of the 3 timeouts"));
    time_out(&mut sim, Some(1), 1);
    assert_eq!(
        sim.condition(ConditionType::RebootRecommended),
        ConditionStatus::True
    );
    sim.wait(Span::mins(9));
    sim.restart();
    sim.assert_one("critical", HANG, PCI0);
    sim.wait(Span::mins(1));
    sim.assert_none();
}

#[test]
fn a_hang_counts_in_a_pod_but_not_on_a_link_that_is_not_watched() {
    let mut sim = machine(json!({}));
    time_out(&mut sim, Some(77), 3);
    time_out(&mut sim, None, 3);
    sim.assert_none();
    let in_pod = LinkAddress {
        namespace: Some(0),
        index: 1,
    };
    sim.remove("eth0", Some(in_pod));
    time_out(&mut sim, None, 3);
    sim.assert_one("critical", HANG, PCI0);
}

#[test]
fn a_hung_member_of_a_group_is_withdrawn_and_the_node_only_warned() {
    let mut sim = machine(json!({"links": {"redundant": [["eth0", "eth1"]]}}));
    time_out(&mut sim, Some(1), 3);
    sim.assert_one("warning", HANG, PCI0);
    assert_eq!(sim.health(PCI0), Health::Unhealthy);
}

#[test]
fn a_fatal_reporter_is_critical_only_once_it_has_failed_to_recover() {
    let mut sim = machine(json!({}));
    report(&mut sim, "fw_fatal", true, 1);
    sim.wait(Span::secs(29));
    sim.assert_one("warning", FIRMWARE, PCI0);
    assert!(sim.why_not().contains("30s to recover"));
    report(&mut sim, "fw_fatal", false, 1);
    sim.assert_none();

    report(&mut sim, "fw_fatal", true, 2);
    sim.wait(Span::secs(20));
    report(&mut sim, "fw_fatal", true, 3);
    sim.wait(Span::secs(10));
    sim.assert_one("critical", FIRMWARE, PCI0);
    assert!(sim.clear(FIRMWARE).unwrap().still_present);
    // Its recovery fell in a gap, and the survey shows it.
    sim.hardware(HardwareFact::Reporters(vec![reporter(
        "fw_fatal", false, 3,
    )]));
    sim.assert_none();
}

#[test]
fn a_queues_reporter_never_turns_critical_and_goes_with_its_driver() {
    let mut sim = machine(json!({}));
    report(&mut sim, "tx", true, 1);
    sim.wait(Span::mins(600));
    sim.assert_one("warning", FIRMWARE, PCI0);
    sim.hardware(HardwareFact::Reporters(Vec::new()));
    sim.assert_none();
}

#[test]
fn a_reporter_that_cannot_recover_warns_for_an_hour_after_each_new_error() {
    let mut sim = machine(json!({}));
    let survey = |sim: &mut Sim, errors| {
        sim.restart();
        sim.hardware(HardwareFact::Reporters(vec![reporter("fw", true, errors)]));
    };
    survey(&mut sim, 40);
    sim.assert_none();
    survey(&mut sim, 41);
    sim.wait(Span::mins(59));
    survey(&mut sim, 41);
    sim.assert_one("warning", FIRMWARE, PCI0);
    sim.wait(Span::mins(1));
    survey(&mut sim, 41);
    sim.assert_none();
}

#[test]
fn firmware_that_is_dead_at_the_first_start_is_one_alert_on_the_pf() {
    let mut sim = node(json!({}));
    let pf = reporter("fw_fatal", true, 1);
    let vf = Reporter {
        device: VF.into(),
        ..pf.clone()
    };
    sim.hardware(HardwareFact::Reporters(vec![pf, vf]));
    sim.scan(&[]);
    sim.wait(Span::secs(30));
    sim.assert_one("critical", FIRMWARE, PCI0);
}
