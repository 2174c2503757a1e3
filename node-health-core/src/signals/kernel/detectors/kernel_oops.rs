//! `KernelOops`: the kernel has killed a task amid its own code, which may still hold locks.

use smol_str::SmolStr;

use crate::signals::{
    kernel::{KernelFact, Report, SENSOR, TENANT_MESSAGE},
    kmsg::LogLine,
    prelude::*,
};

/// The lines of one oops come within this time.
const ONE_REPORT: Span = Span::secs(5);

const KERNEL_OOPS: &AlertKind = &AlertKind {
    id: "KernelOops",
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[],
    fires: "at an oops or a BUG(), and not at a WARN()",
    clears: "a reboot, or `node-health alert clear KernelOops`",
    advice: "Keep the output of `dmesg` for the vendor of the kernel or the driver. Then drain the \
             node and reboot: the task that was killed may have left locks held.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelOops {
    /// The number of the last oops that was judged, by the log or by the kernel's counter.
    judged: u64,
    /// The first that the log has told of. Later ones often only follow from it.
    first: Option<Oops>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Oops {
    time: BootTime,
    what: SmolStr,
    place: Option<SmolStr>,
}

impl KernelOops {
    fn on_report(&mut self, report: Report, line: &LogLine, cx: &mut Context<'_>) {
        let time = line.time(cx.now.boot);
        match report {
            Report::Oops { what, number } => {
                self.count_up_to(number.unwrap_or(0), cx);
                let place = None;
                self.first.get_or_insert(Oops { time, what, place });
                cx.recur_at(KERNEL_OOPS, &Target::default(), time);
                self.raise(cx);
            }
            Report::Place(place) => {
                let lacks = |it: &&mut Oops| it.place.is_none() && time.since(it.time) < ONE_REPORT;
                if let Some(first) = self.first.as_mut().filter(lacks) {
                    first.place = Some(place);
                    self.raise(cx);
                }
            }
            Report::Warning => cx.count("warn", "", line.count()),
            _ => {}
        }
    }

    /// Returns whether any is news.
    fn count_up_to(&mut self, number: u64, cx: &mut Context<'_>) -> bool {
        let news = number.saturating_sub(self.judged);
        self.judged += news;
        cx.count("oops", "", news);
        news > 0
    }

    fn raise(&self, cx: &mut Context<'_>) {
        let what = self.first.as_ref().map(|it| match &it.place {
            Some(place) => format!(" in {place}: {}", it.what),
            None => format!(": {}", it.what),
        });
        let what = what.unwrap_or_default();
        let message = format!("the kernel had an oops{what}; drain the node and reboot");
        let finding = Finding {
            began: self.first.as_ref().map(|it| cx.now.at(it.time).wall),
            ..Finding::critical(Action::Reboot, message)
        };
        cx.add_evidence(&Target::default());
        cx.raise(KERNEL_OOPS, &Subject::default(), finding);
    }
}

impl Detector for KernelOops {
    fn kinds() -> &'static [&'static AlertKind] {
        &[KERNEL_OOPS]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        if let Some((line, report)) = LogLine::parsed(fact, Report::parse) {
            self.on_report(report, line, cx);
        } else if let Fact::Kernel(KernelFact::Counters(counters)) = fact
            && self.count_up_to(counters.oopses, cx)
        {
            self.raise(cx);
        }
    }

    fn on_operator_clear(&mut self, _: &str, _: &Subject, _: &mut Context<'_>) {
        self.first = None;
    }
}
