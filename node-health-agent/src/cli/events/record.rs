//! The file of `--record`.

use std::{
    fs::File,
    io::{BufWriter, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};

use crate::{cli::terminal::json_line, recorder::recording::Line};

pub struct Recording {
    file: BufWriter<File>,
    path: PathBuf,
}

impl Recording {
    /// For its owner alone, since it holds pod names and plugins' error text.
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        if path
            .metadata()
            .is_ok_and(|file| file.is_file() && file.len() > 0)
        {
            bail!(
                "{} exists; remove it, or record to another file",
                path.display()
            );
        }
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path);
        let file = file.with_context(|| format!("cannot record to {}", path.display()))?;
        Ok(Self {
            file: BufWriter::new(file),
            path: path.to_owned(),
        })
    }

    pub fn write(&mut self, line: &Line) -> anyhow::Result<()> {
        json_line(&mut self.file, line)
            .with_context(|| format!("cannot record to {}", self.path.display()))
    }

    pub fn flush(&mut self) -> anyhow::Result<()> {
        self.file
            .flush()
            .with_context(|| format!("cannot record to {}", self.path.display()))
    }
}
