//! Builds the probes into the objects that the agent embeds. The same source gives the same bytes.

mod toolchain;
pub mod wrapper;

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{shell::Run, tools};
pub use toolchain::Rust;

const TARGET: &str = "bpfel-unknown-none";

/// The architecture only selects the layout of registers, which no probe reads.
const RUSTFLAGS: [&str; 3] = [
    "--cfg=bpf_target_arch=\"x86_64\"",
    "-Cdebuginfo=2",
    "-Clink-arg=--btf",
];

fn target_folder() -> PathBuf {
    tools::checkout().join("target/ebpf")
}

/// Builds the named probes, or all. With `check`, compares in place of writing.
pub fn build(names: &[String], check: bool) -> Result<()> {
    let probes = tools::checkout().join("node-health-agent/probes");
    let known = stems(&tools::checkout().join("node-health-ebpf/src/bin"))?;
    for name in names {
        ensure!(known.contains(name), "{name} is not one of {known:?}");
    }
    let chosen = |name: &&String| names.is_empty() || names.contains(name);

    let rust = Rust::set_up()?;
    let llvm = toolchain::Llvm::set_up()?;
    let mut cargo = rust.cargo("build");
    for name in known.iter().filter(chosen) {
        cargo.args(["--bin", name]);
    }
    cargo
        .args(check.then_some("--locked"))
        .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", &llvm.linker)
        .env("RUSTC_WRAPPER", env::current_exe()?)
        .env(wrapper::MARK, "1")
        .run()?;

    fs::create_dir_all(&probes)?;
    let mut stale = Vec::new();
    for name in known.iter().filter(chosen) {
        let linked = target_folder().join(TARGET).join("release").join(name);
        let stripped = linked.with_extension("o");
        // Drops DWARF, and leaves BTF, which the kernel reads.
        Command::new(&llvm.objcopy)
            .arg("--strip-debug")
            .args([&linked, &stripped])
            .run()?;
        let built = fs::read(&stripped)?;
        let file = probes.join(format!("{name}.o"));
        if fs::read(&file).is_ok_and(|committed| committed == built) {
            eprintln!("{name}.o matches its source");
        } else if check {
            stale.push(format!("{name}.o"));
        } else {
            fs::write(&file, &built).with_context(|| format!("writing {}", file.display()))?;
            eprintln!("Wrote {} ({} bytes)", file.display(), built.len());
        }
    }
    ensure!(
        stale.is_empty(),
        "out of date: {}. Run `cargo xtask build-ebpf` and commit the result",
        stale.join(", ")
    );
    let orphans = &stems(&probes)? - &known;
    ensure!(
        !check || orphans.is_empty(),
        "{orphans:?} in {} have no source: delete them",
        probes.display()
    );
    Ok(())
}

/// The names in a folder, without their extensions.
fn stems(folder: &Path) -> Result<BTreeSet<String>> {
    let mut stems = BTreeSet::new();
    for entry in fs::read_dir(folder).with_context(|| format!("reading {}", folder.display()))? {
        let path = entry?.path();
        stems.extend(path.file_stem().map(|stem| stem.to_string_lossy().into()));
    }
    Ok(stems)
}
