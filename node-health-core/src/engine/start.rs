//! Begins a run of the agent on the state that an earlier one left.

use std::sync::Arc;

use node_health_api::{SensorState, SensorStatus};
use smol_str::SmolStr;

use super::{Engine, START_LIMIT};
use crate::{
    model::{Moment, Step},
    rules::Origin,
    signals::{Config, catalog},
};

impl Engine {
    pub(super) fn start(
        &mut self,
        boot_id: &SmolStr,
        machine_id: Option<&SmolStr>,
        config: &Arc<Config>,
        at: Moment,
        step: &mut Step,
    ) {
        let stopped_at = (!self.boot_id.is_empty()).then_some(self.now.boot);
        let ids = self.machine_id.as_ref().zip(machine_id);
        let moved = ids.is_some_and(|(old, new)| old != new);
        let rebooted = moved || stopped_at.is_some() && self.boot_id != *boot_id;
        if rebooted {
            (self.detectors, self.timers) = Default::default();
            (self.log_position, self.inventory.exporters) = Default::default();
            self.sensors
                .values_mut()
                .for_each(|it| it.over_bound = None);
        }
        // An operator's alerts and silence stay: a new mainboard has another id too.
        if moved {
            (self.inventory, self.history) = Default::default();
        } else if rebooted {
            self.history
                .reboot(self.alerts.alerts(), self.now.wall, at.wall);
        }
        self.inventory
            .boots
            .start((rebooted && !moved).then_some(self.now));
        // After a rollback, the state may name alerts, conditions and sensors of a later release.
        // Nothing here would ever update them, so they go.
        self.alerts.clear_all(|name| {
            let kind = catalog::kind(&name.id);
            name.origin == Origin::BuiltIn
                && kind.is_none_or(|kind| moved || rebooted && !kind.survives_reboot)
        });
        self.sensors
            .retain(|name, _| catalog::sensor(name).is_some());

        (self.boot_id, self.now, self.started_at) = (boot_id.clone(), at, at.wall);
        self.machine_id = machine_id.cloned().or(self.machine_id.take());
        (self.node_ready, self.node_is_known, self.paused_until) = (None, false, None);
        self.overflows.clear();
        self.awaited = catalog::sensors().map(|one| one.name.into()).collect();
        self.awaited_until = at.boot + START_LIMIT;
        for name in &self.awaited {
            let sensor = self.sensors.entry(name.clone()).or_insert(SensorStatus {
                name: name.clone(),
                state: SensorState::Failed,
                detail: "it has not started yet".into(),
                lost: 0,
                over_bound: None,
            });
            sensor.lost = 0;
        }
        self.sensors.sort_keys();
        self.configure(config, step);
        self.update_links(step, |links, cx| links.start(stopped_at, rebooted, cx));
    }
}
