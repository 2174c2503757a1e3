//! The tasks that only build and run a program.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::process::CommandExt,
    path::{self, Path},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{
    build, package, setup,
    shell::{Run, as_root, cargo},
    tools,
};

/// Builds as the user, and becomes the agent as root. With no way to be root, the agent runs as the user.
pub fn run(args: &[OsString]) -> Result<()> {
    let agent = build::executable(cargo().args(["build", "--bin", "node-health"]))?;
    let mut command = as_root().unwrap_or_else(|_| Command::new("env"));
    command.arg(&agent).arg("run").args(args);
    if as_root().is_err() {
        eprintln!("There is no sudo, so the agent runs as you: it loads no probe, and sees less.");
        for (flag, name) in [("--socket", "health.sock"), ("--state-dir", "state")] {
            if !args
                .iter()
                .any(|arg| arg.to_string_lossy().starts_with(flag))
            {
                command.arg(flag).arg(agent.with_file_name(name));
            }
        }
    }
    Err(command.exec()).context("cannot start the agent")
}

pub fn demo() -> Result<()> {
    // Without a way to be root, it fails before it builds.
    as_root()?;
    setup::only(setup::DEMO)?;
    let agent = build::executable(cargo().args(["build", "--workspace", "--bin", "node-health"]))?;
    Err(rig("demo", &agent)?.exec()).context("cannot start the demo")
}

pub fn platforms() -> Result<()> {
    setup::for_all_platforms()?;
    let [x86_64, aarch64] = [
        build::static_release("x86_64")?,
        build::static_release("aarch64")?,
    ];
    rig("platforms", &x86_64)?.arg(aarch64).run()
}

pub fn soak(length: Duration) -> Result<()> {
    setup::for_tests()?;
    let seconds = length.as_secs().to_string();
    let mut live = rig("soak", &build::static_release(env::consts::ARCH)?)?;
    let simulation = ["test", "--workspace", "--test", "simulation"];
    // Built first, so that both then run for the same time.
    cargo().args(simulation).arg("--no-run").run()?;
    let mut simulation = cargo()
        .args(simulation)
        .args(["--quiet", "--", "--nocapture"])
        .env("SIMULATION_SECONDS", &seconds)
        .spawn()?;
    let live = live.arg(seconds).run();
    ensure!(simulation.wait()?.success(), "the simulation failed");
    live
}

pub fn package() -> Result<()> {
    setup::only(setup::DEMO)?;
    let scratch = tempfile::tempdir()?;
    let installed = package::install(scratch.path())?;
    rig("demo", &installed)?.current_dir(&scratch).run()
}

pub fn fixtures() -> Result<()> {
    setup::for_tests()?;
    let agent = build::executable(cargo().args(["build", "--bin", "node-health"]))?;
    rig("fixtures", &agent)?.run()
}

pub fn generate() -> Result<()> {
    setup::only(&["helm"])?;
    let conditions = ["test", "--package=node-health-api", "--test=generated"];
    let schema = ["test", "--package=node-health-core", "signals::schema"];
    for write in [conditions, schema] {
        cargo().args(write).env("WRITE_GENERATED", "1").run()?;
    }
    let deploy = tools::checkout().join("deploy");
    let mut render = Command::new(deploy.join("render.sh"));
    let manifest = render.env("HELM", tools::find("helm")?).read()?;
    Ok(fs::write(deploy.join("node-health.yaml"), manifest + "\n")?)
}

/// A program of the tests' crate, to run as root on this agent.
fn rig(name: &str, agent: &Path) -> Result<Command> {
    let mut root = as_root()?;
    let program = build::executable(cargo().args(["build", "--workspace", "--bin", name]))?;
    root.args(rig_variables(agent)?)
        .arg(build::plugin()?)
        .arg(program);
    Ok(root)
}

/// What the rigs need to know, as arguments for `env`, since sudo forgets the environment.
pub fn rig_variables(agent: &Path) -> Result<Vec<String>> {
    let cache = path::absolute(tools::cache())?;
    let cache_home = cache.parent().unwrap_or(&cache);
    Ok(vec![
        format!("NODE_HEALTH_BIN={}", agent.display()),
        format!("XDG_CACHE_HOME={}", cache_home.display()),
        format!("PATH={}", env::var("PATH")?),
    ])
}
