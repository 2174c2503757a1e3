//! Encodes the status as `nodehealth.v1.Status`, once for all clients.
//!
//! A fault changes few of the conditions, alerts, devices and sensors, so the bytes of the others are
//! copied from the last message. Protobuf reads messages that follow each other as one, with their
//! lists joined, so each item is encoded as a status that has only that item.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use node_health_api::{
    Alert, Condition, Device, SensorStatus,
    proto::{timestamp, v1},
};
use prost::{Message, bytes::Bytes};
use smol_str::SmolStr;

use crate::hub::Snapshot;

/// After this many items in a row have changed or left a list, the rest of it is encoded anew.
const LOOK_AHEAD: usize = 8;

/// Room for what a fault adds to the last message.
const GROWTH_BYTES: usize = 1024;

/// Its clones share the last message.
#[derive(Clone, Default)]
pub struct StatusEncoder(Arc<Mutex<Option<Encoded>>>);

struct Encoded {
    snapshot: Arc<Snapshot>,
    bytes: Bytes,
    /// Where each item is in `bytes`: the conditions, then the alerts, the devices and the sensors.
    places: Vec<Range<usize>>,
}

impl StatusEncoder {
    pub fn encode(&self, snapshot: &Arc<Snapshot>) -> Bytes {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match &*last {
            Some(last) if Arc::ptr_eq(&last.snapshot, snapshot) => last.bytes.clone(),
            _ => {
                let next = Encoded::new(snapshot, last.as_ref());
                last.insert(next).bytes.clone()
            }
        }
    }
}

impl Encoded {
    fn new(snapshot: &Arc<Snapshot>, last: Option<&Self>) -> Self {
        let (status, old) = (&snapshot.status, last.map(|it| &it.snapshot.status));
        let (old_bytes, old_places) = last.map_or((&[][..], &[][..]), |it| (&it.bytes, &it.places));
        let mut writer = Writer {
            bytes: Vec::with_capacity(old_bytes.len() + GROWTH_BYTES),
            places: Vec::with_capacity(old_places.len() + LOOK_AHEAD),
            old_bytes,
            old_places,
        };
        writer.append(&v1::Status {
            state: status.state.as_str().into(),
            mode: status.mode.as_str().into(),
            silenced_until: status.silenced_until.map(timestamp),
            ..v1::Status::default()
        });
        writer.list(&status.conditions, old.map(|it| &*it.conditions), condition);
        writer.list(&status.alerts, old.map(|it| &*it.alerts), alert);
        writer.list(&status.devices, old.map(|it| &*it.devices), device);
        writer.list(&status.sensors, old.map(|it| &*it.sensors), sensor);
        Self {
            snapshot: Arc::clone(snapshot),
            bytes: writer.bytes.into(),
            places: writer.places,
        }
    }
}

struct Writer<'a> {
    bytes: Vec<u8>,
    places: Vec<Range<usize>>,
    old_bytes: &'a [u8],
    /// From the list that is written next.
    old_places: &'a [Range<usize>],
}

impl Writer<'_> {
    fn append(&mut self, part: &v1::Status) {
        part.encode(&mut self.bytes)
            .expect("a vector grows as needed");
    }

    fn list<T: PartialEq>(&mut self, items: &[T], old: Option<&[T]>, alone: fn(&T) -> v1::Status) {
        let old = old.unwrap_or_default();
        let (places, later) = self.old_places.split_at(old.len());
        let mut next = 0;
        for item in items {
            let start = self.bytes.len();
            match (next..old.len())
                .take(LOOK_AHEAD)
                .find(|at| old[*at] == *item)
            {
                Some(at) => {
                    self.bytes
                        .extend_from_slice(&self.old_bytes[places[at].clone()]);
                    next = at + 1;
                }
                None => self.append(&alone(item)),
            }
            self.places.push(start..self.bytes.len());
        }
        self.old_places = later;
    }
}

fn strings(names: &[SmolStr]) -> Vec<String> {
    names.iter().map(|name| name.as_str().into()).collect()
}

fn condition(condition: &Condition) -> v1::Status {
    v1::Status {
        conditions: vec![v1::Condition {
            r#type: condition.name.as_str().into(),
            status: condition.status.as_str().into(),
            reason: condition.reason.as_str().into(),
            message: condition.message.as_str().into(),
            last_transition_time: Some(timestamp(condition.last_transition_time)),
        }],
        ..v1::Status::default()
    }
}

fn alert(alert: &Alert) -> v1::Status {
    v1::Status {
        alerts: vec![v1::Alert {
            id: alert.id.as_str().into(),
            target: alert.target.as_str().into(),
            severity: alert.severity.as_str().into(),
            action: alert.action.as_str().into(),
            since: Some(timestamp(alert.since)),
            message: alert.message.as_str().into(),
            classifications: strings(&alert.classifications),
            tenant_message: alert.tenant_message.as_deref().unwrap_or_default().into(),
        }],
        ..v1::Status::default()
    }
}

fn device(device: &Device) -> v1::Status {
    v1::Status {
        devices: vec![v1::Device {
            id: device.id.as_str().into(),
            interfaces: strings(&device.interfaces),
            health: device.health.as_str().into(),
            offered: device.offered,
        }],
        ..v1::Status::default()
    }
}

fn sensor(sensor: &SensorStatus) -> v1::Status {
    v1::Status {
        sensors: vec![v1::Sensor {
            name: sensor.name.as_str().into(),
            state: sensor.state.as_str().into(),
            detail: sensor.detail.as_str().into(),
        }],
        ..v1::Status::default()
    }
}

#[cfg(test)]
mod tests {
    use node_health_api::{NodeState, Status};
    use node_health_core::model::BootTime;
    use serde_json::{Value, json};

    use super::*;

    /// Each list has a random choice of 30 items, of which each has two forms.
    fn random_status(random: &mut fastrand::Rng) -> Status {
        let (time, share) = ("2030-01-01T00:00:00Z", random.u8(1..=10));
        let mut list = |item: &dyn Fn(String, &str) -> Value| {
            let mut items = Vec::new();
            for number in 0..30 {
                let form = if random.u8(..8) == 0 {
                    "changed"
                } else {
                    "as usual"
                };
                items.extend((random.u8(..10) < share).then(|| item(format!("n{number}"), form)));
            }
            items
        };
        serde_json::from_value(json!({
            "state": "unhealthy", "mode": "active", "silencedUntil": time,
            "conditions": list(&|name, form| json!({"type": name, "status": "True", "reason": "R",
                "message": form, "lastTransitionTime": time})),
            "alerts": list(&|name, form| json!({"id": "A", "target": name, "severity": "critical",
                "action": "none", "since": time, "message": form, "condition": "C", "classifications": ["X"]})),
            "devices": list(&|name, form| json!({"id": name, "kind": "nic", "interfaces": [form],
                "health": "healthy", "offered": true})),
            "sensors": list(&|name, form| json!({"name": name, "state": "active", "detail": form, "lost": 0})),
        }))
        .unwrap()
    }

    #[test]
    fn a_message_does_not_depend_on_those_before_it() {
        let (mut random, encoder) = (fastrand::Rng::with_seed(1), StatusEncoder::default());
        for _ in 0..200 {
            let snapshot = Arc::new(Snapshot {
                status: random_status(&mut random),
                config: Arc::default(),
                cause: BootTime::default(),
                knows_node: true,
            });
            let (bytes, status) = (encoder.encode(&snapshot), &snapshot.status);
            assert_eq!(bytes, StatusEncoder::default().encode(&snapshot));
            assert_eq!(bytes.as_ptr(), encoder.encode(&snapshot).as_ptr());

            let read = v1::Status::decode(bytes).unwrap();
            assert_eq!(
                (&*read.state, &*read.mode),
                (NodeState::Unhealthy.as_str(), "active")
            );
            assert_eq!(read.silenced_until, status.silenced_until.map(timestamp));
            let conditions = status
                .conditions
                .iter()
                .flat_map(|it| condition(it).conditions);
            assert_eq!(read.conditions, Vec::from_iter(conditions));
            assert_eq!(
                read.alerts,
                Vec::from_iter(status.alerts.iter().flat_map(|it| alert(it).alerts))
            );
            assert_eq!(
                read.devices,
                Vec::from_iter(status.devices.iter().flat_map(|it| device(it).devices))
            );
            assert_eq!(
                read.sensors,
                Vec::from_iter(status.sensors.iter().flat_map(|it| sensor(it).sensors))
            );
        }
    }
}
