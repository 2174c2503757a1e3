//! Reading `node-health status -o json`, wherever the agent runs.

use std::{fmt, ops::Deref};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{Output, wait};

/// The lookups give `Value::Null` for what is absent, so `status.alert("X")["severity"]` is safe.
#[derive(Clone, PartialEq)]
pub struct Status(pub Value);

impl Status {
    pub fn condition(&self, kind: &str) -> &Value {
        self.find("conditions", |condition| condition["type"] == kind)
    }

    pub fn alert(&self, id: &str) -> &Value {
        self.find("alerts", |alert| alert["id"] == id)
    }

    pub fn alert_on(&self, id: &str, target: &str) -> &Value {
        self.find("alerts", |alert| {
            alert["id"] == id && alert["target"] == target
        })
    }

    /// Sorted, with one entry for each alert.
    pub fn alert_ids(&self) -> Vec<&str> {
        let alerts = self.list("alerts").iter();
        let mut ids: Vec<_> = alerts.filter_map(|alert| alert["id"].as_str()).collect();
        ids.sort_unstable();
        ids
    }

    /// By its id, or by one of its interfaces.
    pub fn device(&self, name: &str) -> &Value {
        self.find("devices", |device| {
            let mut interfaces = device["interfaces"].as_array().into_iter().flatten();
            device["id"] == name || interfaces.any(|interface| interface == name)
        })
    }

    pub fn sensor(&self, name: &str) -> &Value {
        self.find("sensors", |sensor| sensor["name"] == name)
    }

    pub fn list(&self, name: &str) -> &[Value] {
        self.0[name].as_array().map_or(&[], Vec::as_slice)
    }

    fn find(&self, list: &str, matches: impl Fn(&Value) -> bool) -> &Value {
        let found = self.list(list).iter().find(|item| matches(item));
        found.unwrap_or(&Value::Null)
    }
}

impl Deref for Status {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:#}", self.0)
    }
}

/// An agent that can be asked. Each `wait_` method returns the status that satisfied it.
pub trait Health {
    /// Runs `node-health` with these arguments, on this agent's socket.
    fn cli(&self, args: &[&str]) -> Output;

    /// What the agent has printed, over all its runs.
    fn log(&self) -> String;

    fn try_status(&self) -> Result<Status> {
        let text = self.cli(&["status", "-o", "json"]).result()?;
        Ok(Status(serde_json::from_str(&text)?))
    }

    #[track_caller]
    fn status(&self) -> Status {
        Status(self.cli(&["status", "-o", "json"]).json())
    }

    /// The last hour of `events`, with these filters.
    #[track_caller]
    fn past_events(&self, filters: &[&str]) -> Vec<Value> {
        let events = ["events", "--since", "1h", "--no-follow", "-o", "json"];
        self.cli(&[&events, filters].concat()).json_lines()
    }

    #[track_caller]
    fn wait_for(&self, what: &str, done: impl Fn(&Status) -> bool) -> Status {
        wait::ok(what, || {
            let status = self.try_status()?;
            ensure!(done(&status), "{status:?}");
            Ok(status)
        })
    }

    #[track_caller]
    fn wait_state(&self, state: &str) -> Status {
        self.wait_for(&format!("the node to be {state}"), |now| {
            now["state"] == state
        })
    }

    #[track_caller]
    fn wait_condition(&self, kind: &str, status: &str) -> Status {
        self.wait_for(&format!("{kind} to be {status}"), |now| {
            now.condition(kind)["status"] == status
        })
    }

    #[track_caller]
    fn wait_alert(&self, id: &str) -> Status {
        self.wait_for(&format!("{id} to fire"), |now| !now.alert(id).is_null())
    }

    #[track_caller]
    fn wait_no_alert(&self, id: &str) -> Status {
        self.wait_for(&format!("{id} to clear"), |now| now.alert(id).is_null())
    }

    #[track_caller]
    fn wait_device(&self, name: &str, health: &str) -> Status {
        self.wait_for(&format!("{name} to be {health}"), |now| {
            now.device(name)["health"] == health
        })
    }

    #[track_caller]
    fn wait_sensor(&self, name: &str, state: &str) -> Status {
        self.wait_for(&format!("the {name} sensor to be {state}"), |now| {
            now.sensor(name)["state"] == state
        })
    }

    #[track_caller]
    fn wait_log(&self, text: &str) {
        wait::ok(&format!("{text:?} in the agent's log"), || {
            ensure!(self.log().contains(text), "no such line");
            Ok(())
        });
    }
}
