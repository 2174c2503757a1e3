//! The file of `--record`.

use std::{
    fs::File,
    io::{BufWriter, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, Result, bail};
use node_health_api::terminal::json_line;

use crate::recorder::recording::Line;

pub struct Recording {
    file: BufWriter<File>,
    /// The context of every error, which names the file.
    failure: String,
}

impl Recording {
    /// Only the owner may read the file, since it holds pod names and plugins' error text.
    pub fn create(path: &Path) -> Result<Self> {
        let (shown, existing) = (path.display(), path.metadata());
        if existing.is_ok_and(|file| file.is_file() && file.len() > 0) {
            bail!("{shown} exists; remove it, or record to another file");
        }
        let failure = format!("cannot record to {shown}");
        let mut options = File::options();
        let file = options.append(true).create(true).mode(0o600).open(path);
        let file = BufWriter::new(file.with_context(|| failure.clone())?);
        Ok(Self { file, failure })
    }

    pub fn write(&mut self, line: &Line) -> Result<()> {
        json_line(&mut self.file, line).with_context(|| self.failure.clone())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().with_context(|| self.failure.clone())
    }
}
