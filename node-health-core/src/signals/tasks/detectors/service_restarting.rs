//! `ServiceRestarting`: the kubelet or the container runtime keeps starting.

use std::collections::BTreeMap;

use smol_str::SmolStr;

use crate::signals::{
    kernel::TENANT_MESSAGE,
    prelude::*,
    tasks::{SENSOR, TasksFact},
};

const ID: &str = "ServiceRestarting";

/// As node-problem-detector's counters of restarts have them.
const STARTS: Threshold = Threshold::count(ID, "starts", 5);
const WINDOW: Threshold = Threshold::span(ID, "window", Span::mins(20));

/// The sensor knows fewer names than this.
const SERVICES: Bound = Bound {
    name: "services",
    max: 32,
    sensor: SENSOR,
};

const SERVICE_RESTARTING: &AlertKind = &AlertKind {
    id: ID,
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[STARTS, WINDOW],
    fires: "when the kubelet or the container runtime starts {starts} times in {window}",
    clears: "{window} without a start",
    advice: "`journalctl -u` with the service's name shows why it ends.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceRestarting {
    /// By service: its starts, and the process of the last.
    services: BTreeMap<SmolStr, (Window, u32)>,
}

impl Detector for ServiceRestarting {
    fn kinds() -> &'static [&'static AlertKind] {
        &[SERVICE_RESTARTING]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        let Fact::Tasks(TasksFact::ServiceStarted { service, pid }) = fact else {
            return;
        };
        if !cx.has_room(&self.services, service, SERVICES) {
            return;
        }
        let (starts, last) = self.services.entry(service.clone()).or_default();
        // A wrapper of the same name runs the real program in its own process.
        if std::mem::replace(last, *pid) == *pid {
            return;
        }
        let (limit, window) = (cx.config.count(STARTS), cx.config.span(WINDOW));
        let subject = Subject::whole(service.clone());
        starts.add(1, cx.now.boot, window);
        cx.count("service-start", service, 1);
        cx.add_evidence(service);
        cx.restart_timer(&subject, window);
        cx.save();
        if starts.sum(cx.now.boot, window) >= limit {
            let message = format!(
                "{service} has started {limit} times or more in {window}; see its log for why it ends"
            );
            cx.raise(
                SERVICE_RESTARTING,
                &subject,
                Finding::warning(Action::None, message),
            );
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        self.services.remove(&subject.target);
        cx.clear(SERVICE_RESTARTING, subject);
    }

    fn on_operator_clear(&mut self, _: &str, subject: &Subject, _: &mut Context<'_>) {
        self.services.remove(&subject.target);
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let (limit, window) = (config.count(STARTS), config.span(WINDOW));
        let near = self.services.iter().filter_map(|(service, (starts, _))| {
            let count = starts.sum_below(limit, now, window)?;
            Some((
                service.clone(),
                format!("{count} of {limit} starts in {window}"),
            ))
        });
        near.collect()
    }
}
