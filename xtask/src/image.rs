//! The container image, made with no container engine.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};

use crate::{
    build,
    oci::{self, Image},
    tools,
};

/// For each architecture. Every node of a fleet pulls it, some over a network that is already in trouble.
const MAX_BYTES: u64 = 15 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// An architecture to build for; it can be repeated
    #[arg(long, default_values = ["x86_64", "aarch64"], value_parser = ["x86_64", "aarch64"])]
    arch: Vec<String>,
    /// Pack this static binary, and build none; it can be repeated, once for each architecture
    #[arg(long, value_name = "PATH", conflicts_with = "arch")]
    binary: Vec<PathBuf>,
    /// Where to write the archive [default: target/node-health.oci.tar]
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
}

pub fn write(args: Args) -> Result<()> {
    let binaries = match args.binary.is_empty() {
        true => args
            .arch
            .iter()
            .map(|it| build::static_release(it))
            .collect::<Result<_>>()?,
        false => args.binary,
    };
    let images: Vec<_> = binaries.iter().map(|it| Image::agent(it)).collect();
    let default = || tools::checkout().join("target/node-health.oci.tar");
    let output = args.output.unwrap_or_else(default);
    if let Some(folder) = output.parent() {
        fs::create_dir_all(folder)?;
    }
    oci::write(&images, &output, true)?;
    let size = fs::metadata(&output)?.len();
    let mebibytes = size as f64 / f64::from(1 << 20);
    println!(
        "{}: {}, {mebibytes:.1} MiB",
        output.display(),
        images[0].name
    );
    ensure!(
        size <= MAX_BYTES * images.len() as u64,
        "the image is over its budget of {} MiB for each architecture",
        MAX_BYTES >> 20
    );
    Ok(())
}
