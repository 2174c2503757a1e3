//! A panic in any task must end the whole agent, also where the profile unwinds.

#![allow(clippy::unwrap_used, reason = "the helpers are test code too")]

use std::{
    env, fs,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use clap::Parser;
use node_health_agent::{agent, outputs::http::HttpOptions};

/// Set in the copy of this test that plays the agent.
const FOLDER: &str = "PANIC_TEST_FOLDER";

#[derive(Parser)]
struct NoFlags {
    #[command(flatten)]
    http: HttpOptions,
}

/// Runs the real agent, and beside it a task that panics. Tokio alone would swallow that.
fn run_and_panic(folder: &Path) {
    fs::write(folder.join("config"), "enabled: false").unwrap();
    let options = agent::Options {
        config: Some(folder.join("config")),
        socket: folder.join("socket"),
        state_dir: folder.into(),
        http: NoFlags::parse_from(["node-health"]).http,
        cluster: None,
    };
    let running = thread::spawn(|| agent::run(options).unwrap());
    while !folder.join("state.json").exists() && !running.is_finished() {
        thread::sleep(Duration::from_millis(10));
    }
    let runtime = agent::runtime().unwrap();
    // More than a pipe holds.
    let task = runtime.spawn(async { panic!("a task went wrong{}", "!".repeat(1 << 20)) });
    assert!(runtime.block_on(task).is_err());
}

#[test]
fn a_panic_in_one_task_ends_the_process() {
    if let Some(folder) = env::var_os(FOLDER) {
        return run_and_panic(folder.as_ref());
    }
    let run = |read: bool| {
        let folder = tempfile::tempdir().unwrap();
        let mut copy = Command::new(env::current_exe().unwrap());
        copy.arg("--nocapture").env(FOLDER, folder.path());
        // Printing one could outlast the alarm.
        copy.env("RUST_BACKTRACE", "0");
        copy.current_dir(&folder).stderr(Stdio::piped());
        let mut child = copy.stdout(Stdio::null()).spawn().unwrap();
        if !read {
            child.wait().unwrap();
        }
        let output = child.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("a task went wrong"));
        output.status.signal()
    };
    assert_eq!(run(true), Some(libc::SIGABRT));
    assert_eq!(
        run(false),
        Some(libc::SIGALRM),
        "with a log that is not read"
    );
}
