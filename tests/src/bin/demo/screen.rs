//! The demo's layout.

use std::{
    env,
    io::{IsTerminal, stdout},
    time::Duration,
};

const BOLD: u8 = 1;
const DIM: u8 = 2;

const WIDTH: usize = 110;

fn styled(style: u8, text: &str) -> String {
    if stdout().is_terminal() && env::var_os("NO_COLOR").is_none() {
        format!("\x1b[{style}m{text}\x1b[0m")
    } else {
        text.into()
    }
}

pub fn heading(text: &str) {
    println!("\n{}", styled(BOLD, &format!("== {text}")));
}

pub fn note(text: &str) {
    println!();
    for line in wrap(text, WIDTH) {
        println!("   {}", styled(DIM, &line));
    }
}

/// Who said what, and how long after the cause.
pub fn timed(after: Duration, who: &str, what: &str) {
    let time = match after.as_secs_f64() {
        seconds if seconds < 1.0 => format!("{:.1} ms", seconds * 1e3),
        seconds => format!("{seconds:.2} s "),
    };
    let mut margin = format!("   {time:>9}  {who:<11}");
    for line in wrap(what, WIDTH - margin.len()) {
        println!("{margin} {line}");
        margin = " ".repeat(margin.len());
    }
}

/// A command, and what it printed.
pub fn transcript(command: &str, output: &str) {
    println!("\n   {}", styled(BOLD, &format!("$ {command}")));
    for line in output.lines() {
        println!("{}", format!("   {line}").trim_end());
    }
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < width => *line += &format!(" {word}"),
            _ => lines.push(word.into()),
        }
    }
    lines
}
