use node_health_core::{
    engine::Engine,
    inventory::pci::DeviceKind,
    status::{Device, Health, Status},
    time::BootTime,
};

use super::*;

fn page(status: Status, metrics: &Metrics) -> String {
    let snapshot = Snapshot {
        status,
        config: Arc::default(),
        cause: BootTime::default(),
    };
    render(Arc::new(snapshot), metrics).unwrap()
}

fn series<'a>(page: &'a str, name: &str) -> Vec<&'a str> {
    page.lines().filter(|line| line.starts_with(name)).collect()
}

#[test]
fn the_bound_on_series_never_cuts_an_unhealthy_device() {
    let device = |index: usize| Device {
        id: format!("nic{index}").into(),
        kind: DeviceKind::Nic,
        interfaces: Vec::new(),
        health: if index == 4999 {
            Health::Unhealthy
        } else {
            Health::Healthy
        },
        offered: true,
        driver: None,
        link: None,
        carrier_losses: Some(0),
        at_fault: false,
        pci: None,
    };
    let status = Status {
        devices: (0..5000).map(device).collect(),
        ..Engine::default().status()
    };
    let page = page(status, &Metrics::default());
    let devices = series(&page, "node_health_device_unhealthy");
    assert_eq!(devices.len(), MAX_SERIES);
    assert_eq!(
        devices[0],
        r#"node_health_device_unhealthy{device="nic4999"} 1"#
    );
    assert!(page.contains(r#"node_health_devices{health="healthy"} 4999"#));
}
