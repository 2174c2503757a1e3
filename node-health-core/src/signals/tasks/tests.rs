use super::*;
use crate::sim::*;

const ID: &str = "TaskHung";
const LINE: &str = "INFO: task kubelet:7 blocked in I/O wait for more than 122 seconds.";

fn hang(sim: &mut Sim, pid: u32) {
    sim.tell(TasksFact::Hung(HungTask {
        pid,
        name: "kubelet".into(),
    }));
}

fn see(sim: &mut Sim, pid: u32, state: Option<Blocked>) {
    sim.tell(TasksFact::Followed([(pid, state)].into()));
}

fn kubelet(switches: u64, on_volume: bool) -> Option<Blocked> {
    let (service, function) = (Some("kubelet".into()), Some("io_schedule".into()));
    Some(Blocked {
        switches,
        service,
        function,
        mount: Some("/".into()),
        on_volume,
    })
}

fn followed(sim: &Sim) -> Vec<u32> {
    let last = sim
        .requests
        .iter()
        .rev()
        .find_map(|it| it.downcast::<FollowTasks>());
    last.unwrap().0.iter().copied().collect()
}

#[test]
fn a_name_that_imitates_the_line_gives_the_kernels_own_pid() {
    let task =
        HungTask::in_log("INFO: task a:1 blocked:99 blocked for more than 120 seconds.").unwrap();
    assert_eq!((&*task.name, task.pid), ("a:1 blocked", 99));
    assert_eq!(
        HungTask::in_log("INFO: task a:1 is blocked on a mutex likely owned by task b:2."),
        None
    );
}

#[test]
fn only_a_service_is_critical_and_only_until_it_runs_again() {
    let mut sim = Sim::default();
    hang(&mut sim, 6);
    see(&mut sim, 6, Some(Blocked::default()));
    sim.wait(Span::mins(60));
    sim.assert_one("warning", ID, "");
    see(&mut sim, 6, None);
    hang(&mut sim, 7);
    see(&mut sim, 7, kubelet(1, true));
    sim.assert_one("warning", ID, "kubelet");
    hang(&mut sim, 8);
    see(&mut sim, 8, kubelet(1, false));
    let message =
        "kubelet (task 8) is blocked in io_schedule on /, and so are others; see /proc/8/stack";
    assert_eq!(sim.alert(ID).unwrap().message, message);
    sim.requests.clear();
    sim.restart();
    assert_eq!(followed(&sim), [7, 8]);
    assert!(sim.clear(ID).unwrap().still_present);
    sim.assert_one("critical", ID, "kubelet");
    // It is in another sleep by now.
    see(&mut sim, 8, kubelet(2, false));
    sim.assert_one("warning", ID, "kubelet");
    sim.reboot();
    sim.assert_none();
}

#[test]
fn an_old_line_counts_only_if_its_task_stays_blocked() {
    let mut sim = Sim::default();
    sim.logged(LINE, Span::mins(600), true);
    see(&mut sim, 7, kubelet(1, false));
    sim.wait(Span::secs(1));
    see(&mut sim, 7, None);
    sim.logged(LINE, Span::mins(1), false);
    see(&mut sim, 7, kubelet(5, false));
    assert_eq!(sim.ever_raised(), NONE);
    sim.wait(Span::secs(5));
    sim.assert_one("critical", ID, "kubelet");
}

#[test]
fn a_task_that_cannot_be_followed_ends_when_the_reports_do() {
    let mut sim = Sim::default();
    for _ in 0..3 {
        sim.log(LINE);
        sim.wait(Span::mins(4));
        sim.assert_one("warning", ID, "");
    }
    sim.wait(Span::mins(1));
    sim.assert_none();
}

#[test]
fn any_number_of_a_workloads_hung_tasks_hides_no_service_and_leaves_the_condition_false() {
    let mut sim = Sim::default();
    (100..1200).for_each(|pid| hang(&mut sim, pid));
    assert_eq!(sim.condition(KERNEL_PROBLEM), ConditionStatus::False);
    hang(&mut sim, 7);
    assert_eq!((followed(&sim).len(), followed(&sim)[0]), (1024, 7));
    see(&mut sim, 7, kubelet(1, false));
    hang(&mut sim, 5000);
    assert_eq!(sim.condition(KERNEL_PROBLEM), ConditionStatus::True);
}

#[test]
fn five_starts_of_one_service_in_the_window_warn() {
    let mut sim = Sim::default();
    let start = |sim: &mut Sim, service: &str, pid| {
        sim.tell(TasksFact::ServiceStarted {
            service: service.into(),
            pid,
        });
    };
    for pid in 1..9 {
        sim.wait(Span::mins(5));
        start(&mut sim, "kubelet", pid);
        start(&mut sim, "kubelet", pid);
        start(&mut sim, "containerd", 100 + pid);
    }
    assert_eq!(sim.ever_raised(), NONE);
    sim.restart();
    start(&mut sim, "kubelet", 9);
    sim.assert_one("warning", "ServiceRestarting", "kubelet");
    sim.wait(Span::mins(20));
    sim.assert_none();
    (1..5).for_each(|pid| start(&mut sim, "kubelet", pid));
    sim.reboot();
    start(&mut sim, "kubelet", 5);
    sim.assert_none();
    sim.sensor(SENSOR, SensorState::Failed);
    assert_eq!(sim.condition(KERNEL_PROBLEM), ConditionStatus::Unknown);
}
