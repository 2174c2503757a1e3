//! `node-health import`.

mod convert;
mod monitor;

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use node_health_api::{Severity, terminal, text};
use node_health_core::signals::site::Rule;

use self::convert::Converter;
use crate::config;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Convert node-problem-detector's kernel log monitors. Standard error lists what is left out
    Npd {
        /// A monitor's JSON, or YAML that holds some, such as a ConfigMap or a chart's values
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

pub fn run(Args::Npd { files }: Args) -> Result<()> {
    let mut converter = Converter::default();
    for file in &files {
        let monitors = config::read(file).and_then(|bytes| monitor::find_all(&bytes));
        for monitor in monitors.with_context(|| format!("cannot import {}", file.display()))? {
            converter.add(&file.display().to_string(), &monitor);
        }
    }
    let (rules, notes) = converter.finish();
    for note in notes {
        writeln!(io::stderr(), "{}", text::clean(&note, 1024))?;
    }
    let out = &mut terminal::out();
    writeln!(out, "rules:{}", if rules.is_empty() { " []" } else { "" })?;
    Ok(rules.iter().try_for_each(|rule| print(out, rule))?)
}

fn print(out: &mut impl Write, rule: &Rule) -> io::Result<()> {
    // Single quotes keep a pattern's backslashes as they are, and a name such as `No` a string.
    let quoted = |text: &str| format!("'{}'", text.replace('\'', "''"));
    let plain_if_safe = |name: &str| {
        let is_word = name.starts_with(char::is_alphabetic) && name.len() > "false".len();
        if is_word { name.into() } else { quoted(name) }
    };
    writeln!(out, "  - id: {}", plain_if_safe(&rule.id))?;
    if let Some(pattern) = &rule.kernel_log {
        writeln!(out, "    kernelLog: {}", quoted(&pattern.to_string()))?;
    }
    if rule.severity == Severity::Critical {
        writeln!(out, "    severity: critical")?;
        writeln!(out, "    condition: {}", plain_if_safe(&rule.condition))?;
    }
    match &rule.message {
        Some(message) => writeln!(out, "    message: {}", quoted(message)),
        None => Ok(()),
    }
}
