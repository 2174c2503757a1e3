use std::sync::Arc;

use super::*;
use crate::sim::*;

const ERROR: &str =
    "EXT4-fs error (device nvme0n1p2): ext4_find_entry:1683: inode #2: comm a: reading directory";

/// `/` is on the NVMe drive, and a pod's volume on `sda`.
fn layout() -> Layout {
    let disk = |serial: &str, address: &str| Disk {
        serial: Some(serial.into()),
        address: address.parse().ok(),
        ..Disk::default()
    };
    let filesystem = |mount: &str, disk: &str| Filesystem {
        kind: "ext4".into(),
        mounts: vec![mount.into()],
        is_system: mount == "/",
        disks: vec![disk.into()],
        ..Filesystem::default()
    };
    Layout {
        is_cut: false,
        disks: [
            ("nvme0n1".into(), disk("S1", DRIVE)),
            ("sda".into(), disk("S2", "")),
        ]
        .into(),
        filesystems: [
            ("nvme0n1p2".into(), filesystem("/", "nvme0n1")),
            ("sda".into(), filesystem("/v", "sda")),
        ]
        .into(),
    }
}

fn read(sim: &mut Sim, change: impl FnOnce(&mut Layout)) {
    let mut layout = layout();
    change(&mut layout);
    sim.tell(StorageFact::Layout(Arc::new(layout)));
}

fn root(layout: &mut Layout) -> &mut Filesystem {
    layout.filesystems.get_mut("nvme0n1p2").unwrap()
}

fn smart(sim: &mut Sim, state: &str, critical_warning: Option<u8>) {
    let (name, serial, address) = ("nvme0".into(), "S1".into(), DRIVE.parse().unwrap());
    sim.tell(StorageFact::Controllers(vec![Controller {
        name,
        address,
        serial,
        state: state.into(),
        critical_warning,
    }]));
}

fn fail(sim: &mut Sim, disk: &str, count: u64) {
    sim.tell(StorageFact::IoErrors {
        disk: disk.into(),
        kind: "I/O".into(),
        count,
    });
    read(sim, |_| {});
}

fn start() -> Sim {
    let mut sim = machine(json!({}));
    read(&mut sim, |_| {});
    smart(&mut sim, "live", Some(0));
    sim
}

#[test]
fn each_kernels_wording_is_read_and_a_healthy_disks_refusals_are_not() {
    let failed = |failure| Some(Event::Failed(failure));
    for (line, event) in [
        (
            "blk_update_request: I/O error, dev sda, sector 8 op 0x1:(WRITE) flags 0x800",
            Some(Event::IoError("I/O")),
        ),
        (
            "critical medium error, dev sda, sector 8 op 0x0:(READ) flags 0x0",
            Some(Event::IoError("critical medium")),
        ),
        (
            "critical target error, dev sda, sector 8 op 0x3:(DISCARD) flags 0x0",
            None,
        ),
        (
            "operation not supported error, dev sda, sector 8 op 0x1:(WRITE) flags 0x0",
            None,
        ),
        (
            "I/O error, dev loop3, sector 8 op 0x0:(READ) flags 0x0",
            None,
        ),
        (
            "EXT4-fs error (device sda) in ext4_reserve_inode_write:5787: Journal has aborted",
            failed(Failure::Error),
        ),
        (
            "EXT4-fs warning (device sda): ext4_dx_add_entry:2466: Directory index full!",
            None,
        ),
        (
            "Aborting journal on device sda-8.",
            failed(Failure::ReadOnly),
        ),
        (
            "XFS (sda): Log I/O Error Detected. Shutting down filesystem",
            failed(Failure::ShutDown),
        ),
        (
            "XFS (sda): Metadata I/O Error (0x1) detected at f+0x1/0x2 [xfs] (a.c:1).  Shutting down filesystem.",
            failed(Failure::ShutDown),
        ),
        (
            "XFS (sda): Filesystem has been shut down due to log error (0x2).",
            failed(Failure::ShutDown),
        ),
    ] {
        let report = event.map(|event| Report {
            device: "sda".into(),
            event,
        });
        assert_eq!(Report::parse(line), report, "{line}");
    }
}

#[test]
fn three_errors_under_the_root_are_critical_and_each_counts_once() {
    let (mut sim, id) = (start(), "DiskErrors");
    for pause in [6, 5, 1] {
        sim.log("I/O error, dev nvme0c0n1, sector 8 op 0x0:(READ) flags 0x0");
        fail(&mut sim, "nvme0c0n1", 1);
        sim.assert_one("warning", id, DRIVE);
        sim.wait(Span::mins(pause));
    }
    assert!(sim.why_not().contains("2 of 3 I/O errors"));
    sim.restart();
    fail(&mut sim, "nvme0n1", 1);
    sim.assert_one("critical", id, DRIVE);
    assert!(
        sim.alert(id)
            .unwrap()
            .message
            .starts_with("the disk nvme0n1 (serial S1), which holds /,")
    );
    sim.sensor(SENSOR, SensorState::Failed);
    sim.wait(Span::mins(20));
    assert_eq!(sim.condition(STORAGE_PROBLEM), ConditionStatus::True);
    sim.restart();
    sim.wait(Span::secs(5));
    sim.assert_none();
    fail(&mut sim, "nvme0n1", 3);
    sim.reboot();
    sim.assert_none();
}

#[test]
fn a_volume_only_warns_and_not_at_all_if_it_is_being_detached() {
    let mut sim = start();
    let break_it = |sim: &mut Sim| {
        sim.log("EXT4-fs (sda): shut down requested (2)");
        fail(sim, "sda", 500);
        sim.wait(Span::secs(3));
    };
    break_it(&mut sim);
    read(&mut sim, |it| {
        drop((it.disks.remove("sda"), it.filesystems.remove("sda")))
    });
    assert_eq!(sim.ever_raised(), NONE);
    break_it(&mut sim);
    read(&mut sim, |_| {});
    assert_eq!(
        sim.alerts(),
        ["warning DiskErrors sda", "warning FilesystemFailed sda"]
    );
    // Another volume gets its name.
    read(&mut sim, |it| {
        it.disks.get_mut("sda").unwrap().instance = 1;
        it.filesystems.get_mut("sda").unwrap().instance = 1;
    });
    sim.assert_none();
}

#[test]
fn a_filesystems_fault_is_seen_by_the_log_or_the_counter_and_ends_with_its_mount() {
    let (mut sim, id) = (machine(json!({})), "FilesystemFailed");
    // Its errors are from before this boot, and from a mount that has ended.
    sim.logged(ERROR, Span::mins(9), true);
    sim.logged(
        "EXT4-fs (nvme0n1p2): mounted filesystem with ordered data mode.",
        Span::mins(8),
        true,
    );
    let old = |it: &mut Layout| {
        (root(it).errors, root(it).last_error) = (4, "2020-01-01T00:00:00Z".parse().ok())
    };
    read(&mut sim, old);
    sim.assert_none();
    read(&mut sim, |it| root(it).errors = 5);
    sim.wait(Span::mins(600));
    sim.restart();
    sim.assert_one("critical", id, DRIVE);
    sim.clear(id).unwrap();
    read(&mut sim, |it| root(it).errors = 5);
    sim.assert_none();
    sim.log(ERROR);
    read(&mut sim, |it| root(it).errors = 5);
    sim.assert_one("critical", id, DRIVE);
    sim.reboot();
    read(&mut sim, old);
    sim.assert_none();
    read(&mut sim, |it| root(it).is_shut_down = true);
    assert!(sim.clear(id).is_ok());
    read(&mut sim, |it| root(it).is_shut_down = true);
    sim.assert_one("critical", id, DRIVE);
}

#[test]
fn only_a_system_filesystem_that_was_writable_can_turn_read_only() {
    let mut sim = machine(json!({}));
    let read_only = |it: &mut Layout| {
        it.filesystems
            .values_mut()
            .for_each(|it| it.is_read_only = true)
    };
    read(&mut sim, read_only);
    read(&mut sim, read_only);
    read(&mut sim, |_| {});
    read(&mut sim, read_only);
    assert_eq!(sim.ever_raised(), NONE);
    sim.reboot();
    read(&mut sim, |_| {});
    read(&mut sim, read_only);
    read(&mut sim, read_only);
    sim.assert_one("critical", "FilesystemFailed", DRIVE);
    read(&mut sim, |_| {});
    sim.assert_none();
}

#[test]
fn a_drives_warning_stands_until_it_is_read_to_be_gone() {
    let (mut sim, id) = (start(), "DiskFailing");
    smart(&mut sim, "resetting", None);
    sim.assert_none();
    smart(&mut sim, "live", Some(2));
    fail(&mut sim, "nvme0n1", 1);
    assert_eq!(sim.alert(id).unwrap().severity, Severity::Warning);
    assert!(sim.status().alerts.iter().all(|it| it.caused_by.is_none()));
    smart(&mut sim, "live", Some(3));
    sim.aer(fatal(DRIVE));
    assert_eq!(sim.alert(id).unwrap().action, Action::Repair);
    smart(&mut sim, "resetting", None);
    sim.reboot();
    read(&mut sim, |_| {});
    sim.assert_one("critical", id, DRIVE);
    smart(&mut sim, "live", Some(0));
    sim.assert_none();
}

#[test]
fn a_failing_drive_is_one_fault_whichever_layer_tells_first() {
    let layers: [fn(&mut Sim); 4] = [
        |sim| sim.aer(fatal(DRIVE)),
        |sim| smart(sim, "dead", None),
        |sim| fail(sim, "nvme0c0n1", 9),
        |sim| {
            sim.log(ERROR);
            read(sim, |_| {});
        },
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        let (mut sim, mut order) = (start(), layers);
        random.shuffle(&mut order);
        for tell in order {
            tell(&mut sim);
            let alerts = sim.status().alerts;
            assert!(alerts.iter().all(|it| it.target == DRIVE));
            assert_eq!(
                alerts.iter().filter(|it| it.caused_by.is_none()).count(),
                1,
                "{alerts:?}"
            );
        }
        assert_eq!(sim.alert("PCIeFatalError").unwrap().caused_by, None);
    }
}

#[test]
fn a_system_drive_that_the_kernel_lets_go_of_stays_at_fault() {
    let mut sim = start();
    sim.log("nvme nvme0: Removing after probe failure status: -19");
    sim.tell(StorageFact::Controllers(Vec::new()));
    read(&mut sim, |it| {
        it.disks.remove("nvme0n1");
        root(it).disks.clear();
    });
    sim.assert_one("critical", "DiskFailing", DRIVE);
    sim.scan(&[DRIVE]);
    assert!(
        sim.alert("DiskFailing")
            .unwrap()
            .message
            .contains("(serial S1), which holds /, has gone")
    );
}

#[test]
fn a_volume_on_the_system_disks_controller_only_warns() {
    let mut sim = start();
    let attach = |it: &mut Layout| {
        drop(
            it.disks
                .insert("nvme0n2".into(), it.disks["nvme0n1"].clone()),
        )
    };
    for _ in 0..3 {
        sim.log("I/O error, dev nvme0n2, sector 8 op 0x0:(READ) flags 0x0");
        read(&mut sim, attach);
        sim.wait(Span::secs(3));
    }
    sim.assert_one("warning", "DiskErrors", DRIVE);
    assert!(sim.alert("DiskErrors").unwrap().message.contains("nvme0n2"));
}
