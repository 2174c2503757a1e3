//! The `sandbox` section of the config.

use serde::{Deserialize, Serialize};

use super::ConfigError;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SandboxConfig {}

impl SandboxConfig {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        Ok(())
    }

    /// The settings that the sandbox alerts name in their rules, as `{window}`.
    pub(crate) fn limits(&self) -> Vec<(&'static str, crate::alerts::Limit)> {
        Vec::new()
    }
}
