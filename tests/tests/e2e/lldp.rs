//! The switch port in status, alerts and metrics, from a real lldpd and from frames that none would send.

use std::{
    os::fd::OwnedFd,
    thread,
    time::{Duration, Instant},
};

use node_health_tests::{Agent, Health, Lab, Run, Status, Switch, command, faults, wait};
use rustix::net::{AddressFamily, SendFlags, SocketType, netdevice::name_to_index, send, socket};
use serde_json::json;

const CONFIG: &str = "{links: {include: [eth2, eth3]}, detectors: {LinkDown: {hold: 100ms}}}";

fn wait_switch(agent: &Agent, link: &str, system: &str) -> Status {
    wait::until(
        system,
        || agent.status(),
        |now| now.device(link)["neighbor"]["system"] == system,
    )
}

#[test]
fn a_dead_link_names_its_switch_port_after_a_restart_too() {
    let lab = Lab::new();
    let (eth2, _eth3, _other) = (lab.cable("eth2"), lab.cable("eth3"), lab.cable("other"));
    let mut agent = Agent::builder(&lab)
        .config(CONFIG)
        .args(["--listen", "127.0.0.1:9464"])
        .start();
    // The node's own lldpd, which sends on the watched link, is not its neighbor.
    let _own = Switch::start(&lab, "this-node", &[("eth3", "eth3")]);
    let switch = Switch::start(
        &lab,
        "leaf-7",
        &[("far-other", "Ethernet1"), ("far-eth2", "Ethernet12")],
    );
    let neighbor = json!({"system": "leaf-7", "port": "Ethernet12"});
    assert_eq!(
        wait_switch(&agent, "eth2", "leaf-7").device("eth2")["neighbor"],
        neighbor
    );
    // It sends a last frame, without its name.
    drop(switch);

    eth2.pull();
    agent.wait_state("unhealthy");
    agent.restart();
    let status = agent.wait_state("unhealthy");
    let message = status.alert("LinkDown")["message"].as_str().unwrap();
    assert!(
        message.starts_with("eth2 has no carrier; it was on leaf-7 port Ethernet12; check"),
        "{message}"
    );
    assert_eq!(
        [
            &status.device("eth2")["neighbor"],
            &status.alert("LinkDown")["neighbor"]
        ],
        [&neighbor; 2]
    );
    assert!(status.device("eth3")["neighbor"].is_null());
    assert!(
        agent
            .cli(&["status"])
            .ok()
            .contains("  leaf-7 port Ethernet12")
    );
    let metrics = command("curl")
        .args(["-fsS", "http://127.0.0.1:9464/metrics"])
        .run()
        .ok();
    assert!(metrics.contains(r#"node_health_alert_neighbor{id="LinkDown",target="eth2",switch="leaf-7",port="Ethernet12"} 1"#));

    eth2.plug();
    let _moved = Switch::start(&lab, "leaf-8", &[("far-eth2", "Ethernet1")]);
    wait_switch(&agent, "eth2", "leaf-8");
    agent.wait_state("healthy");
    agent.restart();
    let history = agent.cli(&["history", "-o", "json"]).json();
    let [alert] = &history.as_array().unwrap()[..] else {
        panic!("{history}")
    };
    assert_eq!(
        json!(["id", "target", "severity", "action"].map(|it| &alert[it])),
        json!(["LinkDown", "eth2", "critical", "repair"])
    );
    assert!(alert["since"] == status.alert("LinkDown")["since"] && alert["until"].is_string());
    assert!(
        agent
            .cli(&["history"])
            .ok()
            .contains("LinkDown  eth2    critical  repair")
    );
}

/// A socket that sends whole frames on an interface.
fn sender(interface: &str) -> OwnedFd {
    let socket = socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
    // SAFETY: it is a C struct of integers, for which all zeros is a valid value.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_ifindex = name_to_index(&socket, interface).unwrap().cast_signed();
    let fd = std::os::fd::AsRawFd::as_raw_fd(&socket);
    // SAFETY: the pointer is to a live address of the given size.
    let bound = unsafe {
        libc::bind(
            fd,
            (&raw const address).cast(),
            size_of_val(&address) as u32,
        )
    };
    assert_eq!(bound, 0);
    socket
}

fn announce(socket: &OwnedFd, system: &[u8]) {
    let start =
        b"\x01\x80\xc2\0\0\x0e\x02\0\0\0\0\x01\x88\xcc\x02\x02\x07c\x04\x02\x05p\x06\x02\0\x78\x0a";
    let frame = [start, &[system.len() as u8][..], system, &[0, 0]].concat();
    send(socket, &frame, SendFlags::empty()).unwrap();
}

#[test]
fn a_flood_is_dropped_in_the_kernel_and_a_name_stays_text() {
    let lab = Lab::new();
    let (_eth2, eth3, _pod) = (lab.cable("eth2"), lab.cable("eth3"), lab.cable("pod"));
    let agent = Agent::builder(&lab)
        .config(CONFIG)
        .args(["--listen", "127.0.0.1:9464"])
        .start();
    let [flooded, quiet, unwatched] = ["far-eth2", "far-eth3", "far-pod"].map(sender);
    let hear = |socket, link, name: &[u8], shown: &str| {
        let status = || {
            announce(socket, name);
            thread::sleep(Duration::from_millis(500));
            agent.status()
        };
        wait::until(shown, status, |now| {
            now.device(link)["neighbor"]["system"] == shown
        })
    };
    hear(&flooded, "eth2", b"first", "first");

    // The main thread reads the frames, so it would sleep and wake for each that came through.
    let (wakes, began) = (agent.usage("voluntary_ctxt_switches"), Instant::now());
    for number in 0..100_000 {
        announce(
            [&flooded, &unwatched][number % 2],
            number.to_string().as_bytes(),
        );
    }
    let wakes = agent.usage("voluntary_ctxt_switches") - wakes;
    assert!(
        wakes < 100 + 20 * began.elapsed().as_secs(),
        "{wakes} in {:?}",
        began.elapsed()
    );
    let name = r#"a?[2J b"\<�"#;
    hear(&quiet, "eth3", b"a\x1b[2J\nb\"\\<\xff", name);
    eth3.pull();
    let status = agent.wait_state("unhealthy");
    assert!(
        status.alert("LinkDown")["message"]
            .as_str()
            .unwrap()
            .contains(name)
    );
    let metrics = command("curl")
        .args(["-fsS", "http://127.0.0.1:9464/metrics"])
        .run()
        .ok();
    assert!(
        metrics.contains(r#"switch="a?[2J b\"\\<�",port="p"} 1"#),
        "{metrics}"
    );
    hear(&flooded, "eth2", b"last", "last");
}

#[test]
fn without_its_capability_the_sensor_says_so_and_the_node_is_healthy() {
    let lab = Lab::new();
    let _eth2 = lab.cable("eth2");
    let wrapper: Vec<_> = faults::AS_THE_FIRST_RELEASE.split_whitespace().collect();
    let agent = Agent::builder(&lab)
        .config(CONFIG)
        .wrapper(&wrapper)
        .start();
    let status = agent.wait_state("healthy");
    assert_eq!(status.sensor("lldp")["state"], "unsupported");
    assert!(
        status.sensor("lldp")["detail"]
            .as_str()
            .unwrap()
            .contains("CAP_NET_RAW")
    );
}
