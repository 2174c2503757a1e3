//! Running the tests, with cargo-nextest if it is installed and with `cargo test` if it is not.

use std::{env, fs, path::PathBuf, process::Command, thread};

use anyhow::{Context, Result, ensure};

use crate::{
    build, setup,
    shell::{Run, cargo, metadata, root_prefix},
    tasks::rig_variables,
    tools,
};

/// With the whole workspace, every build enables the same features and shares its dependencies.
const WORKSPACE: [&str; 2] = ["--locked", "--workspace"];

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names hold this
    filter: Option<String>,
    /// Run only the tests that need no root and no rig, on a dev build
    #[arg(long)]
    quick: bool,
    /// Boot guests with this kernel image, in place of Debian's
    #[arg(long, value_name = "PATH", conflicts_with = "quick")]
    kernel: Option<PathBuf>,
}

impl Args {
    /// The short pass boots only Debian's kernels.
    fn skipped(&self) -> &[&str] {
        match self.kernel {
            Some(_) => &["--skip", "guest_platforms::"],
            None => &[],
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let prefix = if args.quick {
        build_tests()?;
        let agent = ["build", "--bin", "node-health"];
        let agent = build::executable(cargo().args(agent).args(WORKSPACE))?;
        [vec!["env".into()], rig_variables(&agent)?].concat()
    } else {
        prepare_all(args)?
    };
    match tools::find("cargo-nextest") {
        Ok(nextest) => with_nextest(nextest, &prefix, args),
        Err(_) => with_cargo(&prefix, args),
    }
}

fn build_tests() -> Result<()> {
    cargo().args(["build", "--tests"]).args(WORKSPACE).run()
}

/// Gets the rigs while both builds run. Returns the words that start a test as root.
fn prepare_all(args: &Args) -> Result<Vec<String>> {
    let mut prefix: Vec<String> = root_prefix()?.iter().map(|word| word.to_string()).collect();
    if let Some(kernel) = &args.kernel {
        ensure!(kernel.is_file(), "{} is not a file", kernel.display());
        // A link such as /vmlinuz does not name the release.
        let image = fs::canonicalize(kernel)?;
        prefix.push(format!("{}={}", tools::KERNEL_VARIABLE, image.display()));
    }
    // The builds start once sudo has its password, so that their output does not bury its prompt.
    command(&prefix).arg("true").run()?;
    let plan = setup::Plan::for_tests(args.kernel.is_some())?;
    let agent = thread::scope(|scope| {
        let others = [scope.spawn(|| plan.carry_out()), scope.spawn(build_tests)];
        let agent = build::static_release(env::consts::ARCH);
        for other in others {
            other.join().ok().context("a thread panicked")??;
        }
        agent
    })?;
    prefix.extend(rig_variables(&agent)?);
    prefix.push(build::plugin()?);
    Ok(prefix)
}

/// At most eight, which bounds the memory that guests and API servers take.
fn cores() -> Result<usize> {
    Ok(thread::available_parallelism()?.get().min(8))
}

fn command(prefix: &[String]) -> Command {
    let mut command = Command::new(&prefix[0]);
    command.args(&prefix[1..]);
    command
}

fn with_nextest(nextest: PathBuf, prefix: &[String], args: &Args) -> Result<()> {
    // Given these two lists, nextest builds nothing, so the build's files stay the user's.
    let folder = tempfile::tempdir()?;
    let [binaries, packages] = ["binaries", "packages"].map(|name| folder.path().join(name));
    let mut list = cargo();
    list.args(["nextest", "list", "--cargo-quiet"])
        .args(WORKSPACE);
    list.args(["--list-type=binaries-only", "--message-format=json"]);
    fs::write(&binaries, list.read()?)?;
    fs::write(&packages, metadata()?.to_string())?;

    let mut run = command(prefix);
    run.arg(nextest).args(["nextest", "run", "--no-tests=warn"]);
    run.arg("--binaries-metadata").arg(binaries);
    run.arg("--cargo-metadata").arg(packages);
    // Most tests also wait, so one more than there are cores keeps the cores busy.
    run.arg(format!("--test-threads={}", cores()? + 1));
    run.args(args.quick.then_some("--profile=quick"));
    run.args(&args.filter)
        .arg("--")
        .args(args.skipped())
        .run()?;

    // Nextest does not run the examples in doc comments.
    let mut examples = cargo();
    examples.args(["test", "--doc", "--quiet"]).args(WORKSPACE);
    examples.args(&args.filter).run()
}

fn with_cargo(prefix: &[String], args: &Args) -> Result<()> {
    eprintln!(
        "cargo-nextest is not installed, so the tests run with `cargo test`, which is slower"
    );
    let selections: &[&[&str]] = if args.quick {
        &[&["--exclude=node-health-tests"], &["--test=quick"]]
    } else {
        &[&[]]
    };
    // Every running test may be one that keeps a core busy with a guest.
    let threads = cores()?;
    let runner = serde_json::to_string(prefix)?;
    for selection in selections {
        cargo()
            .args(["test", "--no-fail-fast"])
            .args(WORKSPACE)
            .args(*selection)
            .args(["--config", &format!("target.'cfg(unix)'.runner={runner}")])
            .args(&args.filter)
            .args(["--", &format!("--test-threads={threads}")])
            .args(args.skipped())
            .run()?;
    }
    Ok(())
}
