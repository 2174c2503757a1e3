use std::sync::Arc;

use super::*;
use crate::{
    signals::link::{LinkDetails, PortInterest},
    sim::*,
};

fn hear(sim: &mut Sim, name: &str, system: &str) {
    let index = sim.link(name).state.address.index;
    let neighbor = Arc::new(Neighbor {
        system: system.into(),
        port: "Ethernet12".into(),
    });
    sim.tell(LldpFact::Heard {
        index,
        name: name.into(),
        neighbor,
    });
}

fn switch(sim: &Sim) -> Option<String> {
    let status = sim.status();
    Some(status.device(PCI0)?.neighbor.as_ref()?.system.to_string())
}

fn message(sim: &Sim) -> String {
    sim.alert("LinkDown").unwrap().message.into()
}

#[test]
fn a_dead_link_names_its_switch_port_over_restarts_reboots_and_renames() {
    let mut sim = node(json!({}));
    hear(&mut sim, "eth0", "leaf-7");
    sim.pull("eth0");
    let expected = "has no carrier; it was on leaf-7 port Ethernet12; check the cable";
    assert!(message(&sim).contains(expected), "{}", message(&sim));
    sim.restart();
    sim.reboot();
    sim.change("eth0", |link| link.name = "rail0".into());
    sim.wait(Span::mins(600));
    assert!(message(&sim).contains(expected), "{}", message(&sim));
    assert_eq!(
        sim.alert("LinkDown").unwrap().neighbor.unwrap().system,
        "leaf-7"
    );
    assert_eq!(switch(&sim).unwrap(), "leaf-7");
    assert_eq!(sim.status().device(PCI1).unwrap().neighbor, None);
}

#[test]
fn a_standing_alert_names_a_switch_that_is_heard_later() {
    let mut sim = node(json!({}));
    for _ in 0..3 {
        sim.pull("eth0");
        sim.plug("eth0");
    }
    hear(&mut sim, "eth0", "leaf; 7");
    let message = sim.alert("LinkFlapping").unwrap().message;
    assert!(
        message.contains("in 10m; it is on leaf; 7 port Ethernet12; reseat"),
        "{message}"
    );
}

#[test]
fn a_switch_is_forgotten_only_if_it_is_not_heard_after_the_cable_was_out() {
    let mut sim = node(json!({}));
    hear(&mut sim, "eth0", "leaf-7");
    sim.wait(Span::mins(600));
    for is_heard in [true, false] {
        sim.pull("eth0");
        sim.requests.clear();
        sim.plug("eth0");
        assert!(
            sim.requests
                .iter()
                .any(|it| it.downcast::<PortInterest>().is_some())
        );
        sim.wait(Span::mins(9));
        assert_eq!(switch(&sim).unwrap(), "leaf-7");
        if is_heard {
            hear(&mut sim, "eth0", "leaf-7");
        }
        sim.wait(Span::mins(2));
        assert_eq!(switch(&sim).is_some(), is_heard);
    }
}

#[test]
fn another_card_in_the_slot_does_not_inherit_the_switch_port() {
    let mut link = nic("eth0", PCI0);
    link.identity.mac = Some("02:00:00:00:00:01".into());
    let mut sim = Sim::with_links(json!({}), vec![link]);
    hear(&mut sim, "eth0", "leaf-7");
    sim.link("eth0").identity.mac = Some("02:00:00:00:00:02".into());
    sim.reboot();
    assert_eq!(switch(&sim), None);
}

#[test]
fn a_dead_link_gives_the_drivers_reason_while_it_has_one() {
    let mut sim = node(json!({}));
    hear(&mut sim, "eth0", "leaf-7");
    sim.pull("eth0");
    let mut details = LinkDetails::default();
    details.reasons.push((1, "no cable".into()));
    sim.tell(LinkFact::Details(Arc::new(details)));
    assert!(message(&sim).contains("Ethernet12; the driver says: no cable; check"));
    sim.tell(LinkFact::Details(Arc::default()));
    assert!(!message(&sim).contains("driver"));
}
