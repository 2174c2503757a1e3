//! Debian's and conda-forge's packages.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
    sync::Once,
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::{
    shell::{Run, as_root},
    tools,
};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Waits until no other xtask is installing, and keeps the others waiting until it is dropped.
/// apt and rustup fail if two run at once.
pub fn install_lock() -> Result<File> {
    fs::create_dir_all(tools::cache())?;
    let lock = File::open(tools::cache())?;
    lock.lock()?;
    Ok(lock)
}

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

/// Where packages come from: this machine's sources, or one suite of Debian's.
pub struct Archive {
    options: Vec<String>,
    /// The suite's package lists, which leave this machine's alone.
    _state: Option<TempDir>,
}

impl Archive {
    pub fn of_this_machine() -> Self {
        apt_update();
        Self {
            options: Vec::new(),
            _state: None,
        }
    }

    /// `arch` is as Debian names it.
    pub fn suite(suite: &str, arch: &str) -> Result<Self> {
        let state = tempfile::tempdir_in(tools::cache())?;
        let folder = state.path().display();
        let source =
            format!("deb [signed-by={KEYRING}] http://deb.debian.org/debian {suite} main\n");
        fs::write(state.path().join("sources.list"), source)?;
        fs::create_dir_all(state.path().join("lists/partial"))?;
        let options = [
            format!("Dir::Etc::SourceList={folder}/sources.list"),
            "Dir::Etc::SourceParts=-".into(),
            format!("Dir::State::Lists={folder}/lists"),
            "Dir::State::Status=/dev/null".into(),
            format!("Dir::Cache={folder}"),
            format!("APT::Architecture={arch}"),
            format!("APT::Architectures={arch}"),
            "Debug::NoLocking=true".into(),
        ];
        let archive = Self {
            options: options.map(|it| format!("--option={it}")).into(),
            _state: Some(state),
        };
        archive
            .apt("apt-get")
            .args(["update", "-qq", "--error-on=any"])
            .run()?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Command {
        let mut apt = Command::new(program);
        apt.args(&self.options);
        apt
    }

    /// Puts the files of these packages under `root`. No script of theirs runs.
    pub fn unpack(&self, packages: &[impl AsRef<str>], root: &Path) -> Result<()> {
        let packages: Vec<_> = packages.iter().map(AsRef::as_ref).collect();
        eprintln!("Unpacking {}", packages.join(" "));
        fs::create_dir_all(root)?;
        let downloads = tempfile::tempdir_in(root)?;
        self.apt("apt-get")
            .args(["download", "-qq"])
            .args(packages)
            .current_dir(&downloads)
            .run()?;
        for file in fs::read_dir(&downloads)? {
            let mut dpkg = Command::new("dpkg-deb");
            dpkg.arg("--extract").arg(file?.path()).arg(root).run()?;
        }
        Ok(())
    }

    /// The package, and those that it depends on, whose names start with one of `starts`.
    pub fn parts(&self, package: &str, starts: &[&str]) -> Result<Vec<String>> {
        let needs = self
            .apt("apt-cache")
            .args(["depends", "--important", package])
            .read()?;
        let parts = needs
            .split_whitespace()
            .filter(|word| starts.iter().any(|it| word.starts_with(it)));
        Ok(parts.map(Into::into).collect())
    }

    /// All that an empty system would install for these packages.
    pub fn closure(&self, packages: &[&str]) -> Result<Vec<String>> {
        let mut apt = self.apt("apt-get");
        let plan = apt
            .args(["install", "--simulate", "--no-install-recommends"])
            .args(packages)
            .read()?;
        let names = plan
            .lines()
            .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        Ok(names.map(Into::into).collect())
    }

    /// Of the packages whose names match, the one with the highest numbers in its name.
    pub fn newest(&self, pattern: &str) -> Result<String> {
        let found = self
            .apt("apt-cache")
            .args(["search", "--names-only", pattern])
            .read()?;
        let numbers = |name: &&str| -> Vec<u32> {
            let parts = name.split(|letter: char| !letter.is_ascii_digit());
            parts.filter_map(|part| part.parse().ok()).collect()
        };
        let names = found.lines().filter_map(|line| line.split(' ').next());
        let newest = names.max_by_key(numbers);
        Ok(newest.context("apt knows no such package")?.into())
    }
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
