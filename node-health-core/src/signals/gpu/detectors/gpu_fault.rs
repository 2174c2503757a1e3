//! `GpuFault`: a GPU's driver has reported a fault. Each signature is one finding on the GPU.

use std::collections::BTreeMap;

use jiff::Timestamp;
use node_health_api::{AMD, PciAddress};

use crate::{
    model::subjects_where,
    signals::{
        gpu::{Event, FELL_OFF_THE_BUS, Fault, GpuFact, GpuReading, Grade, Report, amd},
        kmsg::{KmsgFact, LogLine, SENSOR},
        prelude::*,
        topology::PollNow,
    },
};

/// Our own choice.
const CLEAR_AFTER: Threshold = Threshold::span(ID, "clearAfter", Span::mins(60));

/// A GPU reset leaves no line in the log. So a fault that needed one this long before the agent
/// first ran, as on the day it is installed, has most likely had it. Our own choice.
const LOOK_BACK: Threshold = Threshold::span(ID, "lookBack", Span::mins(24 * 60));

const FAULTS: Bound = Bound {
    name: "GPU faults",
    max: 1024,
    sensor: SENSOR,
};

const ID: &str = "GpuFault";

pub const GPU_FAULT: &AlertKind = &AlertKind {
    id: ID,
    condition: GPU_PROBLEM,
    sensor: SENSOR,
    thresholds: &[CLEAR_AFTER, LOOK_BACK],
    fires: "when a GPU's driver logs a fault that is not an application's own, or counts an \
            uncorrected error",
    clears: "for a warning, {clearAfter} without it. For a critical fault, a reboot, a rebind of the \
             driver, the driver's word that no recovery is needed, or `node-health alert clear \
             GpuFault`; only the last ends one that needs repair",
    advice: "Drain the GPU's workloads, and do as the action says. For reset, run `nvidia-smi \
             --gpu-reset` or `amd-smi reset --gpureset` and then clear the alert, since a reset does not \
             end it. For the vendor, keep the output of `nvidia-bug-report.sh` or `dmesg`.",
    tenant_message: "A GPU of this node has failed.",
    survives_reboot: true,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuFault {
    /// By GPU and signature. A finding with no record here is from before a reboot.
    #[serde(with = "crate::model::pairs")]
    faults: BTreeMap<Subject, Record>,
    /// The uncorrected errors that have been judged, by GPU and block.
    #[serde(with = "crate::model::pairs")]
    counted: BTreeMap<Subject, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Record {
    fault: Fault,
    vendor: u16,
    began: Timestamp,
    last: BootTime,
    binding: Option<u64>,
    /// What the driver has since said that the GPU needs.
    advised: Option<Action>,
    /// It came of a load of the driver whose own line is still to come.
    awaits_load: bool,
}

impl Record {
    fn new(
        fault: Fault,
        vendor: u16,
        time: BootTime,
        binding: Option<u64>,
        cx: &Context<'_>,
    ) -> Self {
        Self {
            fault,
            vendor,
            began: cx.now.at(time).wall,
            last: time,
            binding,
            advised: None,
            awaits_load: false,
        }
    }
}

impl GpuFault {
    fn on_line(&mut self, line: &LogLine, cx: &mut Context<'_>) {
        let Some(report) = Report::parse(&line.text) else {
            return;
        };
        let target = report.address.or_else(|| only_gpu(report.vendor, cx));
        let target = target.map(Target::from).unwrap_or_default();
        let time = line.time(cx.now.boot);
        // Without an address the binding is not known, so no later one may count as a rebind.
        let binding = report.address.map_or(Some(u64::MAX), |_| line.binding);
        let record = |fault: &Fault, cx: &Context<'_>| {
            let record = Record {
                awaits_load: matches!(report.event, Event::FailedProbe(_)),
                ..Record::new(fault.clone(), report.vendor, time, binding, cx)
            };
            match line.in_first_read && line.age > Some(cx.config.span(LOOK_BACK)) {
                true => long_ago(record, cx),
                false => record,
            }
        };
        // An application's errors would push the GPU's own out of the evidence.
        if report
            .fault()
            .is_none_or(|it| cx.config.gpu.grade(it, None).is_some())
        {
            cx.add_evidence(&target);
        }
        match &report.event {
            Event::Fault(fault) | Event::FailedProbe(fault) => {
                self.add(&target, record(fault, cx), cx)
            }
            Event::Advice(fault) => self.advise(&target, record(fault, cx), cx),
            Event::Uncorrected { block, total } => {
                let subject = Subject::part(target.clone(), block.clone());
                // The line may be of one die, so it never lowers the count.
                if self.counted.get(&subject) < Some(total) && self.count(subject, *total, cx) {
                    self.add(&target, record(&amd::uncorrected(), cx), cx);
                }
            }
            Event::Recovered => {
                let config = &cx.config.gpu;
                self.cure(cx, |subject, it| {
                    let grade = config.grade(&it.fault, None);
                    subject.target == target && matches!(grade, Some((Severity::Critical, _)))
                });
            }
            Event::Ended(signature) => self.cure(cx, |subject, _| {
                *subject == Subject::part(target.clone(), *signature)
            }),
            Event::Loaded => {
                self.cure(cx, |subject, it| {
                    let is_its = report.address.is_none() || subject.target == target;
                    it.vendor == report.vendor && is_its && !it.awaits_load
                });
                let own = self
                    .faults
                    .values_mut()
                    .filter(|it| it.vendor == report.vendor);
                own.for_each(|it| it.awaits_load = false);
            }
        }
    }

    fn on_reading(&mut self, gpu: &GpuReading, cx: &mut Context<'_>) {
        let (target, binding) = (Target::from(gpu.address), Some(gpu.binding));
        self.cure(cx, |subject, it| {
            subject.target == target && it.binding < binding
        });
        for (block, counts) in &gpu.errors {
            if self.count(
                Subject::part(target.clone(), block.clone()),
                counts.uncorrected,
                cx,
            ) {
                let record = Record::new(amd::uncorrected(), AMD, cx.now.boot, binding, cx);
                cx.add_evidence(&target);
                self.add(&target, record, cx);
            }
        }
    }

    /// Notes a block's total, and returns whether it has risen.
    fn count(&mut self, block: Subject, total: u64, cx: &mut Context<'_>) -> bool {
        let before = self.counted.remove(&block).unwrap_or(0);
        if total > 0 && cx.has_room(&self.counted, &block, FAULTS) {
            self.counted.insert(block, total);
        }
        if total != before {
            cx.save();
        }
        total > before
    }

    fn add(&mut self, target: &Target, mut new: Record, cx: &mut Context<'_>) {
        let subject = Subject::part(target.clone(), new.fault.signature.clone());
        if cx.config.gpu.grade(&new.fault, None).is_none()
            || !cx.has_room(&self.faults, &subject, FAULTS)
        {
            return;
        }
        if subject.part == FELL_OFF_THE_BUS {
            cx.request(PollNow);
        }
        cx.recur_at(GPU_FAULT, target, new.last);
        if let Some(old) = self.faults.remove(&subject) {
            (new.began, new.advised) = (old.began, old.advised);
            // One code can be fatal on one line, and not on the next.
            if old.fault.grade > new.fault.grade {
                (new.fault, new.binding) = (old.fault, old.binding);
            }
        }
        self.faults.insert(subject.clone(), new);
        self.judge(&subject, cx);
    }

    /// The driver's word replaces its last, and the action of each earlier fault of the GPU.
    fn advise(&mut self, target: &Target, advice: Record, cx: &mut Context<'_>) {
        if let (Grade::Critical(action), Some((Severity::Critical, _))) =
            (advice.fault.grade, cx.config.gpu.grade(&advice.fault, None))
        {
            for subject in subjects_where(&self.faults, |subject, _| subject.target == *target) {
                self.faults
                    .entry(subject.clone())
                    .and_modify(|it| it.advised = Some(action));
                self.judge(&subject, cx);
            }
        }
        self.faults.remove(&Subject::part(
            target.clone(),
            advice.fault.signature.clone(),
        ));
        self.add(target, advice, cx);
    }

    /// Ends the chosen faults, but none that needs a repair.
    fn cure(&mut self, cx: &mut Context<'_>, chosen: impl Fn(&Subject, &Record) -> bool) {
        for subject in subjects_where(&self.faults, chosen) {
            if !needs_repair(&subject, cx) {
                self.end(&subject, cx);
            }
        }
    }

    fn end(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        self.faults.remove(subject);
        cx.set_timer(subject, None);
        cx.clear(GPU_FAULT, subject);
    }

    fn judge(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        let Some(record) = self.faults.get(subject) else {
            return;
        };
        let Some((severity, action)) = cx.config.gpu.grade(&record.fault, record.advised) else {
            return self.end(subject, cx);
        };
        let expiry = record.last + cx.config.span(CLEAR_AFTER);
        if severity == Severity::Warning && cx.hold_until(subject, expiry) {
            return self.end(subject, cx);
        }
        let advice = match action {
            Action::None => "see the kernel log",
            Action::Reset => "drain and reset it, then clear this alert",
            Action::Reboot => "drain the node and reboot",
            Action::Repair => "have it replaced, then clear this alert",
        };
        let title = subject.target.parse().map(|at| cx.inventory.pci.title(at));
        let (title, what) = (title.unwrap_or("a GPU".into()), &record.fault.what);
        let finding = Finding {
            signature: Some(subject.part.clone()),
            began: Some(record.began),
            ..Finding::new(severity, action, format!("{title} {what}; {advice}"))
        };
        cx.raise(GPU_FAULT, subject, finding);
    }

    fn judge_all(&mut self, cx: &mut Context<'_>) {
        for subject in subjects_where(&self.faults, |_, _| true) {
            self.judge(&subject, cx);
        }
    }
}

/// A line without an address can be placed only if there is one GPU.
fn only_gpu(vendor: u16, cx: &Context<'_>) -> Option<PciAddress> {
    let mut gpus = cx.inventory.pci.devices().filter(|it| it.is_gpu_of(vendor));
    Some(gpus.next()?.address).filter(|_| gpus.next().is_none())
}

/// See [`LOOK_BACK`]. The warning counts from now, so that someone sees it.
fn long_ago(mut record: Record, cx: &Context<'_>) -> Record {
    if record.fault.grade == Grade::Critical(Action::Reset) {
        (record.fault.grade, record.last) = (Grade::Warning, cx.now.boot);
        record.fault.what += " long before the agent first ran, and may have been reset since";
    }
    record
}

fn needs_repair(subject: &Subject, cx: &Context<'_>) -> bool {
    let action = cx.config.overrides(GPU_FAULT).1;
    let finding = cx.finding(GPU_FAULT, subject);
    // The alert has its worst finding's signature, and may have turned to `repair` by coming back.
    let alert = cx
        .alert(GPU_FAULT, &subject.target)
        .filter(|it| it.signature.as_ref() == Some(&subject.part));
    let action = alert
        .filter(|it| it.caused_by.is_none())
        .map(|it| it.action)
        .max(action);
    finding.is_some_and(|it| {
        it.severity == Severity::Critical && action.unwrap_or(it.action) == Action::Repair
    })
}

impl Detector for GpuFault {
    fn kinds() -> &'static [&'static AlertKind] {
        &[GPU_FAULT]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        match fact {
            Fact::Kmsg(KmsgFact::Line(line)) => self.on_line(line, cx),
            Fact::Gpu(GpuFact::Gpus(gpus)) => gpus.iter().for_each(|gpu| self.on_reading(gpu, cx)),
            Fact::Started { .. } => {
                for subject in cx.subjects(GPU_FAULT) {
                    if !self.faults.contains_key(&subject) && !needs_repair(&subject, cx) {
                        cx.clear(GPU_FAULT, &subject);
                    }
                }
                self.judge_all(cx);
            }
            // The log may be read before the devices, whose slots and drivers the messages name.
            Fact::Config(_) | Fact::Sensor { .. } => self.judge_all(cx),
            _ => {}
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        self.judge(subject, cx);
    }

    fn on_operator_clear(&mut self, _: &str, subject: &Subject, cx: &mut Context<'_>) {
        self.end(subject, cx);
    }
}
