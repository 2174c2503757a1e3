//! Keeps the agent's resident memory to what it uses, and lets it lock what it must.

use rustix::process::{Resource, Rlimit, setrlimit};

/// Makes glibc map each large block by itself, so that freeing it returns it to the kernel.
/// By default glibc raises this threshold when it frees the first such block, and then keeps
/// 10 MiB for each thread that has parsed BTF.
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

/// Without `CAP_SYS_RESOURCE` the limit stays, and what needs more then fails with its own error.
pub fn lift_lock_limit() {
    let unlimited = Rlimit {
        current: None,
        maximum: None,
    };
    let _ = setrlimit(Resource::Memlock, unlimited);
}
