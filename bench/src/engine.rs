//! The engine alone, in simulated time: its speed, and how its cost grows.

use std::{hint::black_box, iter};

use anyhow::{Result, ensure};
use node_health_core::{engine::Engine, model::Span, signals::Fact};

use crate::{
    Options,
    report::{self, size, time},
    samples::Samples,
    usage,
    workload::{self, Node},
};

/// Events are generated a batch at a time, outside the timed section.
const BATCH: usize = 4096;

/// Cache misses, and tables that grow by doubling, may cost this much and count as no growth.
const FLAT: f64 = 2.0;

/// Links change so often that their alerts stay active throughout.
const STORM: Span = Span::millis(16);

/// So slow that `LinkDown` often clears and returns, and each loss rewords `LinkFlapping`.
const SLOW: Span = Span::secs(8);

/// An engine, and an endless supply of events for it.
struct Subject {
    engine: Engine,
    facts: Box<dyn Iterator<Item = Fact>>,
    /// The simulated time between two events.
    step: Span,
}

impl Subject {
    fn new<I: IntoIterator<Item = Fact> + 'static>(
        nics: u32,
        step: Span,
        mut next: impl FnMut(&mut Node) -> I + 'static,
    ) -> Result<Self> {
        let mut node = Node::new(nics)?;
        Ok(Self {
            engine: node.engine(),
            facts: Box::new(iter::repeat_with(move || next(&mut node)).flatten()),
            step,
        })
    }

    /// Each event is a carrier change of one of the first `faulty` links. Each of those changes
    /// once in `every`, on average.
    fn flapping(nics: u32, faulty: u32, every: Span) -> Result<Self> {
        let next = move |node: &mut Node| [node.toggle_any(faulty)];
        Self::new(nics, Span(every.0 / faulty), next)?.warm(Some("LinkFlapping"))
    }

    /// Each event belongs to a failed sandbox of one of `pods` pods, which retry in turn.
    fn stuck(pods: u32) -> Result<Self> {
        let mut turn = 0;
        let next = move |node: &mut Node| {
            turn += 1;
            node.stuck_pod(turn % pods)
        };
        Self::new(0, Span::millis(1), next)?.warm(Some("SandboxWedged"))
    }

    /// Runs one batch, and returns the CPU seconds per event.
    fn batch(&mut self) -> f64 {
        let facts = self.facts.by_ref().take(BATCH);
        let batch: Vec<_> = workload::timed(self.engine.now(), self.step, facts).collect();
        let seconds = usage::busy(|| {
            for observation in &batch {
                black_box(self.engine.step(observation));
                black_box(self.engine.next_deadline());
            }
        });
        seconds / BATCH as f64
    }

    /// Runs until every window is full, and checks that the events do what they are meant to.
    fn warm(mut self, alert: Option<&str>) -> Result<Self> {
        (0..160).for_each(|_| _ = self.batch());
        let status = self.engine.status();
        // The workloads have no LLDP and no counters, so that bound drops none of their events.
        let mut bounds = status.overflows.keys();
        let reached = bounds.find(|it| !it.contains("LLDP"));
        ensure!(reached.is_none(), "{reached:?} kept events out");
        let alerts = status.alerts;
        let is_active = |id| alerts.iter().any(|alert| alert.id == id);
        let as_expected = alert.map_or(alerts.is_empty(), is_active);
        ensure!(as_expected, "the alerts are {alerts:?}");
        Ok(self)
    }

    /// The engine's heap, measured as what dropping it frees.
    fn bytes(self) -> f64 {
        let before = usage::heap();
        drop(self.engine);
        before - usage::heap()
    }
}

/// Measures the subjects in turn, so that drift affects all alike, and returns the median of each.
fn in_turn<const N: usize>(
    subjects: &mut [Subject; N],
    rounds: usize,
    measure: impl Fn(&mut Subject) -> f64,
) -> [f64; N] {
    let round = |_| subjects.each_mut().map(&measure);
    let rounds: Vec<_> = (0..rounds).map(round).collect();
    Samples::columns(&rounds).map(|samples| samples.median())
}

pub fn speed(options: &Options) -> Result<()> {
    let mut subjects = [
        Subject::flapping(16, 16, STORM)?,
        Subject::new(16, Span::millis(100), Node::good_pod)?.warm(None)?,
        Subject::stuck(100)?,
        Subject::flapping(16, 16, SLOW)?,
    ];
    let names = [
        "16 links storm",
        "pods come and go",
        "100 pods are stuck",
        "16 links flap slowly, and alerts come and go",
    ];
    let times = in_turn(&mut subjects, options.trials(1000), Subject::batch);
    for (name, seconds) in names.iter().zip(times) {
        let measure = format!("Events a second, as {name}");
        let ours = format!("{:.2} million", 1e-6 / seconds);
        report::judged(&measure, ours, "", "1 million", seconds < 1e-6);
    }
    Ok(())
}

pub fn growth(options: &Options) -> Result<()> {
    let some = |count| Subject::flapping(count, 16, SLOW);
    grow("devices, 16 flapping", [16, 2048], some, options)?;
    let all = |count| Subject::flapping(count, count, SLOW);
    grow("devices, all flapping", [16, 2048], all, options)?;
    grow("stuck pods", [100, 1000], Subject::stuck, options)
}

fn grow(
    what: &str,
    [few, many]: [u32; 2],
    make: impl Fn(u32) -> Result<Subject>,
    options: &Options,
) -> Result<()> {
    let mut subjects = [make(few)?, make(many)?];
    let cells = |[small, large]: [f64; 2], show: fn(f64) -> String| {
        let ours = format!("{} ({:.1}×)", show(large), large / small);
        (ours, format!("{} (at {few})", show(small)), large / small)
    };
    let times = in_turn(&mut subjects, options.trials(300), Subject::batch);
    let (ours, base, ratio) = cells(times, time);
    let measure = format!("An event, at {many} {what}");
    let goal = format!("flat, within {FLAT}×");
    report::judged(&measure, ours, base, &goal, ratio <= FLAT);

    let status = |subject: &mut Subject| usage::busy(|| subject.engine.status());
    let (ours, base, _) = cells(in_turn(&mut subjects, options.trials(100), status), time);
    report::figure(&format!("A new status, at {many} {what}"), ours, base);

    let (ours, base, ratio) = cells(subjects.map(Subject::bytes), size);
    let linear = f64::from(many / few);
    let measure = format!("The engine's memory, at {many} {what}");
    let goal = format!("linear ({linear}×), within {FLAT}×");
    report::judged(&measure, ours, base, &goal, ratio <= linear * FLAT);
    Ok(())
}
