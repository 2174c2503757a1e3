//! The kernels that guests boot.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use crate::{Run, command, tools};

#[derive(Clone, Debug)]
pub struct Kernel {
    /// As `uname -r` prints it, if the image is named `vmlinuz-<release>`.
    pub release: String,
    pub(super) image: PathBuf,
}

impl Kernel {
    /// Debian's kernels, oldest first, or else only the one given to `cargo xtask test --kernel`.
    pub fn all() -> Vec<Self> {
        match env::var_os(tools::KERNEL_VARIABLE) {
            Some(image) => vec![Self::at(image.into())],
            None => tools::KERNELS.map(Self::debian).into(),
        }
    }

    pub fn oldest() -> Self {
        Self::all().remove(0)
    }

    pub fn newest() -> Self {
        Self::all().pop().expect("there is a kernel")
    }

    fn debian(series: &str) -> Self {
        let Some(image) = tools::kernel_image(series) else {
            panic!("Linux {series} is not in the cache: `cargo xtask setup` downloads it");
        };
        Self::at(image)
    }

    fn at(image: PathBuf) -> Self {
        let name = image.file_name().unwrap_or_default().to_string_lossy();
        let release = name.trim_start_matches("vmlinuz-").to_owned();
        Self { release, image }
    }

    /// The files to load for a module, in order. None if it is built in.
    pub(super) fn module_files(&self, module: &str) -> Vec<PathBuf> {
        // The image is <root>/boot/vmlinuz-<release>, and its modules are in <root>/lib/modules.
        let root = self.image.ancestors().nth(2).unwrap_or(Path::new("/"));
        if !fs::exists(root.join("lib/modules").join(&self.release)).unwrap_or(false) {
            eprintln!("{} has no modules: is {module} built in?", self.release);
            return Vec::new();
        }
        let steps = command("modprobe")
            .args(["--config", "/dev/null", "--show-depends", "--dirname"])
            .arg(root)
            .args(["--set-version", &self.release, module])
            .run()
            .ok();
        steps
            .lines()
            .filter_map(|step| Some(step.strip_prefix("insmod ")?.trim_end().into()))
            .collect()
    }
}
