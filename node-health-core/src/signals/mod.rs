//! The signals. Each has a folder here, with its sensors' descriptions, facts, config, detectors and
//! tests. `CONTRIBUTING.md` shows how to add one.
//!
//! The files beside this one are made from the list below: the type of all facts, the whole
//! config, and the catalog of sensors, detectors and alert kinds.

/// The one list of signals, in the order of `status`. It passes the list to the macro `$then`.
///
/// A line has the signal's folder, its variant of [`Fact`] with the type of its facts, and its key
/// in the config file, if any, with the type of that section. The five `hardware` tags keep the
/// format of recordings; a new signal needs none. A new section is left out of the state file while
/// it is unset, since the first release refuses a stored config with an unknown key.
macro_rules! with_signals {
    ($then:ident) => {
        $then! {
            link: Link(LinkFact), links: LinksConfig;
            lldp: Lldp(LldpFact);
            transmit: #[serde(rename(serialize = "hardware"))] Transmit(TransmitFact);
            devlink: #[serde(rename(serialize = "hardware"))] Devlink(DevlinkFact);
            rdma: #[serde(rename(serialize = "hardware"))] Rdma(RdmaFact),
                #[serde(skip_serializing_if = "is_default")] rdma: RdmaConfig;
            sandbox: Sandbox(SandboxFact), sandbox: SandboxConfig;
            pcie: #[serde(rename(serialize = "hardware"))] Pcie(PcieFact);
            topology: #[serde(rename(serialize = "hardware"))] Topology(TopologyFact), pcie: PcieConfig;
            kmsg: Kmsg(KmsgFact);
            gpu: Gpu(GpuFact), #[serde(skip_serializing_if = "is_default")] gpu: GpuConfig;
            kernel: Kernel(KernelFact);
            tasks: Tasks(TasksFact);
            storage: Storage(StorageFact);
            memory: Memory(MemoryFact);
            site: Site(SiteFact), #[serde(skip_serializing_if = "is_default")] rules: Rules;
        }
    };
}

macro_rules! declare_signals {
    ($($signal:ident: $(#[$tag:meta])? $variant:ident($fact:ty) $(, $(#[$section_tag:meta])? $key:ident: $section:ty)?;)+) => {
        $(pub mod $signal;)+

        /// Each signal's sensors and detectors.
        const SIGNALS: &[(&[&crate::model::Sensor], &[detector::Registration])] =
            &[$(($signal::SENSORS, $signal::detectors::ALL)),+];
    };
}
with_signals!(declare_signals);

pub mod catalog;
mod config;
mod detector;
mod fact;
mod inventory;
#[cfg(test)]
mod schema;
mod stored_fact;

pub use self::{
    config::Config,
    fact::{Fact, NodeView, Observation},
};
pub(crate) use self::{
    detector::{Context, Detector, Detectors},
    inventory::Inventory,
};

/// What nearly every detector uses.
mod prelude {
    pub(super) use node_health_api::{Action, Severity, Target, conditions::*};
    pub(super) use serde::{Deserialize, Serialize};

    pub(super) use super::{Config, Context, Detector, Fact, Inventory, detector::Pending};
    pub(super) use crate::{
        model::{AlertKind, BootTime, Finding, Renames, Span, Subject, Threshold, rename_keys},
        rules::{Bound, Source, TwoSources, Window, shortage},
    };
}

/// An error here means that a folder or a detector is missing from its list. See `build.rs`.
#[expect(unused_imports, reason = "they only have to resolve")]
mod registered {
    include!(concat!(env!("OUT_DIR"), "/registered.rs"));
}
