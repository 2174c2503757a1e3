//! Sorts hardware errors into those of memory and those of a processor, and raises `MachineCheck`.

mod dimms;
mod kinds;

use self::{dimms::Dimms, kinds::*};
use crate::signals::{
    kmsg::LogLine,
    memory::{Firmware, MachineCheck, MemoryFact, ReadDimms, Report},
    prelude::*,
};

/// What the kernel finds in the banks this soon after its start is left from before the reboot.
/// Firmware often leaves records there that tell of nothing.
const EARLY_MICROS: u64 = 60_000_000;

/// The part of the subject of `MachineCheck`, whose timer is then apart from that of the memory.
const PROCESSOR: &str = "processor";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HardwareErrors {
    dimms: Dimms,
    of_memory: TwoSources,
    of_processors: TwoSources,
    /// The firmware's last word on a record or a section was that it was not corrected.
    is_uncorrected: bool,
}

/// An error, as any of the sources tells of it.
struct Error {
    source: Source,
    count: u64,
    time: BootTime,
    is_of_memory: bool,
    is_corrected: bool,
    is_of_last_boot: bool,
    /// Where it was, for the message.
    place: String,
}

impl Error {
    fn of_check(check: &MachineCheck, source: Source, count: u64, time: BootTime) -> Self {
        Self {
            source,
            count,
            time,
            is_of_memory: check.is_of_memory(),
            is_corrected: check.is_corrected(),
            is_of_last_boot: false,
            place: format!(
                "in {}, with the code {:#06x}",
                check.place(),
                check.status & 0xffff
            ),
        }
    }
}

impl HardwareErrors {
    fn on_report(&mut self, report: Report, line: &LogLine, cx: &mut Context<'_>) {
        let time = line.time(cx.now.boot);
        match report {
            Report::Edac => cx.request(ReadDimms),
            Report::PageLost => dimms::uncorrectable(&Target::default(), time, cx),
            Report::MachineCheck {
                check,
                is_exception,
            } => {
                let is_early = line.age.is_some() && line.position.micros < EARLY_MICROS;
                let error = Error {
                    is_of_last_boot: is_early && !is_exception && !check.is_corrected(),
                    ..Error::of_check(&check, Source::Log, line.count(), time)
                };
                self.add(error, cx);
            }
            Report::Firmware { number, says } => {
                if let Firmware::Corrected | Firmware::Recoverable | Firmware::Fatal = says {
                    self.is_uncorrected = says != Firmware::Corrected;
                }
                // The kernel panics at a fatal one, so its sections may never be read.
                if !matches!(says, Firmware::Corrected | Firmware::Recoverable) {
                    let error = Error {
                        source: Source::Log,
                        count: line.count(),
                        time,
                        is_of_memory: says == Firmware::MemorySection,
                        is_corrected: !self.is_uncorrected,
                        is_of_last_boot: number.is_none(),
                        place: "that the firmware reported".into(),
                    };
                    self.add(error, cx);
                }
            }
        }
    }

    fn add(&mut self, error: Error, cx: &mut Context<'_>) {
        let Error {
            source,
            count,
            time,
            ..
        } = error;
        if error.is_of_memory && !error.is_of_last_boot {
            let news = self.of_memory.add(source, count, time);
            return match error.is_corrected {
                true => self.dimms.add_unplaced(news, time, cx),
                false => dimms::uncorrectable(&Target::default(), time, cx),
            };
        }
        cx.count(
            "machine-check",
            "",
            self.of_processors.add(source, count, time),
        );
        let subject = Subject::part("", PROCESSOR);
        let is_critical = !error.is_corrected && !error.is_of_last_boot;
        let before = cx.finding(MACHINE_CHECK, &subject).map(|it| it.severity);
        if !is_critical
            && (before == Some(Severity::Critical)
                || cx.hold_until(&subject, time + cx.config.span(CLEAR_AFTER)))
        {
            return;
        }
        let severity = cx.latch(MACHINE_CHECK, &subject, is_critical);
        cx.add_evidence(&subject.target);
        cx.recur_at(MACHINE_CHECK, &subject.target, time);
        // The first error gives the message, since each change of it is a write to the Node.
        if before != Some(severity) {
            let what = match (error.is_of_last_boot, error.is_corrected) {
                (true, _) => "before the last reboot there was a machine check",
                (false, true) => "a processor had a corrected machine check",
                (false, false) => "a processor had an uncorrected machine check",
            };
            let message = format!("{what} {}; see the BMC's event log", error.place);
            cx.raise(
                MACHINE_CHECK,
                &subject,
                Finding::new(severity, Action::None, message),
            );
        }
        if is_critical {
            cx.set_timer(&subject, None);
        }
    }
}

impl Detector for HardwareErrors {
    fn kinds() -> &'static [&'static AlertKind] {
        &[MEMORY_ERRORS, MEMORY_UNCORRECTABLE, MACHINE_CHECK]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        if let Some((line, report)) = LogLine::parsed(fact, Report::parse) {
            self.on_report(report, line, cx);
        }
        let now = cx.now.boot;
        match fact {
            Fact::Memory(MemoryFact::Dimms(dimms)) => self.dimms.on_reading(dimms, cx),
            Fact::Memory(MemoryFact::MachineCheck { check, count }) => {
                self.add(Error::of_check(check, Source::Probe, *count, now), cx);
            }
            Fact::Memory(MemoryFact::PageLost) => dimms::uncorrectable(&Target::default(), now, cx),
            Fact::Started { .. } => self.dimms.start(),
            _ => {}
        }
    }

    fn on_timer(&mut self, subject: &Subject, cx: &mut Context<'_>) {
        match subject.part.as_str() {
            PROCESSOR => cx.clear(MACHINE_CHECK, subject),
            _ => cx.clear(MEMORY_ERRORS, subject),
        }
    }

    fn on_operator_clear(&mut self, id: &str, subject: &Subject, _: &mut Context<'_>) {
        if id == MEMORY_ERRORS.id {
            self.dimms.forget(&subject.target);
        }
    }

    fn pending(&self, now: BootTime, config: &Config, _: &Inventory) -> Vec<Pending> {
        self.dimms.pending(now, config)
    }
}
