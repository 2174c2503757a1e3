//! The `rules` section of the config.

use std::collections::BTreeSet;

use node_health_api::{Action, AlertId, Severity, conditions, text};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::SENSOR;
use crate::{
    config::ConfigError,
    model::{ExactCaseRegex, FIRST_RELEASE_IDS, MAX_MESSAGE_BYTES, Sensor, Span, check_alert_id},
    rules::{AlertName, Origin},
    signals::kmsg,
};

/// Each line of the kernel log is matched against each rule in turn.
pub const MAX_RULES: usize = 64;
const MAX_CONDITION_BYTES: usize = 128;
const FASTEST: Span = Span::millis(100);

/// The ids that were built in when rules came, besides [`FIRST_RELEASE_IDS`]. Add no id here: a rule
/// may have it already, and must keep working.
const RESERVED_IDS: &str = "BondDegraded GpuFault RdmaPortMissing RdmaRateDegraded";

/// Kubernetes taints a node and evicts its pods by these.
const KUBELET_CONDITIONS: &str = "Ready MemoryPressure DiskPressure PIDPressure NetworkUnavailable";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct Rules(pub Vec<Rule>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Rule {
    pub id: AlertId,
    pub kernel_log: Option<ExactCaseRegex>,
    pub metric: Option<MetricRule>,
    #[serde(default = "warning")]
    #[cfg_attr(test, schemars(schema_with = "crate::signals::schema::severity"))]
    pub severity: Severity,
    #[serde(default)]
    #[cfg_attr(test, schemars(schema_with = "crate::signals::schema::action"))]
    pub action: Action,
    #[serde(default = "site_problem")]
    pub condition: SmolStr,
    pub clear_after: Option<Span>,
    pub message: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct MetricRule {
    pub address: String,
    pub name: String,
    pub above: Option<f64>,
    pub below: Option<f64>,
    /// Compare a counter's rise since the reading before, and not its value.
    #[serde(default)]
    pub increase: bool,
    #[serde(default, rename = "for")]
    pub lasting: Span,
    #[serde(default = "half_a_minute")]
    pub every: Span,
    pub target_label: Option<String>,
}

fn warning() -> Severity {
    Severity::Warning
}

fn site_problem() -> SmolStr {
    SmolStr::new_static("SiteProblem")
}

fn half_a_minute() -> Span {
    Span::secs(30)
}

impl Rules {
    pub fn get(&self, id: &str) -> Option<&Rule> {
        self.0.iter().find(|rule| rule.id == id)
    }

    /// The conditions that exist only because a rule names them.
    pub fn conditions(&self) -> BTreeSet<&SmolStr> {
        let names = self.0.iter().map(|rule| &rule.condition);
        names
            .filter(|name| conditions::find(name).is_none())
            .collect()
    }

    pub fn metrics(&self) -> impl Iterator<Item = (&AlertId, &MetricRule)> {
        self.0
            .iter()
            .filter_map(|rule| Some((&rule.id, rule.metric.as_ref()?)))
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if self.0.len() > MAX_RULES {
            let problem = format!("{} rules are over the limit of {MAX_RULES}", self.0.len());
            return Err(ConfigError::new("rules", problem));
        }
        for (index, rule) in self.0.iter().enumerate() {
            let key = || format!("rules[{index}] ({})", text::clean(&rule.id, 80));
            rule.check(&self.0[..index])
                .map_err(|problem| ConfigError::new(key(), problem))?;
        }
        Ok(())
    }
}

impl Rule {
    pub fn sensor(&self) -> &'static Sensor {
        match self.metric {
            Some(_) => SENSOR,
            None => kmsg::SENSOR,
        }
    }

    /// How long its alert stands after the fault was last seen. `None` is until a reboot.
    pub(super) fn lasts(&self, severity: Severity) -> Option<Span> {
        let is_gauge = self.metric.as_ref().is_some_and(|it| !it.increase);
        self.clear_after.or(match severity {
            _ if is_gauge => Some(Span::default()),
            Severity::Warning => Some(Span::mins(60)),
            Severity::Critical => None,
        })
    }

    /// What it reads. An alert ends when this changes.
    pub(super) fn source(&self) -> String {
        match (&self.metric, &self.kernel_log) {
            (Some(it), _) => format!(
                "{} {} {:?} {}",
                it.address, it.name, it.target_label, it.increase
            ),
            (None, pattern) => pattern.iter().map(ToString::to_string).collect(),
        }
    }

    /// When it fires, for `explain`.
    pub fn fires(&self) -> String {
        let when = match &self.metric {
            Some(it) if it.lasting == Span::default() => {
                format!("at {} {}", it.address, it.fault())
            }
            Some(it) => format!("at {} {} for {}", it.address, it.fault(), it.lasting),
            None => format!("a line of the kernel log matches '{}'", self.source()),
        };
        text::clean(&format!("by the config's rule, when {when}"), usize::MAX)
    }

    /// What clears it, for `explain`.
    pub fn clears(&self, severity: Severity) -> String {
        let by_itself = match self.lasts(severity) {
            Some(span) if span == Span::default() => "a reading within the limit".into(),
            Some(span) => format!("{span} without the fault"),
            None => "a reboot".into(),
        };
        format!("{by_itself}, or `node-health alert clear {}`", self.id)
    }

    /// Why the rule is refused, if it is. `earlier` are the rules before it.
    pub fn check(&self, earlier: &[Rule]) -> Result<(), String> {
        let (id, condition) = (&self.id, &self.condition);
        check_alert_id(id)?;
        match (&self.kernel_log, &self.metric) {
            (Some(pattern), None) => drop(
                pattern
                    .compiled()
                    .map_err(|why| format!("kernelLog: {why}"))?,
            ),
            (None, Some(metric)) => metric.check()?,
            _ => return Err("it needs either kernelLog or metric".into()),
        }
        let mut built_in = FIRST_RELEASE_IDS.split(' ').chain(RESERVED_IDS.split(' '));
        let is_condition_character = |c| text::is_name_character(c) || c == '/';
        Err(if built_in.any(|reserved| id == reserved) {
            "that id is a built-in alert's; choose another".into()
        } else if earlier.iter().any(|other| other.id == *id) {
            "that id is used twice".into()
        } else if KUBELET_CONDITIONS
            .split(' ')
            .any(|it| it.eq_ignore_ascii_case(condition))
        {
            format!("the condition {condition} is the kubelet's own; choose another")
        } else if condition.len() > MAX_CONDITION_BYTES
            || !condition.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !condition.chars().all(is_condition_character)
        {
            format!(
                "{:?} is not a condition's type: use up to {MAX_CONDITION_BYTES} letters, digits, \
                 '-', '_', '.' and '/', starting with a letter or digit",
                text::clean(condition, 80)
            )
        } else if self
            .message
            .as_ref()
            .is_some_and(|it| it.len() > MAX_MESSAGE_BYTES)
        {
            format!("its message is over the limit of {MAX_MESSAGE_BYTES} bytes")
        } else if self.clear_after == Some(Span::default()) {
            "clearAfter must be above zero".into()
        } else {
            return Ok(());
        })
    }
}

impl From<&Rule> for AlertName {
    fn from(rule: &Rule) -> Self {
        Self::new(rule.id.clone(), Origin::Rule)
    }
}

impl MetricRule {
    pub fn is_beyond(&self, value: f64) -> bool {
        self.above.is_some_and(|it| value > it) || self.below.is_some_and(|it| value < it)
    }

    /// One value for two series of the same target.
    pub fn combine(&self, one: f64, other: f64) -> f64 {
        match self.above {
            _ if self.increase => one + other,
            Some(_) => one.max(other),
            None => one.min(other),
        }
    }

    /// Such as `DCGM_FI_DEV_GPU_TEMP is above 90`.
    pub(super) fn fault(&self) -> String {
        let relation = match self.above {
            _ if self.increase => "has risen by more than",
            Some(_) => "is above",
            None => "is below",
        };
        format!(
            "{} {relation} {}",
            self.name,
            self.above.or(self.below).unwrap_or_default()
        )
    }

    fn check(&self) -> Result<(), String> {
        let is_name = |name: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "_:.".contains(c);
            (1..=256).contains(&name.len()) && name.chars().all(allowed)
        };
        Err(if !is_name(&self.name) {
            format!(
                "metric.name: {:?} is not a metric's name; a rule takes no PromQL",
                text::clean(&self.name, 80)
            )
        } else if self.target_label.as_deref().is_some_and(|it| !is_name(it)) {
            "metric.targetLabel is not a label's name".into()
        } else if !self.above.xor(self.below).is_some_and(f64::is_finite) {
            "metric needs a number in either above or below".into()
        } else if self.increase && self.above.is_none() {
            "metric.increase needs above".into()
        } else if self.every < FASTEST {
            format!("metric.every must be at least {FASTEST}")
        } else {
            return Ok(());
        })
    }
}
