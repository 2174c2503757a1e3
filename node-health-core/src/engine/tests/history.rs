//! The history, and the advice for a fault that comes back.

use node_health_api::ConditionStatus::{False, True};

use crate::sim::*;

const DAY: Span = Span::mins(24 * 60);

fn xid(sim: &mut Sim, bus: u8, code: u32) -> Action {
    sim.log(&format!(
        "NVRM: Xid (PCI:0000:{bus}:00): {code}, pid=7, name=train, details"
    ));
    let target = format!("0000:{bus}:00.0");
    sim.status()
        .alerts
        .iter()
        .find(|it| it.target == target)
        .unwrap()
        .action
}

fn fatal_error(sim: &mut Sim) -> Action {
    sim.aer(fatal(PCI0));
    sim.alert("PCIeFatalError").unwrap().action
}

fn lines(sim: &Sim) -> Vec<String> {
    let line = |it: &Occurrence| format!("{} {} {}", it.severity, it.id, it.until.is_some());
    sim.engine.history().iter().map(line).collect()
}

#[test]
fn the_history_outlasts_restarts_and_reboots_and_has_each_alert_once() {
    let mut sim = machine(json!({}));
    let began = sim.now.wall;
    fatal_error(&mut sim);
    sim.wait(Span::secs(1));
    sim.pull("eth1");
    sim.restart();
    assert_eq!(
        lines(&sim),
        ["critical PCIeFatalError false", "critical LinkDown false"]
    );
    sim.reboot();
    sim.restart();
    assert_eq!(
        lines(&sim),
        ["critical PCIeFatalError true", "critical LinkDown false"]
    );
    let first = &sim.engine.history()[0];
    assert_eq!(
        (first.since, first.action, &*first.target),
        (began, Action::Reboot, PCI0)
    );
    sim.machine_id = "another";
    sim.reboot();
    assert!(
        sim.engine
            .history()
            .iter()
            .all(|it| it.id != "PCIeFatalError")
    );
}

#[test]
fn an_alert_is_listed_with_the_worst_severity_that_it_had() {
    let mut sim = node(json!({}));
    for severity in [Severity::Critical, Severity::Warning] {
        sim.command(Command::Raise(OperatorAlert::new("Mine", severity)))
            .unwrap();
    }
    sim.clear("Mine").unwrap();
    assert_eq!(lines(&sim), ["critical Mine true"]);
}

#[test]
fn a_storm_pushes_out_the_oldest_but_no_standing_alert_and_no_cure() {
    let mut sim = machine(json!({"detectors": {"LinkFlapping": {"enabled": false}}}));
    for _ in 0..2 {
        fatal_error(&mut sim);
        sim.reboot();
    }
    xid(&mut sim, 12, 48);
    for _ in 0..1100 {
        sim.pull("eth1");
        sim.plug("eth1");
        sim.wait(Span::secs(6));
    }
    let lines = lines(&sim);
    assert_eq!(
        (lines.len(), &*lines[0], &*lines[1]),
        (1000, "critical GpuFault false", "critical LinkDown true")
    );
    assert_eq!(fatal_error(&mut sim), Action::Repair);
}

#[test]
fn a_fault_that_comes_back_after_two_reboots_needs_a_repair_and_so_do_its_effects() {
    let mut sim = machine(json!({}));
    for reboot in [Sim::reboot, Sim::reset] {
        assert_eq!(fatal_error(&mut sim), Action::Reboot);
        assert_eq!(sim.condition(REBOOT_RECOMMENDED), True);
        reboot(&mut sim);
        sim.wait(DAY);
    }
    assert_eq!(fatal_error(&mut sim), Action::Repair);
    sim.pull("eth0");
    sim.wait(Span(DAY.0 * 30));
    let status = sim.status();
    assert_eq!(
        status.alerts.iter().map(|it| it.action).collect::<Vec<_>>(),
        [Action::Repair; 2]
    );
    let message = sim.alert("PCIeFatalError").unwrap().message;
    assert!(
        message.ends_with("have not cured it, so it needs a repair"),
        "{message}"
    );
    assert_eq!(
        [REBOOT_RECOMMENDED, PCIE_PROBLEM].map(|it| sim.condition(it)),
        [False, True]
    );
}

#[test]
fn restarts_clears_and_reboots_of_over_a_week_ago_are_no_cures() {
    let mut sim = machine(json!({}));
    for _ in 0..3 {
        assert_eq!(fatal_error(&mut sim), Action::Reboot);
        sim.restart();
        sim.clear("PCIeFatalError").unwrap();
    }
    for _ in 0..4 {
        assert_eq!(fatal_error(&mut sim), Action::Reboot);
        // Only the first of these is for the fault.
        (0..3).for_each(|_| sim.reboot());
        sim.wait(Span(DAY.0 * 4));
    }
}

#[test]
fn a_reboot_counts_if_the_alert_has_ended_shortly_before_it() {
    for (pause, action) in [(50, Action::Repair), (70, Action::Reboot)] {
        let mut sim = machine(json!({}));
        for _ in 0..2 {
            fatal_error(&mut sim);
            sim.clear("PCIeFatalError").unwrap();
            sim.wait(Span::mins(pause));
            sim.reboot();
            sim.wait(Span::secs(1));
        }
        assert_eq!(fatal_error(&mut sim), action);
    }
}

#[test]
fn a_reset_and_a_reboot_each_count_once_and_for_their_own_gpu() {
    let mut sim = machine(json!({"gpu": {"rebootForReset": true}}));
    assert_eq!(xid(&mut sim, 12, 48), Action::Reset);
    sim.reboot();
    sim.wait(Span::secs(1));
    assert_eq!(xid(&mut sim, 12, 48), Action::Reset);
    sim.clear("GpuFault").unwrap();
    sim.wait(Span::secs(1));
    assert_eq!(xid(&mut sim, 12, 48), Action::Repair);
    assert_eq!(sim.condition(REBOOT_RECOMMENDED), False);
    assert_eq!(xid(&mut sim, 13, 48), Action::Reset);

    // It stays withdrawn until it has been replaced, and the new GPU starts anew.
    sim.reboot();
    sim.wait(Span::secs(1));
    sim.assert_one("critical", "GpuFault", GPU0);
    assert_eq!(sim.alert("GpuFault").unwrap().action, Action::Repair);
    sim.clear("GpuFault").unwrap();
    assert_eq!(xid(&mut sim, 12, 48), Action::Reset);
}

#[test]
fn an_alert_that_ends_by_itself_has_had_no_reset() {
    let mut sim = node(json!({"detectors": {"LinkDown": {"action": "reset"}}}));
    for _ in 0..4 {
        sim.pull("eth0");
        assert_eq!(sim.alert("LinkDown").unwrap().action, Action::Reset);
        sim.plug("eth0");
        sim.wait(Span::mins(60));
    }
}

#[test]
fn an_operators_request_for_a_reboot_stays_one() {
    let mut sim = node(json!({}));
    let alert = OperatorAlert {
        action: Action::Reboot,
        ..OperatorAlert::new("Update", Severity::Critical)
    };
    sim.command(Command::Raise(alert)).unwrap();
    (0..3).for_each(|_| sim.reboot());
    assert_eq!(sim.alert("Update").unwrap().action, Action::Reboot);
}
