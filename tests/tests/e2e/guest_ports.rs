//! What needs real drivers: LLDP through a NIC's filter and a bond, a driver's reason and error
//! counters, the hardware in a ticket, and a fault that real reboots do not cure.

use std::{thread, time::Duration};

use node_health_tests::{
    ApiServer, Guest, GuestAgent, Health, Kernel, Lab, Status, Switch,
    faults::{self, cause},
    wait,
};
use serde_json::json;

const CONFIG: &str = "{sensors: {disabled: [sandbox]}, links: {include: [fault0]}}";
const CLUSTER: &str = "--node-name guest --kubeconfig /kubeconfig";

const INTEL: &str = "0000:01:00.0";

#[test]
fn a_ticket_has_what_the_drivers_and_the_switch_have_told() {
    let lab = Lab::new();
    let api = ApiServer::for_guest(&lab, &[]);
    api.create_node("guest");
    lab.ip_batch("tuntap add port1 mode tap\nlink set port1 up\ntuntap add port2 mode tap\nlink set port2 up\n");
    let guest = Guest::builder(&Kernel::newest())
        .with_agent()
        .fault_module()
        .programs(&["ip"])
        // With MSI-X, QEMU's model does not tell the driver of a lost link.
        .modules(&["e1000e IntMode=1,1", "bonding max_bonds=0"])
        .qemu("-smbios type=1,serial=RACK12U7");
    let guest = api.connect([1, 2].iter().fold(guest, |guest, number| {
        guest.qemu(&format!(
            "-netdev tap,id=cable{number},ifname=port{number},script=no,downscript=no \
             -device pcie-root-port,id=port{number},chassis={number},slot=1{number},addr=0x1{number} \
             -device e1000e,id=nic{number},bus=port{number},netdev=cable{number},mac=52:54:00:00:00:0{number},romfile="
        ))
    }));
    cause(&guest, "nic");
    let agent = GuestAgent::start_with(&guest, CONFIG, "", CLUSTER);
    guest
        .sh("ip link set fault0 up; ip link add bond0 type bond mode active-backup miimon 100; ip link set bond0 up
            for bus in 1 2; do ip link set $(ls /sys/bus/pci/devices/0000:0$bus:00.0/net) master bond0; done")
        .ok();
    let _switch = Switch::start(
        &lab,
        "leaf-7",
        &[("port1", "Ethernet1"), ("port2", "Ethernet2")],
    );
    let ports = |now: &Status| {
        json!([INTEL, "0000:02:00.0", "bond0"].map(|it| &now.device(it)["neighbor"]["port"]))
    };
    wait::until(
        "both members' ports",
        || agent.status(),
        |now| ports(now) == json!(["Ethernet1", "Ethernet2", null]),
    );

    errors_warn_and_a_dead_link_gives_its_reason(&guest, &agent);

    faults::set_cable(&guest, "nic1", false);
    wait::until(
        "the member's alert",
        || agent.status(),
        |now| now.alert_on("LinkDown", INTEL).is_object(),
    );
    let ticket = api.plugin("ticket guest").ok();
    for line in [
        "Machine serial: RACK12U7",
        "PCI address:    0000:01:00.0",
        "Slot:           11",
        "MAC:            52:54:00:00:00:01",
        "Switch:         leaf-7 port Ethernet1",
        "Serial number:  52-54-00-ff-ff-00-00-01 (the PCIe device's)",
        "Firmware:       2.1-0",
    ] {
        assert!(
            ticket.lines().any(|it| it == line),
            "{line} is not in:\n{ticket}"
        );
    }
    two_reboots_turn_a_gpus_fault_into_a_repair(&guest, agent);
}

fn errors_warn_and_a_dead_link_gives_its_reason(guest: &Guest, agent: &GuestAgent) {
    let wait_text = |id: &str, text: &str| {
        let has_text = |now: &Status| {
            now.alert_on(id, "fault0")["message"]
                .as_str()
                .is_some_and(|it| it.contains(text))
        };
        wait::until(text, || agent.status(), has_text)
    };
    // Errors in the 20 s after a link comes up do not count, and FEC is read once a minute after that.
    let mut count = 0;
    for text in [
        "100 or more CRC errors",
        "10 or more uncorrected FEC blocks",
    ] {
        wait::ok_within(Duration::from_mins(3), text, || {
            count += 100;
            cause(guest, &format!("errors {count} {count}"));
            thread::sleep(Duration::from_secs(2));
            let alert = agent.status().alert("LinkErrors").clone();
            anyhow::ensure!(
                alert["severity"] == "warning" && alert.to_string().contains(text),
                "{alert}"
            );
            Ok(())
        });
    }

    cause(guest, "cut 3 1");
    wait_text(
        "LinkDown",
        "fault0 has no carrier; the driver says: bad signal integrity (many physical errors); check",
    );
}

fn two_reboots_turn_a_gpus_fault_into_a_repair(guest: &Guest, agent: GuestAgent) {
    let mut agent = agent;
    for action in ["reset", "reset", "repair"] {
        cause(guest, "nvidia 1");
        cause(guest, &faults::xid(1, 48, "ECC"));
        let status = wait::until(
            "the Xid",
            || agent.status(),
            |now| now.alert("GpuFault").is_object(),
        );
        assert_eq!(status.alert("GpuFault")["action"], action);
        if action == "reset" {
            agent.stop();
            guest.reboot(&["/var/lib/node-health"]);
            agent = GuestAgent::start(guest, CONFIG);
        }
    }
    let history = agent.cli(&["history", "-o", "json"]).json();
    let faults = history
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["id"] == "GpuFault");
    let faults: Vec<_> = faults
        .map(|it| json!([it["action"], it["until"].is_string()]))
        .collect();
    assert_eq!(
        json!(faults),
        json!([["reset", true], ["reset", true], ["repair", false]])
    );
}
