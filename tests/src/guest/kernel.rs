//! The kernels that guests boot.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use crate::{
    Run, command,
    tools::{self, Platform},
};

#[derive(Clone, Debug)]
pub struct Kernel {
    /// As `uname -r` prints it, if the image is named `vmlinuz-<release>`.
    pub release: String,
    pub(super) image: PathBuf,
    /// For aarch64, the tree with the guest's programs, since this machine's would not run there.
    pub(super) foreign: Option<PathBuf>,
}

impl Kernel {
    /// Debian's kernels, oldest first, or else only the one given to `cargo xtask test --kernel`.
    pub fn all() -> Vec<Self> {
        match env::var_os(tools::KERNEL_VARIABLE) {
            Some(image) => vec![Self::at(image.into())],
            None => tools::KERNELS
                .map(|it| Self::unpacked(&tools::kernel_folder(it)))
                .into(),
        }
    }

    pub fn oldest() -> Self {
        Self::all().remove(0)
    }

    pub fn newest() -> Self {
        Self::all().pop().expect("there is a kernel")
    }

    pub fn of(platform: &Platform) -> Self {
        let foreign = (!platform.is_native()).then(|| platform.folder().join("programs"));
        Self {
            foreign,
            ..Self::unpacked(&platform.folder())
        }
    }

    fn unpacked(folder: &Path) -> Self {
        let files = folder.join("boot").read_dir();
        let mut files = files.into_iter().flatten().flatten();
        let Some(image) =
            files.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz-"))
        else {
            panic!(
                "{} has no kernel: `cargo xtask setup` downloads it",
                folder.display()
            );
        };
        Self::at(image.path())
    }

    fn at(image: PathBuf) -> Self {
        let name = image.file_name().unwrap_or_default().to_string_lossy();
        let release = name.trim_start_matches("vmlinuz-").to_owned();
        Self {
            release,
            image,
            foreign: None,
        }
    }

    /// The image is `<root>/boot/vmlinuz-<release>`, and its modules are in `<root>/lib/modules`.
    fn root(&self) -> &Path {
        self.image.ancestors().nth(2).unwrap_or(Path::new("/"))
    }

    /// Builds `tests/fault-module` in this new folder, and returns the module's file.
    pub(super) fn build_fault_module(&self, folder: &Path) -> PathBuf {
        let release = &self.release;
        let places = [
            format!("usr/src/linux-headers-{release}"),
            format!("lib/modules/{release}/build"),
        ];
        let places = places.map(|place| self.root().join(place));
        let Some(headers) = places.iter().find(|place| place.is_dir()) else {
            panic!("the headers of Linux {release} are in none of {places:?}");
        };
        let source = tools::checkout().join("tests/fault-module");
        command("cp").arg("-RT").arg(source).arg(folder).run().ok();
        let mut make = command("make");
        make.arg("-C")
            .arg(headers)
            .arg(format!("M={}", folder.display()));
        make.args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"])
            .run()
            .ok();
        folder.join("fault.ko")
    }

    /// The files to load for a module, in order. None if it is built in.
    pub(super) fn module_files(&self, module: &str) -> Vec<PathBuf> {
        let root = self.root();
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
