//! The alerts of memory and processors, and their thresholds. All are our own choice.

use crate::signals::{memory::SENSOR, prelude::*};

pub const ERRORS: Threshold = Threshold::count("MemoryErrors", "errors", 100);
pub const WINDOW: Threshold = Threshold::span("MemoryErrors", "window", Span::mins(60));
pub const CLEAR_AFTER: Threshold = Threshold::span("MachineCheck", "clearAfter", Span::mins(60));

pub const MEMORY_ERRORS: &AlertKind = &AlertKind {
    id: "MemoryErrors",
    condition: MEMORY_PROBLEM,
    sensor: SENSOR,
    thresholds: &[ERRORS, WINDOW],
    fires: "at {errors} corrected errors in {window} on one DIMM",
    clears: "{window} in which that rate was not reached",
    advice: "No data was lost. Plan to replace the DIMM, since such errors often come before an \
             uncorrected one. The BMC's event log has its slot.",
    tenant_message: "The memory of this node is failing.",
    survives_reboot: false,
    covered_by_redundancy: false,
};

pub const MEMORY_UNCORRECTABLE: &AlertKind = &AlertKind {
    id: "MemoryUncorrectable",
    thresholds: &[],
    fires: "at an uncorrected memory error",
    clears: "`node-health alert clear MemoryUncorrectable`, and no reboot",
    advice: "Drain the node, have the DIMM replaced, and then clear the alert. If the message names \
             no DIMM, the BMC's event log does.",
    survives_reboot: true,
    ..*MEMORY_ERRORS
};

pub const MACHINE_CHECK: &AlertKind = &AlertKind {
    id: "MachineCheck",
    thresholds: &[CLEAR_AFTER],
    fires: "at a machine check or a processor error that is not about memory, and is critical if \
            that was not corrected",
    clears: "for a corrected one, {clearAfter} without another. Otherwise a reboot, or \
             `node-health alert clear MachineCheck`",
    advice: "Decode the status with rasdaemon or mcelog, and give it to the vendor with the BMC's \
             event log.",
    tenant_message: "A processor of this node has failed.",
    ..*MEMORY_ERRORS
};
