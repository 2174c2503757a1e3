//! The real agent on a sysfs tree of our own, for hardware that QEMU cannot emulate.

use std::fs;

use node_health_tests::{Agent, Health, Lab};

const HCA: &str = "0000:c1:00.0";
const PORT: &str = "/sys/class/infiniband/mlx5_0/ports/1";

/// Puts an Active InfiniBand port, with old errors, in the lab's `/sys/class`.
fn add_adapter(lab: &Lab) {
    lab.sh(&format!(
        "mkdir net {HCA}; mount --bind /sys/class/net net; mount -t tmpfs tmpfs /sys/class
        mkdir -p /sys/class/net {PORT}/counters; mount --move net /sys/class/net
        ln -s $PWD/{HCA} /sys/class/infiniband/mlx5_0/device"
    ))
    .ok();
    set("state", "4: ACTIVE");
    set("phys_state", "5: LinkUp");
    set("link_layer", "InfiniBand");
    set("counters/symbol_error", "40000");
    set("counters/link_downed", "17");
}

/// In one step, as the kernel would.
fn set(name: &str, value: &str) {
    fs::write(format!("{PORT}/new"), format!("{value}\n")).expect("writing the fixture");
    fs::rename(format!("{PORT}/new"), format!("{PORT}/{name}")).expect("writing the fixture");
}

#[test]
fn an_infiniband_port_that_loses_its_subnet_manager_is_down_until_it_is_active() {
    let lab = Lab::new();
    add_adapter(&lab);
    let agent = Agent::with_config(&lab, "detectors: {RdmaPortDown: {hold: 100ms}}");
    assert_eq!(agent.wait_sensor("rdma", "active").alert_ids(), [""; 0]);

    set("state", "2: INIT");
    let status = agent.wait_device(HCA, "unhealthy");
    let message = status.alert_on("RdmaPortDown", HCA)["message"].to_string();
    assert!(
        message.contains("INIT") && message.contains("subnet manager"),
        "{message}"
    );
    set("state", "4: ACTIVE");
    agent.wait_no_alert("RdmaPortDown");
}

#[test]
fn symbol_errors_that_rise_over_a_restart_are_critical() {
    let lab = Lab::new();
    add_adapter(&lab);
    let mut agent = Agent::with_config(&lab, "{}");
    assert_eq!(agent.wait_sensor("rdma", "active").alert_ids(), [""; 0]);

    set("counters/symbol_error", "40121");
    agent.restart();
    let status = agent.wait_condition("NetworkLinkProblem", "True");
    assert_eq!(status.alert_on("RdmaLinkErrors", HCA)["action"], "repair");
}
