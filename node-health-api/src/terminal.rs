//! Output for people: tables, colour on a terminal, and times.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anstream::adapter::strip_str;
use anstyle::{AnsiColor, Style};
use jiff::Timestamp;

use crate::text;

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Standard output. It drops colour unless that is a terminal, and heeds `NO_COLOR`.
pub fn out() -> impl Write {
    anstream::stdout()
}

pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Colours a state, severity or status by how bad it is.
pub fn verdict(word: impl Display) -> String {
    let style = match word.to_string().as_str() {
        "unhealthy" | "critical" | "True" | "failed" | "down" | "problem" => BAD,
        "degraded" | "warning" | "unknown" | "Unknown" => DOUBTFUL,
        "healthy" | "False" | "active" | "up" | "ok" => GOOD,
        _ => DIM,
    };
    paint(style, word)
}

/// A heading and its rows.
pub struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    pub fn new(heading: [&str; N]) -> Self {
        Self(vec![heading.map(|title| paint(BOLD, title))])
    }

    pub fn row(&mut self, cells: [&str; N]) {
        self.0.push(cells.map(String::from));
    }

    /// Prints aligned columns, after an empty line. A table with no rows prints nothing.
    pub fn print(self, out: &mut impl Write) -> io::Result<()> {
        if self.0.len() == 1 {
            return Ok(());
        }
        // Colour codes take no room on the screen.
        let width = |cell: &str| strip_str(cell).flat_map(str::chars).count();
        let widest = |at: usize| self.0.iter().map(|row| width(&row[at])).fold(0, usize::max);
        let widths: [usize; N] = std::array::from_fn(widest);
        writeln!(out)?;
        for row in &self.0 {
            let mut line = String::new();
            for (cell, column) in row.iter().zip(widths) {
                line += cell;
                line += &" ".repeat(column + 2 - width(cell));
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

pub fn json_line(out: &mut impl Write, value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string(value)?)?)
}

/// The time that has passed, in its two largest units, such as `5m 3s`.
pub fn age(since: Timestamp) -> String {
    between(since, Timestamp::now())
}

/// The same for a time that has ended.
pub fn between(since: Timestamp, until: Timestamp) -> String {
    let elapsed = until.duration_since(since);
    let seconds = elapsed.as_secs().try_into().unwrap_or_default();
    let text = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// A line of a timeline. The time is in UTC, as Kubernetes and the log have it, to the microsecond.
pub fn stamped(time: Timestamp, text: &str) -> String {
    format!("{}  {text}", paint(DIM, format!("{time:.6}")))
}

pub fn or_dash(text: &str) -> &str {
    if text.is_empty() { "-" } else { text }
}

/// Prints the error with which a program ends.
pub fn report(program: &str, error: &anyhow::Error) -> ExitCode {
    // A reader such as `head` has closed our output, which is no failure.
    let io_error = error.downcast_ref::<io::Error>();
    if io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    // It may quote a file, a server or the agent.
    for line in format!("{program}: {error:#}").lines() {
        let _ = writeln!(io::stderr(), "{}", text::clean(line, usize::MAX));
    }
    ExitCode::FAILURE
}
