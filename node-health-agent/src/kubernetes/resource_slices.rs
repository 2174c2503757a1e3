//! Finds the node and the PCI address of each device that a DRA driver publishes.

use std::collections::BTreeMap;

use kube::api::{NotUsed, Object};
use node_health_api::PciAddress;
use node_health_core::fleet::taints::Slice;
use serde::Deserialize;
use smol_str::SmolStr;

/// The standard attribute, and then the names under a driver's own domain: DraNet's, and those of earlier
/// releases of NVIDIA's and AMD's drivers.
const ADDRESS_ATTRIBUTES: [&str; 5] = [
    "pciBusID",
    "pciAddress",
    "pcieBusID",
    "pciAddr",
    "parentPciAddr",
];

pub type SliceObject = Object<SliceSpec, NotUsed>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceSpec {
    driver: SmolStr,
    pool: Pool,
    node_name: Option<SmolStr>,
    devices: Option<Vec<Device>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Pool {
    name: SmolStr,
    generation: i64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Device {
    name: SmolStr,
    node_name: Option<SmolStr>,
    attributes: BTreeMap<SmolStr, Attribute>,
    /// `v1beta1` has the last two in here.
    basic: Option<Box<Device>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Attribute {
    string: Option<SmolStr>,
}

impl Device {
    fn address(&self) -> Option<PciAddress> {
        let named = |name| {
            self.attributes
                .iter()
                .filter(move |(key, _)| key.rsplit('/').next() == Some(name))
        };
        ADDRESS_ATTRIBUTES
            .into_iter()
            .flat_map(named)
            .find_map(|(_, it)| it.string.as_ref()?.parse().ok())
    }
}

/// Devices with no node or no PCI address are left out.
pub fn read(SliceObject { spec, .. }: SliceObject) -> Slice {
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    for device in spec.devices.iter().flatten() {
        let fields = device.basic.as_deref().unwrap_or(device);
        if let Some((node, address)) = spec
            .node_name
            .as_ref()
            .or(fields.node_name.as_ref())
            .zip(fields.address())
        {
            devices
                .entry(node.clone())
                .or_default()
                .push((device.name.clone(), address));
        }
    }
    Slice {
        driver: spec.driver,
        pool: spec.pool.name,
        generation: spec.pool.generation,
        devices,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn an_address_is_found_in_each_version_and_under_each_drivers_name() {
        let at = |key: &str, text| json!({key: {"string": text}, "index": {"int": 1}});
        let object = json!({"metadata": {}, "spec": {"driver": "d", "pool": {"name": "p"}, "devices": [
            {"name": "a", "nodeName": "n", "attributes": at("resource.kubernetes.io/pciBusID", "00000000:AF:00.0")},
            {"name": "b", "basic": {"nodeName": "n", "attributes": at("dra.net/pciAddress", "0000:b0:00.1")}},
            {"name": "c", "nodeName": "n", "attributes": at("parentPciAddr", "0000:c0:00.0")},
            {"name": "no-address", "nodeName": "n", "attributes": at("pciBusID", "none")},
            {"name": "no-node", "attributes": at("pciBusID", "b1:00.0")},
        ]}});
        let devices = super::read(serde_json::from_value(object).unwrap()).devices;
        assert_eq!(
            json!(devices),
            json!({"n": [["a", "0000:af:00.0"], ["b", "0000:b0:00.1"], ["c", "0000:c0:00.0"]]})
        );
    }
}
