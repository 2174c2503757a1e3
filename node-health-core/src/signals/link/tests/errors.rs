use std::sync::Arc;

use crate::{
    signals::link::{ErrorCounts, LinkDetails},
    sim::*,
};

fn read(sim: &mut Sim, crc: u64, fec: Option<u64>) {
    sim.wait(Span::secs(15));
    let errors = vec![(
        1,
        ErrorCounts {
            crc: Some(crc),
            fec,
        },
    )];
    sim.tell(LinkFact::Details(Arc::new(LinkDetails {
        errors,
        ..LinkDetails::default()
    })));
}

#[test]
fn rising_crc_errors_warn_until_the_link_has_been_clean_for_the_window() {
    let mut sim = node(json!({}));
    read(&mut sim, 5000, None);
    read(&mut sim, 5099, None);
    sim.assert_none();
    assert_eq!(
        sim.why_not(),
        "99 of the 100 CRC errors in 10m that make LinkErrors"
    );
    read(&mut sim, 5100, None);
    sim.restart();
    sim.wait(Span::mins(9));
    sim.assert_one("warning", "LinkErrors", PCI0);
    assert_eq!(sim.health(PCI0), Health::Healthy);
    sim.wait(Span::mins(1));
    sim.assert_none();
}

#[test]
fn uncorrected_fec_blocks_have_a_limit_of_their_own() {
    let mut sim = node(json!({}));
    for fec in [Some(7), None, Some(500), Some(509)] {
        read(&mut sim, 0, fec);
    }
    sim.assert_none();
    read(&mut sim, 0, Some(510));
    assert!(
        sim.alert("LinkErrors")
            .unwrap()
            .message
            .contains("10 or more uncorrected FEC blocks")
    );
    sim.clear("LinkErrors").unwrap();
    read(&mut sim, 0, Some(511));
    sim.assert_none();
}

#[test]
fn a_replugged_cable_a_reloaded_driver_and_a_stopped_agent_are_no_errors() {
    let mut sim = node(json!({}));
    read(&mut sim, 0, Some(0));
    sim.pull("eth0");
    read(&mut sim, 300, Some(300));
    sim.plug("eth0");
    read(&mut sim, 900, Some(900));
    read(&mut sim, 0, Some(0));
    sim.pass(Span::mins(6000));
    sim.restart();
    read(&mut sim, 900, Some(900));
    assert_eq!(sim.ever_raised(), ["LinkDown"]);
}

#[test]
fn a_trickle_below_the_limit_never_warns() {
    let mut sim = node(json!({}));
    (0..200).for_each(|poll| read(&mut sim, 2 * poll, None));
    assert_eq!(sim.ever_raised(), NONE);
}
