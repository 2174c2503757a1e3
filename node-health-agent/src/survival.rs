//! Keeps the agent running through the faults that it reports: a dead disk, no memory, and no PIDs.

use std::{fs, io, thread, time::Duration};

use tokio::task::JoinSet;

/// As the kubelet gives to a pod that is critical for the node.
const OOM_SCORE: i32 = -997;

/// Without the right to this, or to the lock below, the agent still works on a healthy node.
pub fn avoid_oom_killer() {
    const PATH: &str = "/proc/self/oom_score_adj";
    if crate::sysfs::try_read(PATH) > Some(OOM_SCORE) {
        let _ = fs::write(PATH, OOM_SCORE.to_string());
    }
}

pub fn lock_program() {
    if let Err(error) = lock_mapped_files() {
        tracing::warn!(
            "cannot lock the program in memory ({error}), so the agent may fail with its disk; \
             grant CAP_SYS_RESOURCE or CAP_IPC_LOCK"
        );
    }
}

/// The kernel would otherwise drop unused pages of the program, such as the code that reports a
/// fault, and need the disk to get them back. The heap is left alone: it is not backed by that.
fn lock_mapped_files() -> io::Result<()> {
    crate::memory::lift_lock_limit();
    let maps = String::from_utf8_lossy(&fs::read("/proc/self/maps")?).into_owned();
    let unwind_tables = unwind_tables();
    for (start, end) in maps.lines().filter_map(mapped_file) {
        let end = unwind_tables
            .filter(|at| (start..end).contains(at))
            .unwrap_or(end);
        // SAFETY: `mlock` changes no memory, and fails for a range that is not mapped.
        if unsafe { libc::mlock(start as *const libc::c_void, end - start) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Where the program's unwind tables begin. Linkers put them last in their segment, and nothing reads
/// them, since a panic ends the process. They are a tenth of the program.
fn unwind_tables() -> Option<usize> {
    // SAFETY: the kernel gives the place and the number of the program's headers, which stay mapped.
    let headers = unsafe {
        let (first, count) = (
            libc::getauxval(libc::AT_PHDR),
            libc::getauxval(libc::AT_PHNUM),
        );
        std::slice::from_raw_parts(first as *const libc::Elf64_Phdr, count as usize)
    };
    let address = |kind| {
        headers
            .iter()
            .find(|it| it.p_type == kind)
            .map(|it| it.p_vaddr as usize)
    };
    Some(headers.as_ptr() as usize - address(libc::PT_PHDR)? + address(libc::PT_GNU_EH_FRAME)?)
}

/// From `START-END r-xp OFFSET DEVICE INODE /PATH`.
fn mapped_file(line: &str) -> Option<(usize, usize)> {
    let (range, rest) = line.split_once(" r")?;
    let (start, end) = range.split_once('-').filter(|_| rest.contains(" /"))?;
    usize::from_str_radix(start, 16)
        .ok()
        .zip(usize::from_str_radix(end, 16).ok())
}

/// Leaves the present runtime's pool with this many idle threads, which it keeps. With no PID to be
/// had, a read would otherwise wait for a thread that sleeps between its polls.
pub async fn keep_spare_threads(count: usize) {
    let mut threads = JoinSet::new();
    for _ in 0..count {
        // Each is still busy when the next is asked for.
        threads.spawn_blocking(|| thread::sleep(Duration::from_millis(100)));
    }
    threads.join_all().await;
}
