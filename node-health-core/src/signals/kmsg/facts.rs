//! What the kmsg sensor reports, and which lines are worth reporting.

use std::{fmt::Write, sync::Arc};

use node_health_api::{PciAddress, Target};
use serde::{Deserialize, Serialize};

use super::SENSOR;
use crate::{
    model::{BootTime, FactSummary, SignalFact, Span},
    signals::{
        Config, Fact, gpu, kernel, memory, pcie,
        site::{Hit, Rules},
        storage, tasks,
    },
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum KmsgFact {
    /// A line of the kernel's own facility that has a [`Meaning`]. Lines come in the log's order.
    Line(Arc<LogLine>),
    /// The log has been read up to here.
    Read(LogPosition),
}

/// A record's place in the log of one boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    /// `syslog(2)` does not give it.
    pub sequence: Option<u64>,
    /// By the log's own clock, which drifts from the boot clock.
    pub micros: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LogLine {
    pub position: LogPosition,
    /// One whole record, as `/dev/kmsg` gives it: a line break or a byte outside ASCII is `\xNN`.
    /// So text that a workload chooses cannot begin a line of its own.
    pub text: String,
    /// How many lines of the same meaning came just before it, and were not sent.
    pub repeats: u64,
    /// Set if it was logged before the sensor started.
    pub age: Option<Span>,
    /// It was logged before any agent had read the log of this boot.
    pub in_first_read: bool,
    /// The [`binding`](gpu::GpuReading::binding) of the GPU that it names, when the line was read.
    pub binding: Option<u64>,
    /// The sensor matches the rules, so that no pattern runs on the engine's thread.
    pub hits: Vec<Hit>,
}

impl LogLine {
    pub fn time(&self, now: BootTime) -> BootTime {
        now.minus(self.age.unwrap_or_default())
    }

    /// How many lines it stands for.
    pub fn count(&self) -> u64 {
        self.repeats.saturating_add(1)
    }

    /// The line of this fact, with what `parse` makes of it.
    pub fn parsed<T>(fact: &Fact, parse: fn(&str) -> Option<T>) -> Option<(&Self, T)> {
        match fact {
            Fact::Kmsg(KmsgFact::Line(line)) => Some((line, parse(&line.text)?)),
            _ => None,
        }
    }

    /// The same line, as the sensor would have sent it under these rules.
    pub fn under(&self, rules: &Rules) -> Self {
        let hits = rules.hits(&self.text);
        Self {
            hits,
            ..self.clone()
        }
    }
}

/// All that the detectors take from a line's text. Of a storm of one meaning, few lines are sent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Meaning {
    pub gpu: Option<gpu::Report>,
    fatal_aer: Option<PciAddress>,
    kernel: Option<kernel::Report>,
    hung: Option<tasks::HungTask>,
    storage: Option<storage::Report>,
    memory: Option<memory::Report>,
    pub hits: Vec<Hit>,
}

impl Meaning {
    /// `None` for a line that no detector would use.
    pub fn of(text: &str, config: &Config) -> Option<Self> {
        let meaning = Self {
            gpu: gpu::Report::parse(text),
            fatal_aer: pcie::fatal_error_in_log(text),
            kernel: kernel::Report::parse(text),
            hung: tasks::HungTask::in_log(text),
            storage: storage::Report::parse(text),
            memory: memory::Report::parse(text),
            hits: config.rules.hits(text),
        };
        (meaning != Self::default()).then_some(meaning)
    }
}

impl KmsgFact {
    pub fn position(&self) -> LogPosition {
        match self {
            Self::Line(line) => line.position,
            Self::Read(position) => *position,
        }
    }
}

impl SignalFact for KmsgFact {
    fn summary(&self) -> FactSummary {
        let Self::Line(line) = self else {
            return FactSummary::reading(SENSOR.name, "read lines that tell of no fault");
        };
        let (mut text, report) = (line.text.clone(), gpu::Report::parse(&line.text));
        if line.repeats > 0 {
            let _ = write!(text, " (and {} like it)", line.repeats);
        }
        if let Some(age) = line.age {
            let _ = write!(text, " (logged {} earlier)", age.rounded());
        }
        let storage = storage::Report::parse(&line.text);
        let failure = !line.hits.is_empty()
            || report.as_ref().is_none_or(gpu::Report::is_failure)
                && storage.as_ref().is_none_or(storage::Report::is_failure);
        let address = report.and_then(|it| it.address);
        let address = address.or_else(|| pcie::fatal_error_in_log(&line.text));
        let mut named = line.hits.iter().map(|hit| hit.target.clone());
        FactSummary {
            device: address
                .map(Target::from)
                .or(storage.map(|it| it.device))
                .or(named.find(|it| !it.is_empty())),
            ..FactSummary::event(SENSOR, failure, text)
        }
    }

    /// The recorder reckons an item as about 256 bytes.
    fn items(&self) -> usize {
        match self {
            Self::Line(line) => (line.text.len() + 128 * line.hits.len()) / 256,
            Self::Read(_) => 0,
        }
    }
}
