//! Loads an eBPF object, or says why it cannot.

use std::{fs, io, os::unix::fs::MetadataExt, sync::Mutex};

use anyhow::{Context, anyhow};
use aya::{
    Ebpf,
    maps::{Map, MapError},
    programs::{Program, ProgramError, RawTracePoint},
};
use aya_log::EbpfLogger;
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::{btf::Btf, loader::Loader, lock};

/// How the detail of a sensor starts that lockdown has stopped. `check` passes without such a sensor.
pub const LOCKED_DOWN: &str = "the kernel is locked down";

/// Embeds `probes/<name>.o`.
macro_rules! object {
    ($name:literal) => {
        aya::include_bytes_aligned!(concat!(env!("CARGO_MANIFEST_DIR"), "/probes/", $name, ".o"))
    };
}
pub(crate) use object;

/// Values for an object's `Global<u32>`s, by name.
#[derive(Default)]
pub struct Globals(Vec<(&'static str, u32)>);

impl Globals {
    pub fn set(&mut self, name: &'static str, value: u32) {
        self.0.push((name, value));
    }

    /// Sets each global to the offset of a member such as `task_struct.mm`.
    pub fn set_offsets(&mut self, members: &[(&'static str, &str)]) -> anyhow::Result<()> {
        let btf = Btf::of_kernel()?;
        for (name, member) in members {
            self.set(name, btf.offset(member)?);
        }
        Ok(())
    }
}

/// Loads an object off the hot path: `prepare` sets its globals, and `attach` starts its programs.
/// Dropping the result detaches them. An error names the cause and the fix where we can tell them.
pub async fn load<T: Send + 'static>(
    object: &'static [u8],
    prepare: impl FnOnce(&mut Globals) -> anyhow::Result<()> + Send + 'static,
    attach: impl FnOnce(&mut Ebpf) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<(Ebpf, T)> {
    static LOADER: Mutex<Option<Loader>> = Mutex::new(None);

    let load = move || {
        // Before Linux 5.11, maps count against this limit. If it cannot rise, `explain` says so.
        crate::memory::lift_lock_limit();
        let mut globals = Globals::default();
        prepare(&mut globals)?;
        let mut ebpf = lock(&LOADER)
            .get_or_insert_with(Loader::new)
            .load(object, &globals.0)?;
        // The verifier takes longest, and checks several probes at once.
        attach(&mut ebpf).map(|attached| (ebpf, attached))
    };
    let guarded = move || {
        let result = load().map_err(explain);
        crate::memory::release_free();
        result
    };
    tokio::task::spawn_blocking(guarded).await?
}

/// The program of this name, as its type: `program::<RawTracePoint>(ebpf, "exec")?.load()?`.
pub fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let missing = || format!("the probe has no program {name}");
    Ok(ebpf.program_mut(name).with_context(missing)?.try_into()?)
}

/// Loads a program and attaches it to a raw tracepoint. Returns false if the kernel has no such one.
pub fn try_attach(ebpf: &mut Ebpf, name: &str, tracepoint: &str) -> anyhow::Result<bool> {
    let program = program::<RawTracePoint>(ebpf, name)?;
    program.load()?;
    match program.attach(tracepoint) {
        Err(ProgramError::SyscallError(call))
            if call.io_error.kind() == io::ErrorKind::NotFound =>
        {
            Ok(false)
        }
        attached => Ok(attached.map(|_| true)?),
    }
}

/// Takes the map of this name out of the object, as its type.
pub fn map<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> anyhow::Result<M> {
    let missing = || format!("the probe has no map {name}");
    Ok(ebpf.take_map(name).with_context(missing)?.try_into()?)
}

/// The inode number of our `net` or `pid` namespace, by which the kernel knows it too.
pub fn own_namespace(kind: &str) -> anyhow::Result<u32> {
    let path = format!("/proc/thread-self/ns/{kind}");
    let file = fs::metadata(&path).with_context(|| format!("cannot read {path}; mount /proc"))?;
    Ok(file.ino().try_into()?)
}

pub fn held_capabilities() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// The capabilities for eBPF that this process lacks. `CAP_SYS_ADMIN` includes them all.
pub fn missing_capabilities() -> Vec<&'static str> {
    let needed = [
        (CapabilitySet::BPF, "CAP_BPF"),
        (CapabilitySet::PERFMON, "CAP_PERFMON"),
    ];
    let lacks = |capability| !held_capabilities().intersects(capability | CapabilitySet::SYS_ADMIN);
    let missing = needed.into_iter().filter(|it| lacks(it.0));
    missing.map(|(_, name)| name).collect()
}

/// Whether the kernel forbids eBPF programs to read its memory.
pub fn is_locked_down() -> bool {
    let has = |path, text| fs::read_to_string(path).is_ok_and(|content| content.contains(text));
    has("/sys/kernel/security/lockdown", "[confidentiality]")
        || has("/proc/cmdline", "lockdown=confidentiality")
}

/// Replaces an error from loading a probe with its likely cause and the fix.
fn explain(error: anyhow::Error) -> anyhow::Error {
    // The error holds the verifier's log, which is too long for a status.
    tracing::debug!("eBPF did not load: {error:?}");
    let missing = missing_capabilities().join(" and ");
    let cause = error.root_cause();
    let errno = cause.downcast_ref().and_then(io::Error::raw_os_error);
    if !missing.is_empty() {
        anyhow!("eBPF needs {missing}; run as root, or grant that")
    } else if is_locked_down() {
        anyhow!("{LOCKED_DOWN}; boot with lockdown=integrity, not confidentiality")
    } else if errno == Some(libc::EPERM) {
        // Maps are created before programs, so a program's error is not due to the memlock limit.
        let memlock = match getrlimit(Resource::Memlock).current {
            Some(limit) if !error.is::<ProgramError>() => format!(
                ", and before Linux 5.11 raise the memlock limit from {} KiB or grant CAP_SYS_RESOURCE",
                limit / 1024
            ),
            _ => String::new(),
        };
        anyhow!("the kernel refused eBPF ({cause}); allow it in any seccomp or LSM policy{memlock}")
    } else if let Some(ProgramError::LoadError {
        io_error,
        verifier_log,
    }) = error.downcast_ref()
    {
        let log = verifier_log.to_string();
        let reason = log.lines().rfind(|line| is_reason(line));
        let reason = reason.unwrap_or("no reason given");
        anyhow!(
            "the kernel refused the program: {io_error}: {reason}; --log-level debug shows more"
        )
    } else {
        error
    }
}

/// The verifier's log ends with statistics, which follow the reason for its refusal.
fn is_reason(line: &str) -> bool {
    let statistics = ["processed ", "verification time", "stack depth"];
    !line.is_empty() && !statistics.iter().any(|start| line.starts_with(start))
}

/// Passes what the object logs with aya-log on to our log, until it is dropped.
/// The result must be made after the programs are loaded, and it keeps their log map open.
pub fn forward_log(ebpf: &mut Ebpf) -> impl Future<Output = std::convert::Infallible> + use<> {
    // With no reader the log's ring fills, and the programs then skip their log calls.
    let wanted = tracing::enabled!(tracing::Level::DEBUG);
    let logger = wanted.then(|| EbpfLogger::init(ebpf).ok()).flatten();
    async move {
        // SAFETY: the logger owns its map's descriptor, and never swaps it.
        let register =
            |log| unsafe { AsyncFd::register_with_interest(log, Interest::READABLE) }.ok();
        if let Some(mut logger) = logger.and_then(register) {
            while let Ok(mut ready) = logger.readable_mut().await {
                ready.get_inner_mut().flush();
                ready.clear_ready();
            }
        }
        std::future::pending().await
    }
}
