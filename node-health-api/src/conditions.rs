//! The table of Node conditions.
//!
//! The agent's conditions and labels come from it. So do the chart's admission policy, the alert
//! rules and the node-problem-detector monitor: run `cargo xtask generate` after a change.

/// A condition that the agent maintains. It is `True` while one of its alerts is critical.
#[derive(Debug, PartialEq, Eq)]
pub struct ConditionType {
    pub name: &'static str,
    /// The label that the Node has while the condition is `True`: its name after the prefix, and
    /// its value.
    pub label: Option<(&'static str, &'static str)>,
    /// Whether its alerts have the classification `Hardware`.
    pub hardware: bool,
    /// node-problem-detector's reason while the condition is `True`.
    pub npd_reason: &'static str,
    /// node-problem-detector's message while the condition is `False`.
    pub npd_healthy: &'static str,
}

/// Makes a constant of each row, and lists them all in `ALL`.
macro_rules! table {
    ($($(#[$doc:meta])* $constant:ident $fields:tt)+) => {
        $($(#[$doc])* pub const $constant: &ConditionType = &ConditionType $fields;)+

        /// In the order of `status`.
        pub const ALL: &[&ConditionType] = &[$($constant),+];
    };
}

table! {
    NETWORK_LINK_PROBLEM {
        name: "NetworkLinkProblem",
        label: Some(("network", "unhealthy")),
        hardware: true,
        npd_reason: "LinkIsUnhealthy",
        npd_healthy: "No network link has a critical alert",
    }
    PCIE_PROBLEM {
        name: "PCIeProblem",
        label: Some(("pcie", "unhealthy")),
        hardware: true,
        npd_reason: "PCIeIsUnhealthy",
        npd_healthy: "No PCIe device has a critical alert",
    }
    POD_SANDBOX_PROBLEM {
        name: "PodSandboxProblem",
        label: Some(("status", "wedged")),
        hardware: false,
        npd_reason: "SandboxesAreWedged",
        npd_healthy: "Pod sandboxes are not wedged",
    }
    /// The condition of every alert from `alert raise`.
    OPERATOR_ALERT {
        name: "OperatorAlert",
        label: None,
        hardware: false,
        npd_reason: "OperatorRaisedAlert",
        npd_healthy: "No operator has raised a critical alert",
    }
    /// It has no alerts of its own. Any critical alert with the action `reboot` makes it `True`.
    REBOOT_RECOMMENDED {
        name: "RebootRecommended",
        label: None,
        hardware: false,
        npd_reason: "RebootMayHelp",
        npd_healthy: "No critical alert calls for a reboot",
    }
    GPU_PROBLEM {
        name: "GPUProblem",
        label: Some(("gpu", "unhealthy")),
        hardware: true,
        npd_reason: "GpuIsUnhealthy",
        npd_healthy: "No GPU has a critical alert",
    }
    KERNEL_PROBLEM {
        name: "KernelProblem",
        label: Some(("kernel", "unhealthy")),
        hardware: false,
        npd_reason: "KernelIsUnhealthy",
        npd_healthy: "The kernel has no critical alert",
    }
    STORAGE_PROBLEM {
        name: "StorageProblem",
        label: Some(("storage", "unhealthy")),
        hardware: true,
        npd_reason: "StorageIsUnhealthy",
        npd_healthy: "No disk or filesystem has a critical alert",
    }
    MEMORY_PROBLEM {
        name: "MemoryProblem",
        label: Some(("memory", "unhealthy")),
        hardware: true,
        npd_reason: "MemoryIsUnhealthy",
        npd_healthy: "No memory or processor has a critical alert",
    }
}

/// `None` for a site's own condition, or that of another release.
pub fn find(name: &str) -> Option<&'static ConditionType> {
    ALL.iter().copied().find(|known| known.name == name)
}
