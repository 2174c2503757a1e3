//! A guest's files, gathered in a folder and then packed.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use super::Kernel;
use crate::{Run, command, process::tool};

pub(super) struct Initramfs {
    root: PathBuf,
    /// The commands that load modules at boot.
    insmods: String,
    /// Those that run after them.
    pub at_boot: String,
}

impl Initramfs {
    pub fn new(root: PathBuf, kernel: &Kernel) -> Self {
        let this = Self {
            root,
            insmods: String::new(),
            at_boot: String::new(),
        };
        this.write("/init", include_str!("init.sh").as_bytes());
        match &kernel.foreign {
            None => this.program(&tool("busybox"), "/bin/busybox"),
            Some(tree) => {
                this.copy(&tree.join("usr/bin/busybox"), "/bin/busybox");
                // `ldd` cannot tell what its programs need, so all libraries go in.
                let libraries = fs::read_dir(tree.join("usr/lib/aarch64-linux-gnu"))
                    .expect("listing the libraries");
                for file in libraries.flatten().filter(|it| it.path().is_file()) {
                    this.copy(
                        &file.path(),
                        &format!("/lib/{}", file.file_name().display()),
                    );
                }
            }
        }
        this
    }

    /// Where a path of the guest lies on the host. The folders above it exist.
    fn place(&self, path: &str) -> PathBuf {
        let place = self.root.join(path.trim_start_matches('/'));
        fs::create_dir_all(place.parent().unwrap_or(&self.root)).expect("making a guest's folder");
        place
    }

    pub fn write(&self, path: &str, content: &[u8]) {
        let place = self.place(path);
        fs::write(&place, content).expect("writing a guest's file");
        fs::set_permissions(place, Permissions::from_mode(0o755)).expect("setting its mode");
    }

    /// Copies a file or a folder, following links.
    pub fn copy(&self, from: &Path, to: &str) {
        let mut cp = command("cp");
        cp.arg("-RLT").arg(from).arg(self.place(to)).run().ok();
    }

    /// Copies a program and the shared libraries that it needs.
    pub fn program(&self, from: &Path, to: &str) {
        self.copy(from, to);
        // It fails, with no output, on a static program or a script.
        let needs = command("ldd").arg(from).run().stdout;
        // It says this of a program that needs the loader and no library, as some of Go's do.
        if needs.contains("statically linked") {
            const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
            self.copy(Path::new(LOADER), LOADER);
        }
        for line in needs.lines() {
            let line = line.split(" (0x").next().unwrap_or(line).trim();
            match line.split_once(" => ") {
                // The loader always looks in /lib, and a run path may not hold in the guest.
                Some((name, path)) if !name.starts_with('/') => {
                    self.copy(Path::new(path), &format!("/lib/{name}"));
                }
                Some((loader, _)) => self.copy(Path::new(loader), loader),
                None if line.starts_with('/') => self.copy(Path::new(line), line),
                None => {}
            }
        }
    }

    /// Adds a module and those that it needs. Its parameters may follow its name.
    pub fn module(&mut self, kernel: &Kernel, module: &str) {
        let (name, parameters) = module.split_once(' ').unwrap_or((module, ""));
        for file in kernel.module_files(name) {
            let packed = file.file_name().unwrap_or_default().to_string_lossy();
            let (stem, packing) = packed.split_once(".ko").unwrap_or((&packed, ""));
            let path = format!("/lib/modules/{}/{stem}.ko", kernel.release);
            if self.place(&path).exists() {
                continue;
            }
            // An emulated processor would take far longer to unpack it.
            let unpack = match packing {
                ".xz" => "xz -dc",
                ".zst" => "zstd -dc",
                ".gz" => "gzip -dc",
                _ => "cat",
            };
            command("sh")
                .args(["-c", &format!(r#"{unpack} <"$0" >"$1""#)])
                .args([file.clone(), self.place(&path)])
                .run()
                .ok();
            // An optional dependency may fail to load on this processor.
            let asked = stem.replace('-', "_") == name.replace('-', "_");
            let rest = if asked { parameters } else { "|| true" };
            self.insmods += &format!("insmod {path} {rest}\n");
        }
    }

    /// Adds a module that is not the kernel's own.
    pub fn built_module(&mut self, file: &Path) {
        self.copy(file, "/rig/built.ko");
        self.insmods += "insmod /rig/built.ko\n";
    }

    /// Writes the archive, and returns its size in MiB.
    pub fn pack(self, kernel: &Kernel, archive: &Path) -> u64 {
        self.write(
            "/rig/boot",
            [&*self.insmods, &self.at_boot].concat().as_bytes(),
        );
        if self.root.join("lib/modules").exists() {
            // So that `modprobe` works in the guest, after an `rmmod`.
            let mut depmod = command("depmod");
            depmod.arg("-b").arg(&self.root).arg(&kernel.release);
            depmod.run().ok();
        }
        command("sh")
            .current_dir(&self.root)
            .args(["-c", r#"find . | "$0" cpio -o -H newc >"$1""#])
            .args([&tool("busybox"), archive])
            .run()
            .ok();
        fs::remove_dir_all(&self.root).expect("removing the guest's files");
        fs::metadata(archive).expect("it was just written").len() >> 20
    }
}
