//! What users rely on from one release to the next, and what damaged files may do.

#![allow(clippy::unwrap_used, reason = "the helpers are test code too")]

mod damage;
mod formats;
mod names;

use std::{
    fs,
    path::{Path, PathBuf},
};

use node_health_agent::recorder::recording::{Line, Reader};
use serde_json::Value;

fn here(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The folders of every release's fixtures, which `cargo xtask fixtures` makes.
fn fixtures() -> Vec<PathBuf> {
    let entries = fs::read_dir(here("tests/fixtures")).unwrap();
    let mut folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    assert!(folders.len() >= 2, "fixtures are missing");
    folders
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The lines up to the first that cannot be read.
fn lines(recording: &[u8]) -> Vec<Line> {
    let mut reader = Reader::new(recording);
    std::iter::from_fn(|| reader.read().ok().flatten()).collect()
}
