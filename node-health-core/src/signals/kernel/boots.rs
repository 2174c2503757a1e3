//! How the last boot ended. It is part of the inventory, since a reboot resets every detector.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::Moment;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Boots {
    /// The agent has started and has not been told to stop. The first release stores no such field,
    /// so a state of that release tells of no unclean reboot.
    running: bool,
    pub(super) last: Option<LastBoot>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LastBoot {
    /// When the agent last saved its state in it.
    pub seen: Timestamp,
    pub agent_was_running: bool,
}

impl Boots {
    /// After a reboot, `last_seen` is the time of the stored state.
    pub fn start(&mut self, last_seen: Option<Moment>) {
        if let Some(Moment { wall: seen, .. }) = last_seen {
            self.last = Some(LastBoot {
                seen,
                agent_was_running: self.running,
            });
        }
        self.running = true;
    }

    pub fn stop(&mut self) {
        self.running = false;
    }
}
