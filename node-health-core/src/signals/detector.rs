//! The trait that detectors implement, and the set of all running detectors.

use std::{collections::BTreeMap, fmt::Debug};

use node_health_api::Target;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::Value;

use super::{Config, Fact, Inventory, catalog, link::LinkChange};
use crate::model::{AlertKind, BootTime, Limit, Renames, Subject};

pub type Context<'a> = crate::rules::Context<'a, Config, Inventory>;

/// A target that is close to an alert, and what is still missing for one.
pub type Pending = (Target, String);

/// Turns facts into findings. Its fields are saved across restarts, and reset by a reboot.
///
/// It runs even while config switches its alert off: the finding is then only hidden. A rollback
/// may reset its fields and keep its findings, so it should clear a finding even if it does not
/// remember raising it.
#[expect(unused_variables, reason = "the defaults ignore their arguments")]
pub trait Detector: Stored + Debug + Send + Sync {
    /// The alerts that it raises.
    fn kinds() -> &'static [&'static AlertKind]
    where
        Self: Sized;

    /// Config values besides thresholds that the texts of its kinds name, as `{name}`.
    fn settings(config: &Config) -> Vec<(&'static str, Limit)>
    where
        Self: Sized,
    {
        Vec::new()
    }

    /// Called for every fact of every signal, after the inventory was updated. Keep it quick.
    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {}

    /// Called for a watched link after each of its events and each survey, even if nothing changed,
    /// and when it is no longer watched. Also called for groups and counts of links. Only a detector
    /// with an alert of `NetworkLinkProblem` gets this call and the next.
    fn on_link(&mut self, change: &LinkChange, cx: &mut Context<'_>) {}

    /// Called when links get new subjects. The engine has moved their findings and timers already.
    fn on_rename(&mut self, renames: &Renames) {}

    /// Called when its timer for `subject` expires. `cx.now` is the time that was set.
    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {}

    /// Called after an operator has cleared one of its findings. It should forget the cause, or
    /// raise the finding again if the fault is known to be still there.
    fn on_operator_clear(&mut self, id: &str, subject: &Subject, cx: &mut Context<'_>) {}

    /// Called just before the alerts that a silence kept as warnings turn critical. It should drop
    /// what the planned work alone has caused.
    fn on_silence_end(&mut self, cx: &mut Context<'_>) {}

    /// For `explain`, such as "2 of 3 losses in 10m".
    fn pending(&self, now: BootTime, config: &Config, inventory: &Inventory) -> Vec<Pending> {
        Vec::new()
    }
}

/// Lets a boxed detector be copied and saved. Deriving `Clone` and `Serialize` provides it.
pub trait Stored {
    fn clone_box(&self) -> Box<dyn Detector>;
    fn to_json(&self) -> serde_json::Result<Value>;
}

impl<T: Detector + Clone + Serialize + 'static> Stored for T {
    fn clone_box(&self) -> Box<dyn Detector> {
        Box::new(self.clone())
    }

    fn to_json(&self) -> serde_json::Result<Value> {
        serde_json::to_value(self)
    }
}

impl Clone for Box<dyn Detector> {
    fn clone(&self) -> Self {
        self.clone_box()
    }
}

#[derive(Debug)]
pub struct Registration {
    /// Its module's name. The state file keeps its fields and timers under it, so it cannot change.
    pub name: &'static str,
    pub kinds: fn() -> &'static [&'static AlertKind],
    pub settings: fn(&Config) -> Vec<(&'static str, Limit)>,
    pub new: fn() -> Box<dyn Detector>,
    pub load: fn(Value) -> serde_json::Result<Box<dyn Detector>>,
}

impl Registration {
    pub fn raises(&self, id: &str) -> bool {
        (self.kinds)().iter().any(|kind| kind.id == id)
    }

    /// The name in camel case, as the state file has its keys.
    fn key(&self) -> String {
        let mut words = self.name.split('_');
        let first = words.next().unwrap_or_default().to_owned();
        words.fold(first, |key, word| {
            key + &word[..1].to_uppercase() + &word[1..]
        })
    }
}

/// Declares a signal's detectors and lists them in `ALL`. A line has a module and its type.
macro_rules! detectors {
    ($($module:ident: $detector:ident,)*) => {
        $(pub(in crate::signals) mod $module;)*

        pub(in crate::signals) const ALL: &[$crate::signals::detector::Registration] = &[
            $($crate::signals::detector::Registration {
                name: stringify!($module),
                kinds: <$module::$detector as $crate::signals::Detector>::kinds,
                settings: <$module::$detector as $crate::signals::Detector>::settings,
                new: || Box::<$module::$detector>::default(),
                load: |json| Ok(Box::new(serde_json::from_value::<$module::$detector>(json)?)),
            }),*
        ];
    };
}
pub(super) use detectors;

/// Every detector, with its state.
#[derive(Clone, Debug)]
pub struct Detectors {
    all: Vec<(&'static Registration, Box<dyn Detector>)>,
    /// The places of those that have an alert of `NetworkLinkProblem`.
    of_network: Vec<usize>,
}

impl Detectors {
    /// Calls `hook` on each detector that is `chosen`.
    pub fn run(
        &mut self,
        cx: &mut Context<'_>,
        chosen: impl Fn(&Registration) -> bool,
        hook: impl Fn(&mut dyn Detector, &mut Context<'_>),
    ) {
        for (registration, detector) in self.all.iter_mut().filter(|one| chosen(one.0)) {
            cx.detector = registration.name;
            hook(detector.as_mut(), cx);
        }
    }

    /// The same for those that have an alert of `NetworkLinkProblem`.
    pub fn run_network(
        &mut self,
        cx: &mut Context<'_>,
        hook: impl Fn(&mut dyn Detector, &mut Context<'_>),
    ) {
        for &place in &self.of_network {
            let (registration, detector) = &mut self.all[place];
            cx.detector = registration.name;
            hook(detector.as_mut(), cx);
        }
    }

    /// Tells the detector of this name, if this release has one, that its timer has expired.
    pub fn on_timer(&mut self, name: &str, subject: &Subject, cx: &mut Context<'_>) {
        if let Some((registration, detector)) = self.all.iter_mut().find(|one| one.0.name == name) {
            cx.detector = registration.name;
            detector.on_timer(subject, cx);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Detector> {
        self.all.iter().map(|(_, detector)| detector.as_ref())
    }
}

impl Default for Detectors {
    fn default() -> Self {
        let all: Vec<_> = catalog::detectors().map(|one| (one, (one.new)())).collect();
        let is_of_network = |place: &usize| {
            (all[*place].0.kinds)()
                .iter()
                .any(|kind| kind.is_of_network())
        };
        let of_network = (0..all.len()).filter(is_of_network).collect();
        Self { all, of_network }
    }
}

impl Serialize for Detectors {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut states = Vec::new();
        for (one, detector) in &self.all {
            let named = |error| ser::Error::custom(format!("detector {}: {error}", one.name));
            states.push((one.key(), detector.to_json().map_err(named)?));
        }
        to.collect_map(states)
    }
}

/// A detector that the file lacks starts empty, and one that this release lacks is ignored.
impl<'de> Deserialize<'de> for Detectors {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (mut states, mut detectors) = (
            BTreeMap::<String, Value>::deserialize(from)?,
            Self::default(),
        );
        for (registration, detector) in &mut detectors.all {
            if let Some(state) = states.remove(&registration.key()) {
                *detector = (registration.load)(state).map_err(de::Error::custom)?;
            }
        }
        Ok(detectors)
    }
}
