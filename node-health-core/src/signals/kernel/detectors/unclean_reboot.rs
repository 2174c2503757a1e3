//! `UncleanReboot`: the last boot ended with no shutdown.

use std::mem;

use crate::signals::{
    kernel::{KernelFact, SENSOR, TENANT_MESSAGE},
    prelude::*,
};

const ID: &str = "UncleanReboot";

/// Our own choice.
const CLEAR_AFTER: Threshold = Threshold::span(ID, "clearAfter", Span::mins(60));

const UNCLEAN_REBOOT: &AlertKind = &AlertKind {
    id: ID,
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[CLEAR_AFTER],
    fires: "when the last boot ended before the agent was told to stop, or pstore has a panic of it",
    clears: "{clearAfter}",
    advice: "Look in pstore, in kdump's folder and in the BMC's event log for a panic, a watchdog or \
             a loss of power.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UncleanReboot {
    /// The alert comes once in a boot, however often the agent starts.
    raised: bool,
}

impl UncleanReboot {
    fn raise(&mut self, message: String, cx: &mut Context<'_>) {
        let node = Subject::default();
        if !mem::replace(&mut self.raised, true) {
            cx.restart_timer(&node, cx.config.span(CLEAR_AFTER));
        } else if cx.finding(UNCLEAN_REBOOT, &node).is_none() {
            return;
        }
        cx.add_evidence(&node.target);
        cx.raise(
            UNCLEAN_REBOOT,
            &node,
            Finding::warning(Action::None, message),
        );
    }
}

impl Detector for UncleanReboot {
    fn kinds() -> &'static [&'static AlertKind] {
        &[UNCLEAN_REBOOT]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        let Some(last) = cx.inventory.boots.last else {
            return;
        };
        match fact {
            Fact::Started { .. } if last.agent_was_running && !self.raised => {
                let message = "the last boot ended with no shutdown; \
                               look in the BMC's event log for a watchdog or a loss of power";
                self.raise(message.into(), cx);
            }
            // pstore keeps a record until it is deleted, and with whole seconds.
            Fact::Kernel(KernelFact::Panic { time, reason })
                if time.as_second() >= last.seen.as_second() =>
            {
                let message = format!("the last boot ended in a panic: {reason}; see pstore");
                self.raise(message, cx);
            }
            _ => {}
        }
    }

    fn on_timer(&mut self, node: &Subject, cx: &mut Context<'_>) {
        cx.clear(UNCLEAN_REBOOT, node);
    }
}
