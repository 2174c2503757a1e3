//! Debian's and conda-forge's packages.

use std::{path::Path, process::Command, sync::Once};

use anyhow::{Context, Result};

use crate::{
    shell::{Run, as_root},
    tools,
};

/// Refreshes apt's lists, once. One dead source fails this without spoiling the others.
fn apt_update() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let update = || as_root()?.args(["apt-get", "update", "-qq"]).run();
        if let Err(error) = update() {
            eprintln!("Going on with the package lists as they are: {error:#}");
        }
    });
}

pub fn apt_install(packages: &[&str]) -> Result<()> {
    tools::find("apt-get").ok().context("there is no apt-get")?;
    eprintln!("Installing with apt: {}", packages.join(" "));
    apt_update();
    as_root()?
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install"])
        .args(["-qq", "--no-install-recommends"])
        .args(packages)
        .run()
}

/// Adds packages to the environment at `prefix`. `args` are micromamba's.
pub fn conda_install(prefix: &Path, args: &[&str]) -> Result<()> {
    let micromamba = tools::find("micromamba")
        .ok()
        .context("there is no micromamba")?;
    eprintln!(
        "Installing from conda-forge into {}: {}",
        prefix.display(),
        args.join(" ")
    );
    let exists = prefix.join("conda-meta").is_dir();
    Command::new(micromamba)
        .arg(if exists { "install" } else { "create" })
        .args(["--yes", "--quiet", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(args)
        .run()
}
