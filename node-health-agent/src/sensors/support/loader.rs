//! One of aya's loaders, for all objects.

use std::{collections::BTreeSet, thread};

use aya::{Ebpf, EbpfLoader};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

use super::classic;

pub struct Loader {
    aya: EbpfLoader<'static>,
    /// The loader borrows the globals' values for as long as it lives. They are a few dozen offsets.
    values: BTreeSet<&'static u32>,
}

impl Loader {
    /// aya parses the kernel's BTF as it makes a loader, unless it cannot open that. Our objects have no
    /// relocations and do not need it, so the loader is made on a thread that can open no file.
    pub fn new() -> Self {
        let make = || {
            forbid_opening_files();
            EbpfLoader::new()
        };
        let made = thread::Builder::new()
            .spawn(make)
            .ok()
            .and_then(|it| it.join().ok());
        let mut aya = made.unwrap_or_default();
        aya.btf(None);
        Self {
            aya,
            values: BTreeSet::new(),
        }
    }

    pub fn load(&mut self, object: &[u8], globals: &[(&'static str, u32)]) -> anyhow::Result<Ebpf> {
        for (name, value) in globals {
            let kept = self.values.get(value).copied();
            let kept = kept.unwrap_or_else(|| Box::leak(Box::new(*value)));
            self.values.insert(kept);
            self.aya.override_global(name, kept, true);
        }
        let loaded = self.aya.load(object);
        // It cannot forget a global, so each goes back to what every object starts with.
        for (name, _) in globals {
            self.aya.override_global(name, &0u32, false);
        }
        Ok(loaded?)
    }
}

/// For the calling thread alone. If the kernel refuses this, the loader only takes longer to make.
fn forbid_opening_files() {
    // A filter's data begin with the number of the call.
    let steps = [
        (BPF_LD | BPF_W | BPF_ABS, 0, 0),
        (BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_openat as u32, 1),
        (
            BPF_RET | BPF_K,
            libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32,
            0,
        ),
        (BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let _ = rustix::thread::set_no_new_privs(true);
    classic::with_program(&steps, |program| {
        // SAFETY: the kernel only reads the program, which outlives the call.
        unsafe {
            libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                std::ptr::from_ref(program),
            )
        }
    });
}

#[cfg(test)]
mod tests {
    use std::{fs::File, thread};

    #[test]
    fn only_the_one_thread_loses_its_files() {
        let opens = || File::open(super::super::btf::PATH).is_ok();
        let confined = thread::spawn(move || {
            super::forbid_opening_files();
            opens()
        });
        assert_eq!([confined.join().unwrap(), opens()], [false, true]);
    }
}
