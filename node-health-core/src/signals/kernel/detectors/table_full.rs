//! `KernelTableFull`: a table that the whole node shares is nearly full, or has overflowed.

use std::collections::BTreeMap;

use crate::signals::{
    kernel::{KernelFact, ReadCounters, Report, SENSOR, TENANT_MESSAGE, Table, TableReading},
    kmsg::LogLine,
    prelude::*,
};

const ID: &str = "KernelTableFull";

/// Our own choice.
const PERCENT: Threshold = Threshold::count(ID, "percent", 90);
const CRITICAL_AFTER: Threshold = Threshold::span(ID, "criticalAfter", Span::mins(5));
/// Twice the sensor's longest pause, so that an overflow that goes on is seen as one.
const CLEAR_AFTER: Threshold = Threshold::span(ID, "clearAfter", Span::mins(1));

const KERNEL_TABLE_FULL: &AlertKind = &AlertKind {
    id: ID,
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[PERCENT, CRITICAL_AFTER, CLEAR_AFTER],
    fires: "when conntrack, a neighbour table, the PIDs or the file handles are over {percent}% or \
            overflow, and is critical after {criticalAfter} of overflow",
    clears: "{clearAfter} without either",
    advice: "Raise the limit that the message names, or stop the workload that fills the table. The \
             kubelet's podPidsLimit keeps one pod from taking every PID.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableFull {
    tables: BTreeMap<Table, State>,
    /// The sensor or the agent has stopped since the last reading.
    has_gap: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct State {
    reading: TableReading,
    /// When it was last over the threshold.
    high: Option<BootTime>,
    /// The first and the last time of the present run of overflows.
    overflow: Option<(BootTime, BootTime)>,
}

impl State {
    /// Readings come only when they differ, so what the last one said has held until now.
    fn hold(&mut self, cx: &Context<'_>) {
        let (now, quiet) = (cx.now.boot, cx.config.span(CLEAR_AFTER));
        if u64::from(self.reading.percent) >= cx.config.count(PERCENT) {
            self.high = Some(now);
        }
        if self.reading.is_full {
            self.overflowed(now);
        }
        self.high.take_if(|last| now.since(*last) >= quiet);
        self.overflow.take_if(|(_, last)| now.since(*last) >= quiet);
    }

    fn overflowed(&mut self, now: BootTime) {
        self.overflow = Some((self.overflow.map_or(now, |(first, _)| first), now));
    }
}

impl TableFull {
    fn on_reading(&mut self, reading: TableReading, cx: &mut Context<'_>) {
        let state = self.tables.entry(reading.table).or_insert(State {
            reading,
            high: None,
            overflow: None,
        });
        if self.has_gap {
            state.reading.is_full &= reading.is_full;
            state.reading.percent = state.reading.percent.min(reading.percent);
        }
        state.hold(cx);
        let news = reading.overflows.saturating_sub(state.reading.overflows);
        if news > 0 {
            state.overflowed(cx.now.boot);
            cx.count("table-overflow", reading.table.as_str(), news);
        } else if !reading.is_full && u64::from(reading.percent) < cx.config.count(PERCENT) {
            // Bursts with room between them are no lasting overflow.
            state.overflow = state.overflow.map(|(_, last)| (cx.now.boot, last));
        }
        state.reading = reading;
        if news > 0 || reading.percent > 0 {
            cx.add_evidence(&reading.table.as_str().into());
        }
        self.judge(reading.table, cx);
    }

    fn judge(&mut self, table: Table, cx: &mut Context<'_>) {
        let (subject, quiet) = (Subject::whole(table.as_str()), cx.config.span(CLEAR_AFTER));
        let Some(state) = self.tables.get_mut(&table) else {
            return cx.clear(KERNEL_TABLE_FULL, &subject);
        };
        state.hold(cx);
        let (limit, (what, sysctl)) = (cx.config.span(CRITICAL_AFTER), describe(table));
        let (severity, how, next) = match (state.overflow, state.high) {
            (Some((first, last)), _) if last.since(first) >= limit => (
                Severity::Critical,
                format!("has overflowed for over {limit}"),
                last + quiet,
            ),
            (Some((first, last)), _) => {
                let due = (first + limit).min(last + quiet);
                let next = if state.reading.is_full {
                    due
                } else {
                    last + quiet
                };
                (Severity::Warning, "has overflowed".into(), next)
            }
            (None, Some(last)) => {
                let how = format!("is over {}% full", cx.config.count(PERCENT));
                (Severity::Warning, how, last + quiet)
            }
            (None, None) => {
                cx.set_timer(&subject, None);
                return cx.clear(KERNEL_TABLE_FULL, &subject);
            }
        };
        cx.set_timer(&subject, Some(next));
        let message = format!("{what} {how}; raise {sysctl}, or stop what fills it");
        cx.raise(
            KERNEL_TABLE_FULL,
            &subject,
            Finding::new(severity, Action::None, message),
        );
    }
}

fn describe(table: Table) -> (&'static str, &'static str) {
    match table {
        Table::Conntrack => ("the conntrack table", "net.netfilter.nf_conntrack_max"),
        Table::Ipv4Neighbours => (
            "the IPv4 neighbour table",
            "net.ipv4.neigh.default.gc_thresh3",
        ),
        Table::Ipv6Neighbours => (
            "the IPv6 neighbour table",
            "net.ipv6.neigh.default.gc_thresh3",
        ),
        Table::Pids => ("the table of PIDs", "kernel.pid_max and kernel.threads-max"),
        Table::Files => ("the table of file handles", "fs.file-max"),
    }
}

impl Detector for TableFull {
    fn kinds() -> &'static [&'static AlertKind] {
        &[KERNEL_TABLE_FULL]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        if let Some((_, Report::TableOverflow)) = LogLine::parsed(fact, Report::parse) {
            cx.request(ReadCounters);
        }
        self.has_gap |= matches!(fact, Fact::Started { .. }) || fact.stops(SENSOR);
        match fact {
            Fact::Kernel(KernelFact::Counters(counters)) => {
                let readings = &counters.tables;
                self.tables
                    .retain(|table, _| readings.iter().any(|it| it.table == *table));
                readings.iter().for_each(|it| self.on_reading(*it, cx));
                self.has_gap = false;
            }
            Fact::Config(_) if !self.has_gap => {}
            _ => return,
        }
        Table::ALL.iter().for_each(|table| self.judge(*table, cx));
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        if let Ok(table) = subject.target.parse()
            && cx.can_confirm(KERNEL_TABLE_FULL, subject)
        {
            self.judge(table, cx);
        }
    }

    fn on_operator_clear(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        if let Ok(table) = subject.target.parse() {
            let entry = self.tables.entry(table);
            entry.and_modify(|it| (it.high, it.overflow) = (None, None));
            self.judge(table, cx);
        }
    }
}
