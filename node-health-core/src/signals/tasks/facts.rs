//! What the tasks sensor reports.

use std::collections::{BTreeMap, BTreeSet};

use node_health_api::text;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::SENSOR;
use crate::model::{FactSummary, Request, SignalFact};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TasksFact {
    Hung(HungTask),
    /// The answer to [`FollowTasks`], and again when it differs. `None` for one that is not blocked.
    Followed(BTreeMap<u32, Option<Blocked>>),
    /// The host's own kubelet or container runtime has been run.
    ServiceStarted {
        service: SmolStr,
        pid: u32,
    },
}

/// The kernel has reported that this thread is blocked.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HungTask {
    pub pid: u32,
    /// Any process can choose its name.
    pub name: SmolStr,
}

impl HungTask {
    /// From `INFO: task NAME:PID blocked for more than 120 seconds.`, or `blocked in I/O wait for`.
    pub fn in_log(line: &str) -> Option<Self> {
        let rest = line
            .strip_prefix("INFO: task ")?
            .strip_suffix(" seconds.")?;
        let (task, _) = rest.rsplit_once(" for more than ")?;
        let task = task
            .trim_end_matches(" in I/O wait")
            .strip_suffix(" blocked")?;
        let (name, pid) = task.rsplit_once(':')?;
        Some(Self {
            pid: pid.parse().ok()?,
            name: text::clean(name, 64).into(),
        })
    }
}

/// A thread in uninterruptible sleep.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Blocked {
    /// Its context switches so far. With more, it has run in between.
    pub switches: u64,
    /// Set if its process is the host's own kubelet, container runtime or PID 1.
    pub service: Option<SmolStr>,
    /// The kernel function that it sleeps in.
    pub function: Option<SmolStr>,
    /// The mount point of the file that it works on, unless that is a pod's.
    pub mount: Option<SmolStr>,
    /// It waits, or may wait, on a pod's volume or on a network or FUSE filesystem.
    pub on_volume: bool,
}

/// Has the sensor watch these threads.
#[derive(Clone, Debug, Default)]
pub struct FollowTasks(pub BTreeSet<u32>);

impl Request for FollowTasks {}

impl SignalFact for TasksFact {
    fn summary(&self) -> FactSummary {
        match self {
            Self::Hung(HungTask { pid, name }) => {
                FactSummary::event(SENSOR, true, format!("the task {name} ({pid}) is hung"))
            }
            Self::Followed(tasks) => {
                let blocked = tasks.iter().filter_map(|(pid, state)| {
                    let function = state.as_ref()?.function.as_deref().unwrap_or("the kernel");
                    Some(format!("{pid} is blocked in {function}"))
                });
                FactSummary::list(SENSOR, tasks.len(), "hung tasks", blocked)
            }
            Self::ServiceStarted { service, pid } => {
                FactSummary::event(SENSOR, false, format!("{service} started as process {pid}"))
            }
        }
    }

    fn items(&self) -> usize {
        match self {
            Self::Followed(tasks) => tasks.len(),
            _ => 0,
        }
    }
}
