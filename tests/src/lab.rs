//! A network of the test's own, where a veth pair stands for a NIC and its cable.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering},
};

use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change},
    thread::{UnshareFlags, unshare_unsafe},
};

use crate::{Output, Run, command};

/// On the lab's own `/run`, so it is private, short enough for sockets, and gone with the lab.
const FOLDER: &str = "/run/lab";

/// New network and mount namespaces, with a fresh `/sys`, an empty `/run` and no kernel log.
///
/// They hold the calling thread, and the threads and processes that it starts from then on, and
/// they end with those. Make one lab per thread.
pub struct Lab {
    folders: AtomicUsize,
}

impl Lab {
    #[track_caller]
    #[expect(clippy::new_without_default, reason = "it moves the calling thread")]
    pub fn new() -> Self {
        // SAFETY: the table of file descriptors stays shared, so other threads' remain valid here.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }
            .expect("making namespaces needs root, which `cargo xtask test` gets through sudo");
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount_change("/", private).expect("making our mounts private");
        mount("sysfs", "/sys", "sysfs", MountFlags::empty(), None).expect("mounting /sys");
        mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), None).expect("mounting /run");
        // What this machine's kernel has logged must not decide a test.
        if Path::new("/dev/kmsg").exists() {
            mount_bind("/dev/null", "/dev/kmsg").expect("hiding the kernel log");
        }
        // Nor must its disks or its memory.
        mount_bind("/dev/null", "/proc/1/mountinfo").expect("hiding the host's mounts");
        let hidden = ["block", "class/nvme", "devices/system/edac"];
        for folder in hidden.map(|it| Path::new("/sys").join(it)) {
            if folder.exists() {
                mount("tmpfs", &folder, "tmpfs", MountFlags::empty(), None).expect("hiding disks");
            }
        }
        fs::create_dir(FOLDER).expect("making the lab's folder");
        let lab = Self {
            folders: AtomicUsize::new(1),
        };
        lab.ip("link set lo up");
        lab
    }

    /// A path in the lab's scratch folder.
    pub fn path(&self, name: &str) -> PathBuf {
        Path::new(FOLDER).join(name)
    }

    /// Writes a file in the scratch folder, making the folders above it.
    #[track_caller]
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap_or(&path)).expect("making a scratch folder");
        fs::write(&path, content).expect("writing a scratch file");
        path
    }

    /// A new, empty folder whose name starts with `name`.
    pub fn folder(&self, name: &str) -> PathBuf {
        let number = self.folders.fetch_add(1, Ordering::Relaxed);
        let path = self.path(&format!("{name}-{number}"));
        fs::create_dir(&path).expect("making a scratch folder");
        path
    }

    /// Runs `ip` with these words. It must succeed.
    #[track_caller]
    pub fn ip(&self, words: &str) -> String {
        ip(words)
    }

    /// Runs each line as `ip` would, as fast as the kernel takes them. All must succeed.
    #[track_caller]
    pub fn ip_batch(&self, lines: &str) {
        ip(&format!("-batch {}", self.write("batch", lines).display()));
    }

    /// Runs a shell script in the scratch folder.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        command("sh")
            .current_dir(FOLDER)
            .args(["-ec", script])
            .run()
    }

    /// A new interface that is up and has carrier. Its far end is `far-<name>`.
    #[track_caller]
    pub fn cable(&self, name: &str) -> Cable {
        let cable = self.loose_cable(name);
        cable.plug();
        cable
    }

    /// A new interface that is up and has never had carrier.
    #[track_caller]
    pub fn loose_cable(&self, name: &str) -> Cable {
        let far = format!("far-{name}");
        ip(&format!("link add {name} type veth peer name {far}"));
        ip(&format!("link set {name} up"));
        Cable {
            name: name.into(),
            far,
        }
    }
}

#[track_caller]
fn ip(words: &str) -> String {
    command("ip").args(words.split_whitespace()).run().ok()
}

/// A veth pair. The near end really loses carrier when the far end goes down.
pub struct Cable {
    pub name: String,
    pub far: String,
}

impl Cable {
    #[track_caller]
    pub fn pull(&self) {
        ip(&format!("link set {} down", self.far));
    }

    #[track_caller]
    pub fn plug(&self) {
        ip(&format!("link set {} up", self.far));
    }

    /// Lines for [`Lab::ip_batch`] that pull and plug it so many times.
    pub fn flaps(&self, count: usize) -> String {
        format!("link set {0} down\nlink set {0} up\n", self.far).repeat(count)
    }
}
