//! Building the agent.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::{
    packages::apt_install,
    shell::{Run, cargo},
    tools,
};

/// Runs a `cargo build` of one binary, and returns its path, wherever cargo is set to put it.
pub fn executable(build: &mut Command) -> Result<PathBuf> {
    let messages = build
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no binary")
}

/// A dev build of the kubectl plugin and its completer. Returns the rigs' variable that names it.
pub fn plugin() -> Result<String> {
    let names = [
        "--bin=kubectl-node_health",
        "--bin=kubectl_complete-node_health",
    ];
    Ok(plugin_variable(&executable(
        cargo()
            .args(["build", "--locked", "--workspace"])
            .args(names),
    )?))
}

/// `program` is either of those two.
pub fn plugin_variable(program: &Path) -> String {
    format!(
        "{}={}",
        tools::PLUGIN_VARIABLE,
        program.with_file_name("").display()
    )
}

/// The binary that we ship, for `x86_64` or `aarch64`. It needs no shared library.
pub fn static_release(arch: &str) -> Result<PathBuf> {
    static_binary("node-health-agent", "node-health", arch)
}

pub fn static_binary(package: &str, name: &str, arch: &str) -> Result<PathBuf> {
    let target = format!("{arch}-unknown-linux-gnu");
    let variable = |name| {
        format!("CARGO_TARGET_{target}_{name}")
            .replace('-', "_")
            .to_uppercase()
    };
    let mut build = cargo();
    build
        .args([
            "build",
            "--locked",
            "--release",
            "-p",
            package,
            "--bin",
            name,
        ])
        .args(["--target", &target])
        // This outranks every other source of flags. With `--target`, build scripts do not get it.
        .env("CARGO_ENCODED_RUSTFLAGS", flags(arch)?.join("\x1f"));
    if arch != std::env::consts::ARCH {
        let linker = set_up_cross(arch, &target).with_context(|| {
            format!("building for {arch} needs Rust's {target} target and {arch}-linux-gnu-gcc")
        })?;
        build.env(variable("LINKER"), linker);
    }
    executable(&mut build)
}

/// The agent keeps its whole binary in memory, so these leave out what it never reads.
fn flags(arch: &str) -> Result<Vec<&'static str>> {
    let mut flags = vec!["-Ctarget-feature=+crt-static"];
    // Only there does Rust link with LLD.
    if arch == "x86_64" && arch == std::env::consts::ARCH {
        flags.push("-Clink-arg=-Wl,--icf=all");
        // A program that is linked with an older glibc would ignore such relocations, and crash.
        let glibc = Command::new("getconf").arg("GNU_LIBC_VERSION").read()?;
        if glibc.split('.').nth(1).and_then(|minor| minor.parse().ok()) >= Some(36) {
            flags.push("-Clink-arg=-Wl,-z,pack-relative-relocs");
        }
    }
    Ok(flags)
}

/// Returns the linker.
fn set_up_cross(arch: &str, target: &str) -> Result<PathBuf> {
    let packages = match arch {
        "aarch64" => ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
        "x86_64" => ["gcc-x86-64-linux-gnu", "libc6-dev-amd64-cross"],
        _ => bail!("the architecture must be x86_64 or aarch64"),
    };
    let libraries = Command::new("rustc")
        .args(["--print", "target-libdir", "--target", target])
        .read()?;
    if !PathBuf::from(libraries).is_dir() {
        eprintln!("Installing the {target} target with rustup");
        Command::new("rustup")
            .args(["target", "add", target])
            .run()?;
    }
    let linker = format!("{arch}-linux-gnu-gcc");
    if tools::find(&linker).is_err() {
        apt_install(&packages)?;
    }
    tools::find(&linker)
}
