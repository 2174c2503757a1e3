//! What the sandbox sensor reports, and what the engine asks of it.

use serde::{Deserialize, Serialize};

use super::Summary;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum SandboxFact {}

impl SandboxFact {
    pub(super) fn summary(&self) -> Summary {
        match *self {}
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SandboxRequest {}
