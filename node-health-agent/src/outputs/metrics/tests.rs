use node_health_api::{Device, DeviceKind, Health, PciDevice, SensorState, SensorStatus, Status};
use node_health_core::{
    engine::Engine,
    model::{BootTime, Span},
    signals::{
        Fact, Observation,
        pcie::{self, AerErrors, AerSeverity, PcieFact},
        sandbox::{End, Run, SandboxFact, Verb},
    },
};

use super::*;
use crate::metrics::Metrics;

fn page(status: Status, metrics: &Metrics) -> String {
    let snapshot = Snapshot {
        knows_node: true,
        status,
        config: Arc::default(),
        cause: BootTime::default(),
    };
    render(Scrape {
        snapshot: Arc::new(snapshot),
        counts: metrics.copy(),
    })
    .unwrap()
}

fn series<'a>(page: &'a str, name: &str) -> Vec<&'a str> {
    page.lines().filter(|line| line.starts_with(name)).collect()
}

fn nic(id: &str, health: Health) -> Device {
    Device {
        altnames: Vec::new(),
        id: id.into(),
        kind: DeviceKind::Nic,
        interfaces: Default::default(),
        health,
        offered: true,
        driver: None,
        link: None,
        carrier_losses: Some(0),
        neighbor: None,
        at_fault: false,
        pci: id
            .parse()
            .ok()
            .map(|address| Arc::new(PciDevice::new(address, DeviceKind::Nic))),
    }
}

fn observe(metrics: &Metrics, fact: Fact) {
    metrics.observe(
        &Observation {
            at: Default::default(),
            fact,
        },
        &Default::default(),
    );
}

fn corrected(address: &str, count: u64) -> Fact {
    let (address, severity) = (address.parse().unwrap(), AerSeverity::Corrected);
    Fact::Pcie(PcieFact::Aer(AerErrors {
        address,
        severity,
        status: 0x40,
        count,
    }))
}

fn failed_add(plugin: &str) -> Fact {
    let run = Run {
        pid: 1,
        verb: Verb::Add,
        plugin: plugin.into(),
        interface: "eth0".into(),
        container: "c".into(),
        pod: None,
        delegate: false,
    };
    Fact::Sandbox(SandboxFact::Ended {
        run: Arc::new(run),
        took: Span::secs(1),
        end: End::Exit(1),
        text: None,
    })
}

#[test]
fn the_bound_on_series_never_cuts_an_unhealthy_device() {
    let healthy = (0..5000).map(|index| nic(&format!("nic{index}"), Health::Healthy));
    let devices = healthy.chain([nic("z", Health::Unhealthy)]).collect();
    let page = page(
        Status {
            devices,
            ..Engine::default().status()
        },
        &Metrics::default(),
    );
    let devices = series(&page, "node_health_device_unhealthy");
    assert_eq!(devices.len(), MAX_SERIES);
    assert_eq!(devices[0], r#"node_health_device_unhealthy{device="z"} 1"#);
    assert!(page.contains(r#"node_health_devices{health="healthy"} 5000"#));
}

#[test]
fn pcie_errors_add_up_from_zero_but_a_failed_sensor_claims_no_zero() {
    let metrics = Metrics::default();
    observe(&metrics, corrected("0000:01:00.0", 1));
    observe(&metrics, corrected("0000:01:00.0", 5000));
    let errors = |state| {
        let status = Status {
            devices: ["0000:01:00.0", "0000:02:00.0"]
                .map(|id| nic(id, Health::Healthy))
                .into(),
            sensors: vec![SensorStatus {
                over_bound: None,
                name: pcie::SENSOR.name.into(),
                state,
                detail: "".into(),
                lost: 0,
            }],
            ..Engine::default().status()
        };
        series(&page(status, &metrics), "node_health_pcie_errors_total").join("\n")
    };
    let seen = errors(SensorState::Active);
    assert_eq!(seen.lines().count(), 6);
    assert!(seen.contains(r#"{device="0000:01:00.0",severity="corrected"} 5001"#));
    assert!(seen.contains(r#"{device="0000:02:00.0",severity="fatal"} 0"#));
    assert!(!errors(SensorState::Failed).contains("0000:02:00.0"));
}

#[test]
fn plugins_and_devices_past_their_bounds_are_counted_as_other() {
    let metrics = Metrics::default();
    for index in (0..200).chain([0]) {
        observe(&metrics, failed_add(&format!("plugin{index}")));
        observe(&metrics, corrected(&format!("{index:02x}:00.0"), 1));
    }
    let page = page(Engine::default().status(), &metrics);
    assert_eq!(series(&page, "node_health_cni_failures_total").len(), 17);
    assert!(page.contains(r#"node_health_cni_failures_total{plugin="plugin0"} 2"#));
    assert!(page.contains(r#"node_health_cni_failures_total{plugin="other"} 184"#));
    assert!(
        page.contains(r#"node_health_pcie_errors_total{device="other",severity="corrected"} 72"#)
    );
}
