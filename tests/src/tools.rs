//! Where outside programs are found. xtask, which installs them, shares this file.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().unwrap_or(package)
}

/// Holds what xtask downloads or builds. It is safe to delete.
pub fn cache() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .unwrap_or_else(|| checkout().join("target"))
        .join("node-health")
}

/// Looks on `PATH`, in the folders that a user's `PATH` tends to lack, and then in the cache.
/// A name that is an absolute path is only checked.
pub fn find(program: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let cached = ["conda/bin", "debian/usr/bin", "debian/usr/sbin"];
    env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .chain(cached.map(|folder| cache().join(folder)))
        .map(|folder| folder.join(program))
        .find(|file| file.is_file())
        .with_context(|| format!("{program} is not installed: `cargo xtask setup` installs it"))
}

/// The series of Debian's kernels that guests boot, oldest first.
pub const KERNELS: [&str; 2] = ["6.1", "6.12"];

/// Names a kernel image to boot in their place.
pub const KERNEL_VARIABLE: &str = "NODE_HEALTH_KERNEL";

/// Names the folder of the kubectl plugin.
pub const PLUGIN_VARIABLE: &str = "NODE_HEALTH_PLUGIN_FOLDER";

/// Where the package of a kernel series is unpacked.
pub fn kernel_folder(series: &str) -> PathBuf {
    cache().join(format!("linux-{series}"))
}

/// A kernel of Debian's that gets only the short pass of `short_pass.rs`.
pub struct Platform {
    pub suite: &'static str,
    /// The start of its version.
    pub series: &'static str,
    /// As Rust names it.
    pub arch: &'static str,
}

pub const PLATFORMS: [Platform; 4] = [
    Platform {
        suite: "bullseye",
        series: "5.10",
        arch: "x86_64",
    },
    Platform {
        suite: "bookworm",
        series: "6.12",
        arch: "x86_64",
    },
    Platform {
        suite: "trixie-backports",
        series: "7",
        arch: "x86_64",
    },
    Platform {
        suite: "trixie",
        series: "6.12",
        arch: "aarch64",
    },
];

impl Platform {
    pub fn is_native(&self) -> bool {
        self.arch == env::consts::ARCH
    }

    /// For another architecture, it also has the guest's programs.
    pub fn folder(&self) -> PathBuf {
        match self.is_native() {
            true => kernel_folder(self.series),
            false => kernel_folder(&format!("{}-{}", self.series, self.arch)),
        }
    }
}
