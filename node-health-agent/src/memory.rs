//! Keeps the agent's resident memory to what it uses.

use std::time::Duration;

use crate::hub::Handle;

/// By then the sensors run, and the first write to the Node is done.
const START_ENDS: Duration = Duration::from_secs(2);

/// Has large blocks mapped by themselves, so that freeing one gives it back. glibc would otherwise
/// raise this limit at the first such block, and keep 10 MiB for each thread that has parsed BTF.
pub fn tune_allocator() {
    // SAFETY: `mallopt` only sets a parameter of the allocator, under the allocator's lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
    }
}

/// Hands freed memory back to the kernel, which glibc would otherwise keep.
pub fn release_free() {
    // SAFETY: `malloc_trim` is thread-safe and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Once, lets go of what only the start needed: the parsers, the eBPF loader and the handshakes.
pub async fn release_after_start(hub: Handle) {
    hub.snapshots().await;
    tokio::time::sleep(START_ENDS).await;
    release_free();
    unmap_code();
}

/// The kernel maps the neighbours of each page that is touched, so by now nearly all of the binary
/// is mapped. The pages stay in the page cache, and those still in use come back by a minor fault.
fn unmap_code() {
    unsafe extern "C" {
        // The linker puts these at the start of the image and at the end of its code.
        static __executable_start: u8;
        static etext: u8;
    }
    let start = &raw const __executable_start;
    let length = (&raw const etext).addr() - start.addr();
    // The kernel rounds up to a page, which the code's own segment still covers.
    // SAFETY: these pages are read-only and never relocated, so the file gives the same bytes again.
    unsafe { libc::madvise(start.cast_mut().cast(), length, libc::MADV_DONTNEED) };
}
