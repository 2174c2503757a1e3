//! The config file's content. `docs/configuration.md` describes each key.

pub mod device_plugin;
pub mod links;
pub mod pcie;
pub mod sandbox;
pub mod tenant;

use std::{collections::BTreeMap, mem, path::PathBuf};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, IgnoredAny},
};

use self::{
    device_plugin::DevicePluginConfig, links::LinksConfig, pcie::PcieConfig,
    sandbox::SandboxConfig, tenant::TenantConfig,
};
use crate::{
    alerts::{AlertKind, Limit, Threshold},
    detectors,
    sensor::Sensor,
    text::{self, words},
    time::Span,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    pub enabled: bool,
    pub observe_only: bool,
    pub links: LinksConfig,
    pub sandbox: SandboxConfig,
    pub pcie: PcieConfig,
    pub sensors: SensorsConfig,
    pub detectors: BTreeMap<String, DetectorConfig>,
    pub kubernetes: KubernetesConfig,
    pub amd: AmdConfig,
    pub device_plugin: DevicePluginConfig,
    pub tenant: TenantConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: true,
            observe_only: false,
            links: LinksConfig::default(),
            sandbox: SandboxConfig::default(),
            pcie: PcieConfig::default(),
            sensors: SensorsConfig::default(),
            detectors: BTreeMap::new(),
            kubernetes: KubernetesConfig::default(),
            amd: AmdConfig::default(),
            device_plugin: DevicePluginConfig::default(),
            tenant: TenantConfig::default(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SensorsConfig {
    pub disabled: Vec<Sensor>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DetectorConfig {
    pub enabled: Option<bool>,
    #[serde(flatten, deserialize_with = "thresholds")]
    pub thresholds: BTreeMap<String, Limit>,
}

/// `flatten` hides the key from an error's path, so this puts it in the message.
fn thresholds<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Limit>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written {
        Good(Limit),
        Bad(IgnoredAny),
    }
    let checked = |(name, written)| match written {
        Written::Good(limit) => Ok((name, limit)),
        Written::Bad(_) => Err(D::Error::custom(format!(
            "{name} must be a whole number, or a duration such as 30s or 10m"
        ))),
    };
    let written = BTreeMap::<String, Written>::deserialize(from)?;
    written.into_iter().map(checked).collect()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesConfig {
    /// Of our labels and annotations. The closing slash is optional.
    prefix: String,
}

impl Default for KubernetesConfig {
    fn default() -> Self {
        Self {
            prefix: "node-health/".into(),
        }
    }
}

impl KubernetesConfig {
    /// With its closing slash.
    pub fn prefix(&self) -> String {
        format!("{}/", self.domain())
    }

    fn domain(&self) -> &str {
        self.prefix.strip_suffix('/').unwrap_or(&self.prefix)
    }

    fn validate(&self) -> Result<(), ConfigError> {
        let domain = self.domain();
        let reserved = |suffix: &&str| format!(".{domain}").ends_with(suffix);
        let problem = if !text::is_dns_name(domain) {
            "is not a lower-case DNS name such as health.example.com/"
        } else if [".kubernetes.io", ".k8s.io"].iter().any(reserved) {
            "is reserved for Kubernetes itself"
        } else {
            return Ok(());
        };
        Err(ConfigError::new(
            "kubernetes.prefix",
            format!("{:?} {problem}", self.prefix),
        ))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AmdConfig {
    pub socket: Option<PathBuf>,
}

words! {
    Mode {
        Active = "active",
        /// It judges as usual, but nothing that acts is told of a fault.
        ObserveOnly = "observeOnly",
        Disabled = "disabled",
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}: {problem}")]
pub struct ConfigError {
    key: String,
    problem: String,
}

impl ConfigError {
    pub fn new(key: impl Into<String>, problem: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            problem: problem.into(),
        }
    }
}

impl Config {
    pub fn mode(&self) -> Mode {
        match (self.enabled, self.observe_only) {
            (false, _) => Mode::Disabled,
            (true, true) => Mode::ObserveOnly,
            (true, false) => Mode::Active,
        }
    }

    pub fn runs(&self, sensor: Sensor) -> bool {
        // While the agent is off the device plugin offers every device, so it must know them.
        let needed = sensor == Sensor::Topology && !self.device_plugin.resources.is_empty();
        (self.enabled || needed) && !self.sensors.disabled.contains(&sensor)
    }

    pub fn detects(&self, kind: &AlertKind) -> bool {
        let detector = self.detectors.get(kind.id);
        self.enabled
            && detector
                .and_then(|detector| detector.enabled)
                .unwrap_or(true)
    }

    pub fn limit(&self, threshold: Threshold) -> Limit {
        let detector = self.detectors.get(threshold.alert);
        *detector
            .and_then(|d| d.thresholds.get(threshold.name))
            .unwrap_or(&threshold.default)
    }

    /// The value of a [`Threshold::count`]. `validate` has seen to it that the types agree.
    pub fn count(&self, threshold: Threshold) -> u32 {
        match self.limit(threshold) {
            Limit::Count(count) => count,
            Limit::Span(_) => u32::MAX,
        }
    }

    /// The value of a [`Threshold::span`].
    pub fn span(&self, threshold: Threshold) -> Span {
        match self.limit(threshold) {
            Limit::Span(span) => span,
            Limit::Count(seconds) => Span::secs(seconds.into()),
        }
    }

    /// Checks what the types alone cannot.
    pub fn validate(&self) -> Result<(), ConfigError> {
        self.links.validate()?;
        self.sandbox.validate()?;
        self.pcie.validate()?;
        self.kubernetes.validate()?;
        self.device_plugin.validate()?;
        self.tenant.validate()?;
        self.detectors
            .iter()
            .try_for_each(|(id, detector)| detector.validate(id))
    }
}

impl DetectorConfig {
    fn validate(&self, id: &str) -> Result<(), ConfigError> {
        let Some(kind) = AlertKind::find(id) else {
            let known: Vec<_> = detectors::kinds().map(|kind| kind.id).collect();
            let problem = format!("no such detector; there are {}", known.join(", "));
            return Err(ConfigError::new(format!("detectors.{id}"), problem));
        };
        for (name, limit) in &self.thresholds {
            let problem = match kind
                .thresholds
                .iter()
                .find(|threshold| threshold.name == name)
            {
                None => {
                    let names = kind.thresholds.iter().map(|threshold| threshold.name);
                    let known: Vec<_> = ["enabled"].into_iter().chain(names).collect();
                    format!("unknown key; {id} has {}", known.join(", "))
                }
                Some(known) if mem::discriminant(&known.default) != mem::discriminant(limit) => {
                    format!("{limit} is not a value like the default, {}", known.default)
                }
                Some(_)
                    if matches!(limit, Limit::Count(0)) || *limit == Limit::Span(Span::secs(0)) =>
                {
                    "must be above zero; to switch the detector off, set enabled: false".into()
                }
                Some(_) => continue,
            };
            return Err(ConfigError::new(format!("detectors.{id}.{name}"), problem));
        }
        Ok(())
    }
}
