//! Child processes that never outlive their test, and never hold it up for ever.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, set_parent_process_death_signal};
use serde_json::Value;

use crate::{tools, wait};

/// These would point a child at something outside the rig.
const OUTSIDE: [&str; 8] = [
    "NODE_NAME",
    "KUBECONFIG",
    "KUBERNETES_SERVICE_HOST",
    "NOTIFY_SOCKET",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "http_proxy",
    "https_proxy",
];

/// How much of a log a failure shows.
const TAIL_LINES: usize = 80;

/// A tool by name, or a program by absolute path. It is killed when the thread that starts it ends.
#[track_caller]
pub fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(tool(&program.as_ref().to_string_lossy()));
    for name in OUTSIDE {
        command.env_remove(name);
    }
    command.stdin(Stdio::null());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

/// The path of a tool.
#[track_caller]
pub fn tool(name: &str) -> PathBuf {
    match tools::find(name) {
        Ok(path) => path,
        Err(error) => panic!("{error}"),
    }
}

#[derive(Clone, Debug)]
pub struct Output {
    /// As in a shell: 128 plus the signal, if one ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output if it succeeded.
    pub fn result(self) -> anyhow::Result<String> {
        let Self {
            code,
            stdout,
            stderr,
        } = self;
        anyhow::ensure!(code == 0, "exit status {code}\n{stdout}{stderr}");
        Ok(stdout)
    }

    /// The standard output, without the last newline. It must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        match self.result() {
            Ok(stdout) => stdout.trim_end_matches('\n').to_owned(),
            Err(error) => panic!("the command failed with {error}"),
        }
    }

    /// The standard output as JSON. It must have succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        parse_json(&self.ok())
    }

    /// The same, with a value on each line.
    #[track_caller]
    pub fn json_lines(self) -> Vec<Value> {
        self.ok().lines().map(parse_json).collect()
    }
}

/// The number on a line of `/proc/<pid>/status`, such as `VmRSS`. Sizes are in KiB.
pub fn usage(pid: u32, name: &str) -> Option<u64> {
    field(
        &fs::read_to_string(format!("/proc/{pid}/status")).ok()?,
        name,
    )
}

/// A number from a text of `name: value` lines.
pub fn field(text: &str, name: &str) -> Option<u64> {
    let value = |line| str::strip_prefix(line, name)?.strip_prefix(':');
    let mut words = text.lines().find_map(value)?.split_whitespace();
    words.next()?.parse().ok()
}

fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
}

fn code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

fn spawn(command: &mut Command) -> Child {
    let child = command.spawn();
    child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"))
}

pub trait Run {
    /// Runs to the end, which must come within `wait::DEADLINE`.
    fn run(&mut self) -> Output;
}

impl Run for Command {
    #[track_caller]
    fn run(&mut self) -> Output {
        let child = spawn(self.stdout(Stdio::piped()).stderr(Stdio::piped()));
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || sender.send(child.wait_with_output()));
        // After this panic the thread ends, and that kills the child.
        let Ok(Ok(output)) = receiver.recv_timeout(wait::DEADLINE) else {
            panic!("{self:?} did not end within {:?}", wait::DEADLINE);
        };
        Output {
            code: code(output.status),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

/// A program in the background, with its output in a file.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Both outputs are appended to `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let open = || {
            let file = File::options().create(true).append(true).open(log);
            file.unwrap_or_else(|error| panic!("cannot open {}: {error}", log.display()))
        };
        Self {
            child: spawn(command.stdout(open()).stderr(open())),
            log: log.into(),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    /// `None` while it runs.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.child.try_wait().expect("it is our child").map(code)
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(code) = self.exit_code() {
            panic!("{} ends with exit status {code}", self.log.display());
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it is reaped, the id may be another's.
        if self.exit_code().is_none() {
            kill_process(Pid::from_child(&self.child), signal).expect("it is our child");
        }
    }

    /// Sends the signal, waits for the end, and returns the exit code.
    #[track_caller]
    pub fn end(&mut self, signal: Signal) -> i32 {
        self.signal(signal);
        let what = format!("the writer of {} to end", self.log.display());
        wait::ok(&what, || {
            self.exit_code().ok_or(anyhow::anyhow!("it still runs"))
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        show_if_panicking(&self.log.to_string_lossy(), || self.log());
    }
}

pub(crate) fn show_if_panicking(name: &str, log: impl FnOnce() -> String) {
    if thread::panicking() {
        let log = log();
        let lines: Vec<_> = log.lines().collect();
        let tail = &lines[lines.len().saturating_sub(TAIL_LINES)..];
        eprintln!("---- the end of {name} ----\n{}", tail.join("\n"));
    }
}

/// A program in the background, whose standard output is read line by line.
pub struct Lines {
    child: Child,
    lines: mpsc::Receiver<(Instant, String)>,
    seen: Vec<String>,
    arrived: Instant,
}

impl Lines {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = spawn(command.stdout(Stdio::piped()));
        let stdout = BufReader::new(child.stdout.take().expect("it was piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = stdout.lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send((Instant::now(), line)))
        });
        Self {
            child,
            lines,
            seen: Vec::new(),
            arrived: Instant::now(),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Every line that was taken so far.
    pub fn seen(&self) -> &[String] {
        &self.seen
    }

    /// When the last line that was taken came out of the program.
    pub fn arrived(&self) -> Instant {
        self.arrived
    }

    /// The next line, or `None` if the program ends or prints none in time.
    pub fn line_within(&mut self, limit: Duration) -> Option<String> {
        let (arrived, line) = self.lines.recv_timeout(limit).ok()?;
        self.arrived = arrived;
        self.seen.push(line.clone());
        Some(line)
    }

    /// Skips to the next line that holds `text`.
    #[track_caller]
    pub fn wait_line(&mut self, text: &str) -> String {
        let end = Instant::now() + wait::DEADLINE;
        while let Some(line) = self.line_within(end.saturating_duration_since(Instant::now())) {
            if line.contains(text) {
                return line;
            }
        }
        panic!("the output ended or stalled with no line that holds {text:?}");
    }

    /// The next JSON value, which may span lines.
    #[track_caller]
    pub fn json(&mut self) -> Value {
        self.wait_json("a JSON value", |_| true)
    }

    /// Skips to the next JSON value that is `done`.
    #[track_caller]
    pub fn wait_json(&mut self, what: &str, done: impl Fn(&Value) -> bool) -> Value {
        let end = Instant::now() + wait::DEADLINE;
        let mut text = String::new();
        while let Some(line) = self.line_within(end.saturating_duration_since(Instant::now())) {
            text += &line;
            match serde_json::from_str(&text) {
                Ok(value) if done(&value) => return value,
                Ok(_) => text.clear(),
                Err(error) => assert!(error.is_eof(), "{error} in: {text}"),
            }
        }
        panic!("the output ended or stalled before {what}");
    }

    /// Sends the signal, takes the remaining lines, and returns the exit code.
    #[track_caller]
    pub fn end(mut self, signal: Signal) -> (i32, Vec<String>) {
        kill_process(Pid::from_child(&self.child), signal).expect("it is our child");
        while self.line_within(wait::DEADLINE).is_some() {}
        let status = wait::ok("the program to end", || {
            let status = self.child.try_wait()?;
            status.ok_or(anyhow::anyhow!("it still runs"))
        });
        (code(status), self.seen.clone())
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        show_if_panicking("a stream", || self.seen.join("\n"));
    }
}
