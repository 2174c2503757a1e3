use super::*;
use crate::sim::*;

const LOST_PAGE: &str = "Memory failure: 0x12ab: recovery action for dirty LRU page: Recovered";

fn read(sim: &mut Sim, corrected: u64, uncorrected: u64) {
    let dimms = [
        (
            "A0".into(),
            DimmCounts {
                corrected,
                uncorrected,
            },
        ),
        ("A1".into(), DimmCounts::default()),
    ];
    sim.tell(MemoryFact::Dimms(dimms.into()));
}

fn check(sim: &mut Sim, status: u64, bank_type: u32, count: u64) {
    let check = MachineCheck {
        bank: 5,
        socket: Some(1),
        status,
        bank_type,
    };
    sim.tell(MemoryFact::MachineCheck { check, count });
}

#[test]
fn corrected_errors_warn_by_their_rate_and_not_by_their_total() {
    let (mut sim, id) = (Sim::default(), "MemoryErrors");
    sim.wait(Span::mins(100 * 60));
    read(&mut sim, 5000, 0);
    sim.wait(Span::mins(60));
    read(&mut sim, 5099, 0);
    sim.wait(Span::mins(59));
    sim.assert_none();
    sim.restart();
    read(&mut sim, 5100, 0);
    sim.assert_one("warning", id, "A0");
    sim.wait(Span::mins(60));
    sim.assert_none();
    // These come while the agent is stopped.
    sim.restart();
    read(&mut sim, 5400, 0);
    sim.assert_one("warning", id, "A0");
    sim.reboot();
    read(&mut sim, 0, 0);
    sim.assert_none();
}

#[test]
fn an_uncorrected_error_is_one_alert_on_its_dimm_until_an_operator_clears_it() {
    let (mut sim, id) = (Sim::default(), "MemoryUncorrectable");
    check(&mut sim, 0xbd80_0000_0010_0134, 0, 1);
    sim.assert_one("critical", id, "");
    read(&mut sim, 0, 1);
    sim.log(LOST_PAGE);
    sim.tell(MemoryFact::PageLost);
    sim.assert_one("critical", id, "A0");
    sim.clear(id).unwrap();
    sim.restart();
    read(&mut sim, 0, 1);
    sim.assert_none();
    read(&mut sim, 0, 2);
    sim.reboot();
    read(&mut sim, 0, 0);
    sim.assert_one("critical", id, "A0");
    assert_eq!(sim.condition(REBOOT_RECOMMENDED), ConditionStatus::False);
}

#[test]
fn machine_checks_of_memory_count_once_and_only_without_edac() {
    let mut sim = Sim::default();
    for _ in 0..99 {
        check(&mut sim, 0x8000_0000_0000_011b, 0x96, 1);
        sim.log("[Hardware Error]: CPU:0 (19:1:1) MC18_STATUS[Over|CE|MiscV|AddrV|-|-|SyndV|CECC|-|-|-]: 0xdc2040000000011b");
    }
    sim.assert_none();
    check(&mut sim, 0x8000_0000_0000_009f, 0, 1);
    sim.assert_one("warning", "MemoryErrors", "");
    sim.reboot();
    read(&mut sim, 0, 0);
    check(&mut sim, 0x8000_0000_0000_009f, 0, 500);
    sim.assert_none();
}

#[test]
fn a_processors_error_is_critical_only_if_uncorrected_and_of_this_boot() {
    let (mut sim, id) = (Sim::default(), "MachineCheck");
    // Bits 43 and 44 are part of Intel's count of errors.
    sim.log("mce: [Hardware Error]: CPU 2: Machine Check: 0 Bank 1: 9000180000000135");
    sim.logged(
        "mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 4: be00000000800400",
        Span::mins(1),
        true,
    );
    sim.assert_one("warning", id, "");
    sim.wait(Span::mins(60));
    sim.assert_none();
    sim.log("mce: [Hardware Error]: CPU 2: Machine Check Exception: 5 Bank 4: be00000000800400");
    check(&mut sim, 0x8000_0000_0000_0135, 0, 1);
    sim.wait(Span::mins(600));
    sim.assert_one("critical", id, "");
    sim.reboot();
    sim.assert_none();
    sim.sensor(SENSOR, SensorState::Failed);
    assert_eq!(sim.condition(MEMORY_PROBLEM), ConditionStatus::Unknown);
}

#[test]
fn the_firmwares_records_are_judged_by_section() {
    for (number, severity, section, alerts) in [
        ("{1}", "corrected", "memory error", &[][..]),
        ("{1}", "recoverable", "PCIe error", &[]),
        (
            "{1}",
            "recoverable",
            "memory error",
            &["critical MemoryUncorrectable "],
        ),
        (
            "{1}",
            "corrected",
            "ARM processor error",
            &["warning MachineCheck "],
        ),
        (
            "{1}",
            "recoverable",
            "general processor error",
            &["critical MachineCheck "],
        ),
        ("{1}", "fatal", "unknown", &["critical MachineCheck "]),
        ("", "fatal", "memory error", &["warning MachineCheck "]),
    ] {
        let mut sim = Sim::default();
        sim.log(&format!(
            "{number}[Hardware Error]: event severity: {severity}"
        ));
        sim.log(&format!(
            "{number}[Hardware Error]:  Error 0, type: {severity}"
        ));
        sim.log(&format!(
            "{number}[Hardware Error]:   section_type: {section}"
        ));
        assert_eq!(sim.alerts(), alerts, "{severity} {section}");
    }
}
