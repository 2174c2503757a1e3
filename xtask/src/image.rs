//! The container image, made with no container engine.

use std::{env, fs, path::PathBuf};

use anyhow::{Result, ensure};

use crate::{build, oci::Image, tools};

/// Every node of a fleet pulls it, some over a network that is already in trouble.
const MAX_BYTES: u64 = 15 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The architecture to build for
    #[arg(long, default_value = env::consts::ARCH, value_parser = ["x86_64", "aarch64"])]
    arch: String,
    /// Pack this static binary, and build none
    #[arg(long, value_name = "PATH", conflicts_with = "arch")]
    binary: Option<PathBuf>,
    /// Where to write the archive [default: target/node-health.oci.tar]
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
}

pub fn write(args: Args) -> Result<()> {
    let binary = match args.binary {
        Some(binary) => binary,
        None => build::static_release(&args.arch)?,
    };
    let image = Image::agent(&binary);
    let default = || tools::checkout().join("target/node-health.oci.tar");
    let output = args.output.unwrap_or_else(default);
    if let Some(folder) = output.parent() {
        fs::create_dir_all(folder)?;
    }
    image.write(&output, true)?;
    let size = fs::metadata(&output)?.len();
    let mebibytes = size as f64 / f64::from(1 << 20);
    println!("{}: {}, {mebibytes:.1} MiB", output.display(), image.name);
    ensure!(
        size <= MAX_BYTES,
        "the image is over its budget of {} MiB",
        MAX_BYTES >> 20
    );
    Ok(())
}
