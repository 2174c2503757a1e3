//! `KernelLockup`: a CPU has been stuck in the kernel.

use crate::signals::{
    kernel::{KernelFact, Lockup, Report, SENSOR, TENANT_MESSAGE},
    kmsg::LogLine,
    prelude::*,
};

const ID: &str = "KernelLockup";

/// Our own choice.
const LOCKUPS: Threshold = Threshold::count(ID, "lockups", 3);
const WINDOW: Threshold = Threshold::span(ID, "window", Span::mins(10));

/// A lockup that goes on counts again after each such time.
const LASTING: Span = Span::secs(60);

/// The watchdogs and RCU have timeouts of their own, so they report one lockup this far apart.
const OTHER_DETECTOR: Span = Span::secs(30);

/// The probe and the log, or several CPUs, report one stall within this time.
const SAME_REPORT: Span = Span::secs(2);

const KERNEL_LOCKUP: &AlertKind = &AlertKind {
    id: ID,
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[LOCKUPS, WINDOW],
    fires: "at a soft or hard lockup or an RCU stall, and is critical from {lockups} in {window}",
    clears: "{window} without one",
    advice: "The stack after the report in `dmesg` names the driver or subsystem. On a virtual \
             machine, look first for a pause or an overloaded host.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelLockup {
    lockups: Window,
    /// The last report of each detector.
    soft: Option<Soft>,
    hard: Option<BootTime>,
    rcu: Option<BootTime>,
    /// What the present lockup's most telling report said.
    what: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Soft {
    time: BootTime,
    cpu: u32,
    seconds: u32,
}

impl KernelLockup {
    /// Whether this report is not one more of the lockup that was last counted.
    fn is_new(&self, lockup: &Lockup, time: BootTime) -> bool {
        let Some(counted) = self.lockups.last_time() else {
            return true;
        };
        let within = |last: Option<BootTime>, span| last.is_some_and(|it| time.since(it) < span);
        let is_apart = |own, other| {
            let soft = self.soft.map(|it| it.time);
            !within(own, SAME_REPORT) && !within(soft.max(other), OTHER_DETECTOR)
        };
        time.since(counted) >= LASTING
            || match *lockup {
                Lockup::Soft { cpu, seconds, .. } => {
                    // The CPU has run since its last report, or its time would have grown.
                    let restarted =
                        |it: Soft| it.time >= counted && it.cpu == cpu && seconds <= it.seconds;
                    time.minus(Span::secs(seconds.into())) > counted
                        || self.soft.is_some_and(restarted)
                }
                Lockup::Hard { .. } => is_apart(self.hard, self.rcu),
                Lockup::Rcu => is_apart(self.rcu, self.hard),
            }
    }

    fn add(&mut self, lockup: &Lockup, time: BootTime, cx: &mut Context<'_>) {
        let is_new = self.is_new(lockup, time);
        if is_new {
            self.lockups.add(1, time, cx.config.span(WINDOW));
            cx.count("lockup", "", 1);
        }
        match lockup {
            &Lockup::Soft {
                cpu,
                seconds,
                ref task,
            } => {
                self.soft = Some(Soft { time, cpu, seconds });
                self.what = format!("CPU {cpu} had a soft lockup in the task {task}");
            }
            Lockup::Hard { cpu } => {
                (self.hard, self.what) = (Some(time), format!("CPU {cpu} had a hard lockup"));
            }
            Lockup::Rcu => {
                self.rcu = Some(time);
                if is_new {
                    self.what = "RCU stalled, since a CPU or a task would not yield".into();
                }
            }
        }
        cx.add_evidence(&Target::default());
        cx.recur_at(KERNEL_LOCKUP, &Target::default(), time);
        self.judge(cx);
    }

    fn judge(&mut self, cx: &mut Context<'_>) {
        let (node, window) = (Subject::default(), cx.config.span(WINDOW));
        let Some(last) = self.lockups.last_time() else {
            return cx.clear(KERNEL_LOCKUP, &node);
        };
        if cx.hold_until(&node, last + window) {
            *self = Self::default();
            return cx.clear(KERNEL_LOCKUP, &node);
        }
        let is_often = self.lockups.sum(last, window) >= cx.config.count(LOCKUPS);
        let severity = cx.latch(KERNEL_LOCKUP, &node, is_often);
        let again = match severity {
            Severity::Critical => ", and lockups keep coming",
            Severity::Warning => "",
        };
        let message = format!("{}{again}; see the stack in the kernel log", self.what);
        cx.raise(
            KERNEL_LOCKUP,
            &node,
            Finding::new(severity, Action::None, message),
        );
    }
}

impl Detector for KernelLockup {
    fn kinds() -> &'static [&'static AlertKind] {
        &[KERNEL_LOCKUP]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        if let Some((line, Report::Lockup(lockup))) = LogLine::parsed(fact, Report::parse) {
            self.add(&lockup, line.time(cx.now.boot), cx);
        }
        match fact {
            Fact::Kernel(KernelFact::RcuStall) => self.add(&Lockup::Rcu, cx.now.boot, cx),
            Fact::Config(_) | Fact::Started { .. } => self.judge(cx),
            _ => {}
        }
    }

    fn on_timer(&mut self, _: &Subject, cx: &mut Context<'_>) {
        self.judge(cx);
    }

    fn on_operator_clear(&mut self, _: &str, _: &Subject, _: &mut Context<'_>) {
        *self = Self::default();
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        let (limit, window) = (config.count(LOCKUPS), config.span(WINDOW));
        let count = self.lockups.sum_below(limit, now, window);
        let why =
            count.map(|it| format!("{it} of {limit} lockups in {window} for a critical {ID}"));
        Vec::from_iter(why.map(|why| (Target::default(), why)))
    }
}
