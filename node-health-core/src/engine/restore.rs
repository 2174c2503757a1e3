//! Reads a stored state that may come from a later release, or be damaged in part.

use node_health_api::{Mode, conditions};
use serde::Deserialize;
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::Engine;
use crate::signals::Config;

/// The maps and lists of the state whose items can be left out one by one, innermost first.
const COLLECTIONS: [&[&str]; 10] = [
    &["board", "entries"],
    &["board"],
    &["conditions"],
    &["detectors"],
    &["history", "ended"],
    &["history"],
    &["inventory"],
    &["operator"],
    &["sensors"],
    &[],
];

impl Engine {
    /// Returns the engine, and the path and error of each part that had to be left out.
    ///
    /// Unknown names and fields are no errors. But a later release may store a value in a form
    /// that this one cannot read, and that must not cost the operator's alerts or the silence.
    pub fn restore(mut state: Value) -> serde_json::Result<(Self, Vec<String>)> {
        // The stored config may have keys that are unknown here. A start needs it only if the file is blank.
        let is_usable = Config::deserialize(&state["config"]).is_ok_and(|it| it.validate().is_ok());
        if let Some(Value::Object(config)) = state.get_mut("config").filter(|_| !is_usable) {
            config.retain(|key, _| key == "enabled" || key == "observeOnly");
        }
        if let Ok(engine) = Self::deserialize(&state) {
            return Ok((engine, Vec::new()));
        }
        let mut left_out = Vec::new();
        for path in COLLECTIONS {
            // Every field has a default, so a state with this one item shows if it can be read.
            let mut is_readable = |key: &str, item: Value| {
                let alone = path.iter().rfold(item, |inner, key| json!({*key: inner}));
                let error = Self::deserialize(alone).err();
                let name = [path, &[key]].concat().join(".");
                left_out.extend(error.as_ref().map(|error| format!("{name} ({error})")));
                error.is_none()
            };
            match path
                .iter()
                .try_fold(&mut state, |part, key| part.get_mut(key))
            {
                Some(Value::Object(map)) => {
                    map.retain(|key, it| is_readable(key, json!({key: it})))
                }
                Some(Value::Array(list)) => list.retain(|it| is_readable("item", json!([it]))),
                _ => {}
            }
        }
        Ok((Self::deserialize(state)?, left_out))
    }

    /// The conditions that a later release or a rule has left on the Node, by the stored state.
    /// Ask before [`Fact::Started`](crate::signals::Fact::Started), which drops those that are obsolete.
    pub fn obsolete_conditions(&self) -> Vec<SmolStr> {
        let names = self
            .conditions
            .keys()
            .filter(|_| self.config.mode() == Mode::Active);
        names
            .filter(|name| conditions::find(name).is_none())
            .cloned()
            .collect()
    }
}
