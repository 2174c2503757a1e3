//! `node-health replay`.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufReader, BufWriter, IsTerminal, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use node_health_api::{
    Alert, Status,
    terminal::{self, Format, GOOD, paint, stamped, verdict},
    text,
};
use node_health_core::{
    engine::Engine,
    model::Transition,
    signals::{Config, Fact, Observation, kmsg::KmsgFact},
};
use smol_str::SmolStr;

use crate::{
    config,
    recorder::recording::{Line, Reader},
};

#[derive(clap::Args)]
pub struct Args {
    /// Made by `events --record`
    file: PathBuf,
    /// Judge by this config, not the recorded one
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// As JSON, the status at the start and after each change, a line each
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

pub fn run(args: Args) -> Result<()> {
    let config = args.config.as_deref().map(config::load).transpose()?;
    let shown = args.file.display();
    let file = File::open(&args.file).with_context(|| format!("cannot open {shown}"))?;
    // The bar hides itself unless standard error is a terminal.
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let progress = ProgressBar::new(file.metadata()?.len()).with_style(style);
    let file = BufReader::with_capacity(256 * 1024, progress.wrap_read(file));
    let mut reader = Reader::new(file);
    let mut replay = Replay {
        engine: Engine::default(),
        config: config.map(Arc::new),
        format: args.output,
        out: BufWriter::new(terminal::out()),
        progress: io::stdout().is_terminal().then(|| progress.clone()),
        last: None,
        fleet_said: None,
    };
    let result = replay.all(&mut reader);
    progress.finish_and_clear();
    replay.out.flush()?;
    result.with_context(|| format!("cannot replay {shown}"))?;
    if reader.cut_off {
        let number = reader.number;
        eprintln!("line {number} of {shown} is cut off, and was left out");
    }
    Ok(())
}

struct Replay<W> {
    engine: Engine,
    /// From `--config`. It replaces every config in the recording.
    config: Option<Arc<Config>>,
    format: Format,
    out: W,
    /// Set if the bar shares the terminal with our output.
    progress: Option<ProgressBar>,
    /// The status that was last printed as JSON.
    last: Option<Status>,
    /// What was last printed of the fleet's word.
    fleet_said: Option<String>,
}

impl<W: Write> Replay<W> {
    fn all(&mut self, reader: &mut Reader<impl io::BufRead>) -> Result<()> {
        let (mut begun, mut count) = (false, 0_u64);
        while let Some(line) = reader.read()? {
            let number = reader.number;
            match line {
                Line::Header(header) => {
                    if let missed @ 1.. = header.missed {
                        eprintln!(
                            "line {number}: {missed} observations were not recorded; going on from the agent's state"
                        );
                    }
                    ensure!(
                        header.state.has_started(),
                        "line {number}: it is damaged: its state is empty"
                    );
                    begun = true;
                    self.begin(header.state)?;
                }
                Line::Observation(observation) if begun => {
                    count += 1;
                    self.observe(&observation)?;
                }
                _ => bail!(
                    "line {number}: a recording starts with its header; make one with `events --record`"
                ),
            }
        }
        if !begun {
            bail!("it has no header; make a recording with `events --record`");
        }
        if self.format == Format::Text {
            let state = verdict(self.engine.status().state);
            let line = format!("after {count} observations, the node is {state}");
            self.print_text(&line)?;
        }
        Ok(())
    }

    fn begin(&mut self, engine: Engine) -> Result<()> {
        self.engine = engine;
        if let Some(config) = self.config.clone() {
            let recorded = watched(&self.engine);
            let (at, fact) = (self.engine.now(), Fact::Config(config));
            self.engine.step(&Observation { at, fact });
            let judged = watched(&self.engine);
            let dropped: Vec<_> = recorded.difference(&judged).map(SmolStr::as_str).collect();
            if !dropped.is_empty() {
                eprintln!(
                    "the agent watched {}, and this config does not: it replaces the whole of the recorded one",
                    text::clean(&dropped.join(", "), 512)
                );
            }
        }
        if self.format == Format::Text {
            for alert in self.engine.status().alerts {
                self.print_text(&describe("standing", &alert))?;
            }
        }
        self.show_status()
    }

    fn observe(&mut self, observation: &Observation) -> Result<()> {
        let Some(config) = self.config.clone() else {
            return self.step(observation);
        };
        // Other thresholds give other deadlines, for which the recording has no ticks. Add them.
        let at = observation.at;
        let is_due = |time: &_| *time < at.boot && observation.fact != Fact::Paused;
        while let Some(deadline) = self.engine.next_deadline().filter(is_due) {
            let (at, fact) = (self.engine.now().at(deadline), Fact::Tick);
            self.step(&Observation { at, fact })?;
        }
        let fact = match &observation.fact {
            Fact::Config(_) => Fact::Tick,
            Fact::Started {
                boot_id,
                machine_id,
                ..
            } => Fact::Started {
                machine_id: machine_id.clone(),
                boot_id: boot_id.clone(),
                config,
            },
            Fact::Kmsg(KmsgFact::Line(line)) => {
                KmsgFact::Line(line.under(&config.rules).into()).into()
            }
            _ => return self.step(observation),
        };
        self.step(&Observation { at, fact })
    }

    fn step(&mut self, observation: &Observation) -> Result<()> {
        let step = self.engine.step(observation);
        if self.format == Format::Text {
            if let Fact::Node(node) = &observation.fact {
                self.show_fleet(node.fleet_says())?;
            }
            for transition in &step.transitions {
                self.print_text(&describe_change(transition))?;
            }
        }
        if step.changed {
            self.show_status()?;
        }
        Ok(())
    }

    fn show_fleet(&mut self, says: Option<String>) -> io::Result<()> {
        if says != self.fleet_said {
            self.print_text(
                says.as_deref()
                    .unwrap_or("the fleet has withdrawn its word"),
            )?;
            self.fleet_said = says;
        }
        Ok(())
    }

    fn show_status(&mut self) -> Result<()> {
        if self.format != Format::Json || !self.engine.is_ready() {
            return Ok(());
        }
        let status = self.engine.status();
        if self.last.as_ref() != Some(&status) {
            self.print(&serde_json::to_string(&status)?)?;
            self.last = Some(status);
        }
        Ok(())
    }

    fn print_text(&mut self, text: &str) -> io::Result<()> {
        self.print(&stamped(self.engine.now().wall, text))
    }

    fn print(&mut self, line: &str) -> io::Result<()> {
        let Some(progress) = &self.progress else {
            return writeln!(self.out, "{line}");
        };
        progress.suspend(|| writeln!(self.out, "{line}").and_then(|()| self.out.flush()))
    }
}

fn watched(engine: &Engine) -> BTreeSet<SmolStr> {
    let devices = engine.status().devices.into_iter();
    let links = devices.filter(|device| device.link.is_some());
    links.flat_map(|device| device.interfaces).collect()
}

fn describe_change(transition: &Transition) -> String {
    match transition {
        Transition::Raised(alert) => describe("raised", alert),
        Transition::Regraded(alert) => describe("now", alert),
        Transition::Cleared { alert, .. } => {
            let title = text::clean(&alert.title(), 512);
            format!("{} {title}", paint(GOOD, "cleared"))
        }
        Transition::Silence(_) | Transition::Overflow { .. } => transition.to_string(),
        Transition::Ignored(why) => text::clean(why, 512),
    }
}

fn describe(verb: &str, alert: &Alert) -> String {
    let what = text::clean(&format!("{}: {}", alert.title(), alert.message), 2048);
    format!("{verb} {} {what}", verdict(alert.severity))
}
