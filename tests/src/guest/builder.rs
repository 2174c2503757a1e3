//! What a guest is made of, and how it boots.

use std::{
    fs::{self, File},
    io::BufReader,
    os::unix::net::UnixListener,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use serde_json::json;
use tempfile::TempDir;

use super::{Guest, Kernel, initramfs::Initramfs};
use crate::{Process, Run, agent::binary, command, process::tool, wait};

/// Linux, and not firmware, handles PCIe errors and hotplug. On a busy host, the early check of
/// the timer fails for no fault of the guest's.
const COMMAND_LINE: &str = "quiet pcie_ports=native no_timer_check";

/// These save emulated work that no test depends on. With `norandmaps`, a program has the same
/// addresses in each run, so QEMU translates its code only once.
const FASTER: &str = "norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests";

/// QEMU's words for the machine, and for its console and the serial port of `init.sh`. With the two
/// features that are off, Linux copies memory with `rep movsb`, which QEMU emulates byte by byte.
const X86_64: &str = "-machine q35 -cpu max,erms=off,fsrm=off \
    -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off -serial stdio -serial unix:shell";
const AARCH64: &str = "-machine virt -cpu neoverse-n1 -serial stdio \
    -chardev socket,id=shell,path=shell -device pci-serial,chardev=shell";

/// See [`Builder::disk`].
pub const BAD_SECTOR: u64 = 700_000;

pub struct Builder {
    kernel: Kernel,
    files: Initramfs,
    prelude: String,
    command_line: String,
    qemu_args: Vec<String>,
    memory: u64,
    limit: Duration,
    folder: TempDir,
}

impl Builder {
    pub(super) fn new(kernel: &Kernel) -> Self {
        let folder = TempDir::with_prefix("guest-").expect("making a scratch folder");
        Self {
            kernel: kernel.clone(),
            files: Initramfs::new(folder.path().join("root"), kernel),
            prelude: String::new(),
            command_line: format!("{COMMAND_LINE} {FASTER}"),
            qemu_args: Vec::new(),
            memory: 512,
            limit: Duration::from_secs(20 * 60),
            folder,
        }
    }

    /// Puts the binary under test on the guest's `PATH`.
    pub fn with_agent(self) -> Self {
        self.program_at(&binary(), "/usr/local/bin/node-health")
    }

    /// Puts these tools of the host on the guest's `PATH`, before busybox's of the same names.
    pub fn programs(mut self, names: &[&str]) -> Self {
        for name in names {
            let path = format!("/usr/local/bin/{name}");
            self.files.program(&tool(name), &path);
            // Busybox's shell prefers its own applets to `PATH`.
            self.prelude += &format!("alias {name}={path}\n");
        }
        self
    }

    /// Copies a program, with its shared libraries.
    pub fn program_at(self, from: &Path, to: &str) -> Self {
        self.files.program(from, to);
        self
    }

    /// Copies a program of Debian's, by its path, in the guest's own architecture.
    pub fn debian_program(self, path: &str) -> Self {
        match self.kernel.foreign.clone() {
            None => self.program_at(Path::new(path), path),
            Some(tree) => self.copy(&tree.join(path.trim_start_matches('/')), path),
        }
    }

    /// Copies a file or a folder.
    pub fn copy(self, from: &Path, to: &str) -> Self {
        self.files.copy(from, to);
        self
    }

    /// Adds a file, which may be executed.
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.files.write(path, content.as_ref());
        self
    }

    /// Loads these at boot, in order. Parameters follow a name: `bonding max_bonds=0`.
    pub fn modules(mut self, modules: &[&str]) -> Self {
        for module in modules {
            self.files.module(&self.kernel, module);
        }
        self
    }

    /// Loads `tests/fault-module` at boot. [`crate::faults::cause`] gives it commands.
    pub fn fault_module(mut self) -> Self {
        let folder = self.folder.path().join("fault-module");
        self.files
            .built_module(&self.kernel.build_fault_module(&folder));
        // Each line would go to the emulated console too, which is slow.
        self.command_line("loglevel=1")
    }

    /// More words for the kernel's command line.
    pub fn command_line(mut self, words: &str) -> Self {
        self.command_line += &format!(" {words}");
        self
    }

    /// More words for QEMU, such as `-device e1000e,bus=port1` or `-smp 2`.
    pub fn qemu(mut self, words: &str) -> Self {
        self.qemu_args
            .extend(words.split_whitespace().map(String::from));
        self
    }

    /// A virtio NIC whose other end is this tap, in the calling thread's lab.
    pub fn tap(self, name: &str) -> Self {
        self.modules(&["virtio_pci", "virtio_net"]).qemu(&format!(
            "-netdev tap,id={name},ifname={name},script=no,downscript=no \
             -device virtio-net-pci,netdev={name},romfile="
        ))
    }

    /// A drive with this id, and the words of its `-device`. It has a filesystem, `ext4` or `xfs`,
    /// and after that a sector that cannot be read, [`BAD_SECTOR`].
    pub fn disk(self, id: &str, filesystem: &str, device: &str) -> Self {
        let image = self.folder.path().join(id);
        let file = File::create(&image).expect("making a disk's image");
        // XFS needs 300 MiB. The file is sparse.
        file.set_len(320 << 20).expect("sizing it");
        let mut mkfs = command(format!("mkfs.{filesystem}"));
        // So that the guest does not write to it in the background.
        let eager = ["-E", "lazy_itable_init=0,lazy_journal_init=0", "-b", "4096"];
        mkfs.args(eager.iter().filter(|_| filesystem == "ext4"));
        mkfs.arg("-q").arg(&image).run().ok();
        file.set_len(400 << 20).expect("sizing it");
        let rule = format!(
            "[inject-error]\nevent = \"read_aio\"\nerrno = \"5\"\nsector = \"{BAD_SECTOR}\"\n"
        );
        fs::write(self.folder.path().join("bad-sector"), rule).expect("writing blkdebug's rule");
        // The filesystems ask for their checksum only when they are mounted.
        self.modules(&["crc32c_generic", filesystem]).qemu(&format!(
            "-drive if=none,id={id},format=raw,cache=unsafe,werror=report,rerror=report,\
             file=blkdebug:bad-sector:{id} -device {device},drive={id}"
        ))
    }

    /// A script to run at each boot, once the modules are loaded.
    pub fn at_boot(mut self, script: &str) -> Self {
        self.files.at_boot += &format!("{script}\n");
        self
    }

    /// MiB of memory, beyond what its files take.
    pub fn memory(mut self, mebibytes: u64) -> Self {
        self.memory = mebibytes;
        self
    }

    /// After this long, the next script fails the test.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Returns once the guest runs scripts.
    #[track_caller]
    pub fn boot(self) -> Guest {
        let folder = self.folder.path();
        let size = self.files.pack(&self.kernel, &folder.join("initramfs"));
        let listeners = ["shell", "monitor"].map(|name| {
            let listener = UnixListener::bind(folder.join(name)).expect("listening for QEMU");
            listener.set_nonblocking(true).expect("it is a socket");
            listener
        });
        let (program, machine, console) = match self.kernel.foreign {
            None => ("qemu-system-x86_64", X86_64, "ttyS0"),
            Some(_) => ("qemu-system-aarch64", AARCH64, "ttyAMA0"),
        };
        let command_line = format!("console={console} {}", self.command_line);
        let mut qemu = command(program);
        qemu.current_dir(folder)
            .args([
                "-nodefaults",
                "-no-user-config",
                "-display",
                "none",
                "-accel",
                "tcg",
            ])
            .args(machine.split_whitespace())
            // At boot the files are in memory twice, and the first root may take only half of it.
            .args(["-m", &(self.memory + 2 * size).to_string()])
            .args(["-qmp", "unix:monitor"])
            .args(["-initrd", "initramfs", "-append", &command_line])
            .arg("-kernel")
            .arg(&self.kernel.image)
            .args(&self.qemu_args);
        let console = folder.join(format!("console-{}", self.kernel.release));
        let mut qemu = Process::spawn(&mut qemu, &console);
        let [shell, monitor] = listeners.map(|listener| {
            let (stream, _) = wait::ok("QEMU to start", || {
                qemu.assert_running();
                Ok(listener.accept()?)
            });
            let limit = Some(super::STEP_LIMIT);
            stream.set_write_timeout(limit).expect("it is a socket");
            Mutex::new(BufReader::new(stream))
        });
        let guest = Guest {
            qemu,
            shell,
            monitor,
            prelude: self.prelude,
            end: Instant::now() + self.limit,
            has_panicked: false.into(),
            _folder: self.folder,
        };
        guest.qmp("qmp_capabilities", json!({}));
        guest.wait_for_boot();
        guest
    }
}
