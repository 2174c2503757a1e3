//! Classic BPF, for the filters of sockets and of system calls.

/// Its code, its constant, and how many steps to skip if its test fails.
pub type Step = (u32, u32, u8);

/// The program's pointer is valid only within `install`.
pub fn with_program<T>(steps: &[Step], install: impl FnOnce(&libc::sock_fprog) -> T) -> T {
    let step = |&(code, k, jf): &Step| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps: Vec<_> = steps.iter().map(step).collect();
    install(&libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    })
}
