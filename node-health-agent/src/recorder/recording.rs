//! The recording format: JSON lines. A header holds the engine's state, and observations follow.

use std::{
    io::{BufRead, Read},
    sync::Arc,
};

use anyhow::{Context, anyhow, bail, ensure};
use node_health_core::{engine::Engine, facts::Observation, text, time::Moment};
use serde::{Deserialize, Serialize};

/// A release reads every version up to its own.
pub const VERSION: u32 = 1;
const FORMAT: &str = "node-health-recording";

/// As large as a state file may be.
pub const MAX_LINE_BYTES: usize = 64 * 1024 * 1024;

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Line {
    Observation(Arc<Observation>),
    Header(Box<Header>),
    /// For `events --since` alone: the agent no longer has what came earlier.
    Forgotten {
        before: Moment,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Header {
    format: String,
    version: u32,
    /// Observations that the recorder missed just before this header, by falling behind.
    pub missed: u64,
    pub state: Engine,
}

impl Line {
    pub fn header(engine: &Engine, missed: u64) -> Self {
        Self::Header(Box::new(Header {
            format: FORMAT.into(),
            version: VERSION,
            missed,
            state: engine.clone(),
        }))
    }

    pub fn parse(line: &[u8]) -> anyhow::Result<Self> {
        /// Enough of a line to tell its kind.
        #[derive(Deserialize)]
        struct Marks {
            format: Option<String>,
            version: Option<u32>,
            before: Option<Moment>,
        }
        let error = match serde_json::from_slice(line) {
            Ok(observation) => return Ok(Self::Observation(Arc::new(observation))),
            Err(error) => error,
        };
        match serde_json::from_slice(line) {
            Ok(Marks {
                format: Some(format),
                ..
            }) if format != FORMAT => bail!("it is no node-health recording"),
            Ok(Marks {
                version: Some(version),
                ..
            }) if version > VERSION => {
                bail!(
                    "it is of version {version}, and this node-health reads up to {VERSION}; use a newer one"
                )
            }
            Ok(Marks {
                format: Some(_), ..
            }) => serde_json::from_slice(line)
                .map(Self::Header)
                .map_err(damage),
            Ok(Marks {
                before: Some(before),
                ..
            }) => Ok(Self::Forgotten { before }),
            _ => Err(damage(error)),
        }
    }
}

/// Serde's message, less its "line 1", which is not the file's.
fn damage(error: serde_json::Error) -> anyhow::Error {
    let message = error
        .to_string()
        .replace(" at line 1 column ", " at column ");
    anyhow!("it is damaged: {}", text::clean(&message, 300))
}

/// Reads a recording a line at a time.
pub struct Reader<R> {
    input: R,
    buffer: Vec<u8>,
    /// The number of the last line read.
    pub number: u64,
    /// The last line was cut off, as when the recorder was killed.
    pub cut_off: bool,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            buffer: Vec::new(),
            number: 0,
            cut_off: false,
        }
    }

    pub fn read(&mut self) -> anyhow::Result<Option<Line>> {
        loop {
            self.buffer.clear();
            if (&mut self.input)
                .take(MAX_LINE_BYTES as u64)
                .read_until(b'\n', &mut self.buffer)?
                == 0
            {
                return Ok(None);
            }
            self.number += 1;
            let number = self.number;
            ensure!(
                self.buffer.len() < MAX_LINE_BYTES,
                "line {number} is over the limit of 64 MiB"
            );
            let utf16 = [b"\xff\xfe", b"\xfe\xff"]
                .iter()
                .any(|mark| self.buffer.starts_with(*mark));
            ensure!(!utf16, "it is UTF-16; save it as UTF-8");
            let line = self
                .buffer
                .strip_prefix("\u{feff}".as_bytes())
                .unwrap_or(&self.buffer)
                .trim_ascii();
            if line.is_empty() {
                continue;
            }
            let is_unfinished = || {
                let parsed = serde_json::from_slice::<serde::de::IgnoredAny>(line);
                !self.buffer.ends_with(b"\n") && parsed.is_err_and(|error| error.is_eof())
            };
            return match Line::parse(line) {
                Err(_) if is_unfinished() => {
                    self.cut_off = true;
                    Ok(None)
                }
                parsed => parsed.map(Some).with_context(|| format!("line {number}")),
            };
        }
    }
}
