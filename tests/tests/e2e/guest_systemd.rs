//! The shipped unit, under a real systemd as the guest's first process.

use std::{fs, path::Path};

use node_health_tests::{Guest, Kernel, Lab, Status, faults, tools, wait};

const UNITS: &str = "/lib/systemd/system";

fn boot() -> Guest {
    let mut guest = Guest::builder(&Kernel::newest())
        .with_agent()
        .programs(&["systemctl", "journalctl"])
        .debian_program("/lib/systemd/systemd")
        .debian_program("/lib/systemd/systemd-journald")
        .copy(Path::new("/etc/os-release"), "/etc/os-release")
        .copy(
            &tools::checkout().join("deploy/node-health.service"),
            "/etc/systemd/system/node-health.service",
        )
        .file("/etc/node-health/config.yaml", "")
        // Without one this would be a first boot, at which systemd enables every unit.
        .file("/etc/machine-id", "1".repeat(32) + "\n")
        .command_line("systemd.unit=multi-user.target")
        .modules(&["virtio_pci", "virtio_net"])
        .qemu("-device virtio-net-pci,id=nic,romfile=");
    // Only the targets and the journal, so that nothing else starts.
    for name in fs::read_dir(UNITS)
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap())
    {
        if name.ends_with(".target")
            || ["systemd-journald.service", "systemd-journald.socket"].contains(&&*name)
        {
            let path = format!("{UNITS}/{name}");
            guest = guest.copy(Path::new(&path), &path);
        }
    }
    guest.boot()
}

#[test]
fn the_unit_starts_every_probe_and_keeps_its_alerts_when_systemd_restarts_it() {
    let _lab = Lab::new();
    let guest = boot();
    wait::ok("systemd", || {
        guest.sh("systemctl start systemd-journald").result()
    });
    guest
        .sh("ip link set eth0 up; systemctl enable --now node-health")
        .ok();
    let wait_state = |state: &str| {
        let status = || {
            Status(
                serde_json::from_str(&guest.sh("node-health status -o json").stdout)
                    .unwrap_or_default(),
            )
        };
        wait::until(state, status, |now| now.0["state"] == state)
    };
    let status = wait_state("healthy");
    for sensor in [
        "link", "carrier", "lldp", "transmit", "sandbox", "kmsg", "tasks", "kernel", "storage",
        "memory",
    ] {
        assert_eq!(
            status.sensor(sensor)["state"],
            "active",
            "{}",
            status.sensor(sensor)
        );
    }
    guest.sh("node-health check").ok();

    faults::set_cable(&guest, "nic", false);
    let alert = wait_state("unhealthy").alert("LinkDown").clone();
    // It returns once the state is on disk.
    guest
        .sh("node-health silence --for 0s; systemctl kill --signal KILL node-health")
        .ok();
    let show = |property: &str| {
        guest
            .sh(&format!("systemctl show --value -p {property} node-health"))
            .ok()
    };
    wait::until("the restart", || show("NRestarts"), |count| count == "1");
    assert_eq!(wait_state("unhealthy").alert("LinkDown"), &alert);

    guest
        .sh("systemctl stop node-health; test -d /run/node-health")
        .ok();
    assert_eq!(show("Result"), "success");
    let journal = guest.sh("journalctl --no-pager -u node-health").ok();
    assert!(
        journal.contains("LinkDown") && !journal.contains("cannot lock"),
        "{journal}"
    );
}
