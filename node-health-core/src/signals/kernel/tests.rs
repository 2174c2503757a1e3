use super::*;
use crate::{signals::kmsg::Meaning, sim::*};

const NULL_POINTER: [&str; 3] = [
    "BUG: kernel NULL pointer dereference, address: 0000000000000008",
    "Oops: Oops: 0000 [#1] PREEMPT SMP NOPTI",
    "RIP: 0010:mlx5e_poll+0x1c/0x90 [mlx5_core]",
];
const OOM: &str =
    "Out of memory: Killed process 7 (py) thon) total-vm:9kB, anon-rss:9kB, file-rss:0kB";
const WAITING: &str = "unregister_netdevice: waiting for eth0 to become free. Usage count = 2";
const RCU: &str = "rcu: INFO: rcu_preempt self-detected stall on CPU";

fn soft(cpu: u32, seconds: u32) -> String {
    format!("watchdog: BUG: soft lockup - CPU#{cpu} stuck for {seconds}s! [kworker/1:2:77]")
}

fn conntrack(sim: &mut Sim, percent: u8, overflows: u64) {
    let reading = TableReading {
        table: Table::Conntrack,
        percent,
        is_full: percent == 100,
        overflows,
    };
    sim.tell(KernelFact::Counters(KernelCounters {
        tables: vec![reading],
        ..Default::default()
    }));
}

fn counters(sim: &mut Sim, clock: bool, oopses: u64) {
    let clock_is_synchronized = Some(clock);
    sim.tell(KernelFact::Counters(KernelCounters {
        clock_is_synchronized,
        oopses,
        ..Default::default()
    }));
}

#[test]
fn each_kernels_wording_is_read() {
    for (line, what, number) in [
        ("Oops: 0002 [#1] SMP PTI", "Oops", Some(1)),
        ("divide error: 0000 [#3] SMP", "divide error", Some(3)),
        (
            "Oops: invalid opcode: 0000 [#2] SMP NOPTI",
            "invalid opcode",
            Some(2),
        ),
        (
            "general protection fault, probably for non-canonical address 0xdead000000000100: 0000 [#1] SMP",
            "general protection fault",
            Some(1),
        ),
        (
            "Internal error: Oops: 0000000096000004 [#1]  SMP",
            "Internal error: Oops",
            Some(1),
        ),
        (
            "kernel BUG at mm/slub.c:379!",
            "kernel BUG at mm/slub.c:379",
            None,
        ),
        (
            "BUG: unable to handle page fault for address: ffff8",
            "unable to handle page fault",
            None,
        ),
        (
            "BUG: unable to handle kernel NULL pointer dereference at 0000",
            "unable to handle kernel NULL pointer dereference",
            None,
        ),
    ] {
        let what = what.into();
        assert_eq!(
            Report::parse(line),
            Some(Report::Oops { what, number }),
            "{line}"
        );
    }
    for line in [
        "NMI watchdog: Watchdog detected hard LOCKUP on cpu 12",
        "watchdog: Watchdog detected hard LOCKUP on cpu 12",
        "watchdog: CPU3: Watchdog detected hard LOCKUP on cpu 12",
    ] {
        assert_eq!(
            Report::parse(line),
            Some(Report::Lockup(Lockup::Hard { cpu: 12 }))
        );
    }
    let stall = Report::parse("rcu: INFO: rcu_sched detected stalls on CPUs/tasks:");
    assert_eq!(stall, Some(Report::Lockup(Lockup::Rcu)));
    assert_eq!(
        Report::parse(OOM),
        Some(Report::NodeOutOfMemory("py) thon".into()))
    );
}

#[test]
fn no_name_of_a_process_makes_a_line_a_fault() {
    let faults = [
        &NULL_POINTER[..2],
        &[
            OOM,
            WAITING,
            RCU,
            "kernel BUG at a:1!",
            "Oops: 0 [#1]",
            "int3: 0 [#1] A",
            "XFS (a): Filesystem has been shut down",
            "EXT4-fs error (device a): x",
            "I/O error, dev a, sector 1 op 0x0:",
            "{1}[Hardware Error]: event severity: fatal",
            "Memory failure: 0x1: recovery action for x",
            "nvme nvme0: Removing after probe failure",
        ],
    ]
    .concat();
    let mut sim = Sim::default();
    for fault in faults {
        assert!(Meaning::of(fault, &Config::default()).is_some(), "{fault}");
        for split in 1..=fault.len().min(15) {
            let (name, file) = fault.split_at(split);
            for line in [
                format!("{name}[42]: segfault at 0 ip 4 sp 7 error 6 in {file}[400000+1000]"),
                format!(
                    "{name} invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0"
                ),
                format!(
                    "[     42]     0    42     1000      10    4096        0             0 {name}"
                ),
                format!(" in {fault}[400000+1000]"),
            ] {
                assert_eq!(Meaning::of(&line, &Config::default()), None, "{line}");
            }
        }
    }
    sim.log("Memory cgroup out of memory: Killed process 7 (a) total-vm:9kB, anon-rss:9kB");
    sim.log("WARNING: CPU: 3 PID: 7 at net/core/dev.c:1 f+0x1/0x2");
    sim.log(NULL_POINTER[2]);
    sim.log("nf_conntrack: nf_conntrack: table full, dropping packet");
    sim.log("rcu: INFO: rcu_preempt detected expedited stalls on CPUs/tasks: { 2-.... } 6 jiffies");
    sim.assert_none();
}

#[test]
fn a_lockup_counts_once_however_many_tell_of_it_and_the_third_in_the_window_is_critical() {
    let mut sim = Sim::default();
    let lock_up = |sim: &mut Sim| {
        sim.tell(KernelFact::RcuStall);
        sim.log(RCU);
        sim.wait(Span::secs(2));
        // As after a pause of the whole virtual machine.
        (0..8).for_each(|cpu| sim.log(&soft(cpu, 23)));
        sim.wait(Span::secs(26));
        sim.log(&soft(7, 49));
    };
    for pause in [6, 5, 1] {
        lock_up(&mut sim);
        sim.assert_one("warning", "KernelLockup", "");
        sim.wait(Span::mins(pause));
    }
    assert!(
        sim.why_not().contains("2 of 3 lockups"),
        "{}",
        sim.why_not()
    );
    sim.restart();
    lock_up(&mut sim);
    sim.assert_one("critical", "KernelLockup", "");
    assert_eq!(sim.condition(REBOOT_RECOMMENDED), ConditionStatus::False);
    sim.wait(Span::mins(10));
    sim.assert_none();
    lock_up(&mut sim);
    sim.reboot();
    sim.wait(Span::mins(20));
    sim.logged(&soft(0, 23), Span::mins(11), true);
    sim.assert_none();
}

#[test]
fn a_lockup_that_never_ends_turns_critical() {
    let mut sim = Sim::default();
    for seconds in (22..200).step_by(26) {
        sim.log(&soft(1, seconds));
        sim.wait(Span::secs(26));
    }
    sim.assert_one("critical", "KernelLockup", "");
}

#[test]
fn an_oops_is_one_fault_by_the_log_or_the_counter_until_a_clear_or_a_reboot() {
    let mut sim = Sim::default();
    NULL_POINTER.iter().for_each(|line| sim.log(line));
    let alert = sim.alert("KernelOops").unwrap();
    assert!(
        alert
            .message
            .contains("in mlx5e_poll [mlx5_core]: kernel NULL pointer"),
        "{alert:?}"
    );
    assert_eq!(sim.condition(REBOOT_RECOMMENDED), ConditionStatus::True);
    sim.clear("KernelOops").unwrap();
    sim.restart();
    counters(&mut sim, true, 1);
    sim.assert_none();
    // Its lines are lost.
    counters(&mut sim, true, 2);
    sim.wait(Span::mins(600));
    sim.assert_one("critical", "KernelOops", "");
    sim.reboot();
    sim.assert_none();
}

#[test]
fn the_nodes_oom_kill_warns_for_a_while_from_its_own_time() {
    let mut sim = Sim::default();
    sim.logged(OOM, Span::mins(11), false);
    sim.assert_none();
    sim.logged(OOM, Span::mins(9), false);
    sim.assert_one("warning", "NodeOutOfMemory", "");
    sim.wait(Span::mins(1));
    sim.assert_none();
    sim.log(OOM);
    sim.reboot();
    sim.assert_none();
}

#[test]
fn a_table_warns_over_its_threshold_and_only_a_lasting_overflow_is_critical() {
    let (mut sim, id) = (Sim::default(), "KernelTableFull");
    conntrack(&mut sim, 89, 500);
    sim.assert_none();
    conntrack(&mut sim, 95, 500);
    sim.wait(Span::mins(60));
    sim.assert_one("warning", id, "conntrack");
    for (total, pause) in (501..).zip([50, 50, 50, 50, 50, 61, 50, 50, 50, 50, 50, 50]) {
        conntrack(&mut sim, 95, total);
        sim.assert_one("warning", id, "conntrack");
        sim.wait(Span::secs(pause));
    }
    conntrack(&mut sim, 95, 600);
    sim.assert_one("critical", id, "conntrack");
    conntrack(&mut sim, 0, 600);
    sim.wait(Span::mins(1));
    sim.assert_none();

    conntrack(&mut sim, 100, 600);
    sim.sensor(SENSOR, SensorState::Failed);
    sim.wait(Span::mins(9));
    sim.assert_one("warning", id, "conntrack");
    assert_eq!(sim.condition(KERNEL_PROBLEM), ConditionStatus::Unknown);
    sim.restart();
    conntrack(&mut sim, 100, 600);
    sim.assert_one("critical", id, "conntrack");
    assert!(sim.clear(id).unwrap().still_present);
    sim.reboot();
    sim.assert_none();
}

#[test]
fn neither_bursts_nor_a_time_without_readings_are_a_lasting_overflow() {
    let mut sim = Sim::default();
    for total in 0..20 {
        conntrack(&mut sim, 100, total);
        sim.wait(Span::secs(25));
        conntrack(&mut sim, 0, total);
        sim.wait(Span::secs(25));
    }
    conntrack(&mut sim, 100, 19);
    sim.pass(Span::mins(10));
    sim.start();
    conntrack(&mut sim, 0, 19);
    catalog::sensors().for_each(|it| sim.sensor(it, SensorState::Active));
    sim.assert_none();
    assert!(
        !sim.transitions
            .iter()
            .any(|it| matches!(it, Transition::Regraded(_)))
    );
}

#[test]
fn only_a_clock_that_was_synchronised_can_be_lost() {
    let mut sim = Sim::default();
    for (is_synchronized, minutes) in [(false, 60), (true, 1), (false, 9), (true, 1), (false, 9)] {
        counters(&mut sim, is_synchronized, 0);
        sim.wait(Span::mins(minutes));
    }
    sim.sensor(SENSOR, SensorState::Failed);
    sim.wait(Span::mins(5));
    assert_eq!(sim.ever_raised(), NONE);
    sim.restart();
    sim.wait(Span::secs(5));
    sim.assert_one("warning", "ClockUnsynchronized", "");
    counters(&mut sim, true, 0);
    sim.assert_none();
    sim.reboot();
    counters(&mut sim, false, 0);
    sim.wait(Span::mins(60));
    sim.assert_none();
}

#[test]
fn only_one_unbroken_wait_for_an_interface_is_a_fault() {
    let mut sim = Sim::default();
    let wait = |sim: &mut Sim, lines| {
        for _ in 0..lines {
            sim.wait(Span::secs(10));
            sim.log(WAITING);
        }
    };
    wait(&mut sim, 30);
    sim.wait(Span::secs(6));
    wait(&mut sim, 30);
    assert!(sim.why_not().contains("4m 50s of 5m"), "{}", sim.why_not());
    wait(&mut sim, 1);
    sim.assert_one("critical", "NetdevStuck", "");
    sim.sensor(kmsg::SENSOR, SensorState::Failed);
    sim.wait(Span::mins(5));
    assert_eq!(sim.condition(REBOOT_RECOMMENDED), ConditionStatus::True);
    sim.restart();
    sim.wait(Span::secs(5));
    sim.assert_none();
    wait(&mut sim, 31);
    sim.reboot();
    sim.assert_none();
}

#[test]
fn a_boot_that_ended_with_no_shutdown_warns_once_and_names_only_its_own_panic() {
    let (mut sim, id) = (Sim::default(), "UncleanReboot");
    let panic = |sim: &mut Sim, time| {
        drop(sim.tell(KernelFact::Panic {
            time,
            reason: "Fatal".into(),
        }))
    };
    let long_ago = sim.now.wall;
    sim.wait(Span::mins(5));
    sim.restart();
    sim.reboot();
    panic(&mut sim, long_ago);
    sim.assert_none();

    let crash = sim.now.wall;
    sim.reset();
    sim.wait(Span::mins(59));
    sim.restart();
    sim.assert_one("warning", id, "");
    panic(&mut sim, crash);
    assert!(sim.alert(id).unwrap().message.contains("a panic: Fatal"));
    sim.wait(Span::mins(1));
    sim.restart();
    panic(&mut sim, crash);
    sim.assert_none();

    // The agent had been stopped before this one.
    let crash = sim.now.wall;
    sim.reboot();
    panic(&mut sim, crash);
    sim.assert_one("warning", id, "");
    sim.machine_id = "a copy";
    sim.reset();
    sim.assert_none();
}

#[test]
fn without_the_log_only_the_kernels_condition_is_unknown() {
    let mut sim = node(json!({}));
    sim.sensor(kmsg::SENSOR, SensorState::Unsupported);
    let status = sim.status();
    let unknown = status
        .conditions
        .iter()
        .filter(|it| it.status == ConditionStatus::Unknown);
    assert_eq!(
        unknown.map(|it| &it.name).collect::<Vec<_>>(),
        ["KernelProblem"]
    );
    assert_eq!(status.state, NodeState::Healthy);
    sim.sensor(crate::signals::memory::SENSOR, SensorState::Degraded);
    assert_eq!(sim.condition(MEMORY_PROBLEM), ConditionStatus::Unknown);
}
