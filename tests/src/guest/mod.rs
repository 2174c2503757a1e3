//! A QEMU guest, for what needs another kernel, emulated hardware or a whole node.
//!
//! It is emulated, so it needs no KVM. It has busybox, a tmpfs root, and no device or network but
//! those that the test adds.

mod agent;
mod builder;
mod initramfs;
mod kernel;

use std::{
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Output, Process, process::show_if_panicking, wait};
pub use agent::GuestAgent;
pub use builder::{BAD_SECTOR, Builder};
pub use kernel::Kernel;

/// For a boot, or one script.
const STEP_LIMIT: Duration = Duration::from_secs(300);

/// For the logs that a failure shows: the guest may be dead.
const FAILURE_LOG_LIMIT: Duration = Duration::from_secs(10);

type Channel = BufReader<UnixStream>;

pub struct Guest {
    /// Its log is the console.
    qemu: Process,
    shell: Mutex<Channel>,
    monitor: Mutex<Channel>,
    /// Goes before each script.
    prelude: String,
    end: Instant,
    /// The test has caused a panic, so one on the console is no failure.
    has_panicked: AtomicBool,
    _folder: TempDir,
}

impl Guest {
    pub fn builder(kernel: &Kernel) -> Builder {
        Builder::new(kernel)
    }

    /// Runs a script under `sh -e`, as root. What it starts with `&` goes on running.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        assert!(Instant::now() < self.end, "the guest's time is up");
        match self.try_sh(script, STEP_LIMIT) {
            Ok(output) => output,
            Err(error) => panic!("in the guest, {script:?}: {error:#}"),
        }
    }

    /// Writes a file. The line is slow, so give large files to the builder.
    #[track_caller]
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let octal = content.as_ref().iter().map(|byte| format!("\\{byte:03o}"));
        let (octal, path) = (octal.collect::<String>(), quote(path));
        // One write and then a rename, so that no reader sees half.
        self.sh(&format!(
            r#"printf '{octal}' >/rig/file; mkdir -p "$(dirname {path})"
            if [ -c {path} ]; then cat /rig/file >{path}; else mv /rig/file {path}; fi"#
        ))
        .ok();
    }

    /// Runs a command of QEMU's monitor, such as `set_link`, and returns its result.
    #[track_caller]
    pub fn qmp(&self, command: &str, arguments: Value) -> Value {
        match self.try_qmp(command, arguments) {
            Ok(result) => result,
            Err(error) => panic!("QMP {command}: {error:#}"),
        }
    }

    /// Runs a command that only the monitor's text form has, such as `mce`.
    #[track_caller]
    pub fn hmp(&self, line: &str) {
        let said = self.qmp("human-monitor-command", json!({"command-line": line}));
        assert_eq!(said, "", "{line}");
    }

    /// Resets the machine, and returns once it is up. Only the files in these folders survive.
    #[track_caller]
    pub fn reboot(&self, keep: &[&str]) {
        self.reboot_after(keep, || {});
    }

    /// The same, after a real panic.
    #[track_caller]
    pub fn panic_and_reboot(&self, keep: &[&str]) {
        self.reboot_after(keep, || {
            self.sh("(sleep 1; echo c >/proc/sysrq-trigger) &").ok();
            let has_ended = |console: &String| console.contains("end Kernel panic");
            wait::until("the panic", || self.console(), has_ended);
            self.has_panicked.store(true, Ordering::Relaxed);
        });
    }

    #[track_caller]
    fn reboot_after(&self, keep: &[&str], end: impl FnOnce()) {
        let folders: Vec<_> = keep.iter().map(|folder| quote(folder)).collect();
        let pack = format!("tar -cz {} | base64", folders.join(" "));
        let kept = (!keep.is_empty()).then(|| self.sh(&pack).ok());
        end();
        self.qmp("system_reset", json!({}));
        self.wait_for_boot();
        if let Some(kept) = kept {
            let unpack = format!("echo '{kept}' | base64 -d | tar -xz -C /");
            self.sh(&unpack).ok();
        }
    }

    pub fn console(&self) -> String {
        self.qemu.log()
    }

    #[track_caller]
    fn wait_for_boot(&self) {
        let line = self.read_line(&mut lock(&self.shell), STEP_LIMIT);
        match line {
            Ok(line) => assert!(line.ends_with("ready\n"), "the guest says {line:?}"),
            Err(error) => panic!("the guest did not boot: {error:#}"),
        }
    }

    fn try_sh(&self, script: &str, limit: Duration) -> Result<Output> {
        let mut shell = lock(&self.shell);
        let script = format!("{}{script}\n", self.prelude);
        let request = format!("{}\n{script}", script.len());
        shell.get_mut().write_all(request.as_bytes())?;
        let header = self.read_line(&mut shell, limit)?;
        let numbers: Result<Vec<usize>, _> = header.split_whitespace().map(str::parse).collect();
        let Ok(&[code, stdout, stderr]) = numbers.as_deref() else {
            bail!("the guest answers {header:?}");
        };
        shell.get_ref().set_read_timeout(Some(limit))?;
        let mut read = |size| {
            let mut bytes = vec![0; size];
            shell.read_exact(&mut bytes).context("reading its output")?;
            anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Output {
            code: code.try_into()?,
            stdout: read(stdout)?,
            stderr: read(stderr)?,
        })
    }

    fn try_qmp(&self, command: &str, arguments: Value) -> Result<Value> {
        let mut monitor = lock(&self.monitor);
        let request = json!({"execute": command, "arguments": arguments});
        monitor
            .get_mut()
            .write_all(request.to_string().as_bytes())?;
        // The greeting and events come on this socket too, so skip them.
        loop {
            let reply: Value = serde_json::from_str(&self.read_line(&mut monitor, STEP_LIMIT)?)?;
            ensure!(reply["error"].is_null(), "{}", reply["error"]);
            if let Some(result) = reply.get("return") {
                return Ok(result.clone());
            }
        }
    }

    fn read_line(&self, channel: &mut Channel, limit: Duration) -> Result<String> {
        let start = Instant::now();
        let poll = Duration::from_secs(1);
        channel.get_ref().set_read_timeout(Some(poll))?;
        let mut line = Vec::new();
        loop {
            match channel.read_until(b'\n', &mut line) {
                Ok(_) if line.ends_with(b"\n") => return Ok(String::from_utf8_lossy(&line).into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => bail!("QEMU has ended"),
            }
            let is_meant = self.has_panicked.load(Ordering::Relaxed);
            ensure!(
                is_meant || !self.console().contains("Kernel panic"),
                "it panicked"
            );
            ensure!(start.elapsed() < limit, "no answer within {limit:?}");
        }
    }

    /// Shows a script's output if the test is failing.
    pub(crate) fn show_on_failure(&self, name: &str, script: &str) {
        show_if_panicking(name, || match self.try_sh(script, FAILURE_LOG_LIMIT) {
            Ok(output) => output.stdout,
            Err(error) => format!("{error:#}"),
        });
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.show_on_failure("the guest's kernel log", "dmesg | tail -n 40; uname -r");
    }
}

fn lock(channel: &Mutex<Channel>) -> MutexGuard<'_, Channel> {
    channel.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One word, for a shell.
pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
