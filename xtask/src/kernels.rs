//! Unpacks Debian's kernels for the guests.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::Result;

use crate::{
    packages::Archive,
    shell::Run,
    tools::{self, Platform},
};

/// Where a kernel's header packages put their files.
pub const HEADERS: &str = "usr/src";

/// What the short pass runs in a guest of another architecture.
const PROGRAMS: [&str; 3] = ["busybox-static", "nftables", "containernetworking-plugins"];

/// With the headers for the tests' kernel module.
pub fn unpack_with_headers(series: &str) -> Result<()> {
    let (archive, folder) = (Archive::of_this_machine(), tools::kernel_folder(series));
    unpack(&archive, series, "amd64", &folder, |release, draft| {
        let headers = format!("linux-headers-{release}");
        archive.unpack(
            &archive.parts(&headers, &["linux-headers-", "linux-kbuild-"])?,
            draft,
        )?;
        // It names the headers that all flavours share by their installed path.
        let makefile = draft.join(HEADERS).join(headers).join("Makefile");
        let shared = format!("{}/", folder.join(HEADERS).display());
        let text = fs::read_to_string(&makefile)?.replace("/usr/src/", &shared);
        Ok(fs::write(makefile, text)?)
    })
}

pub fn unpack_platform(platform: &Platform) -> Result<()> {
    let arch = if platform.arch == "aarch64" {
        "arm64"
    } else {
        "amd64"
    };
    let archive = Archive::suite(platform.suite, arch)?;
    unpack(
        &archive,
        platform.series,
        arch,
        &platform.folder(),
        |_, draft| match platform.is_native() {
            true => Ok(()),
            false => archive.unpack(&archive.closure(&PROGRAMS)?, &draft.join("programs")),
        },
    )
}

/// `more` gets the kernel's release and the folder so far. That is renamed to `folder` last, so an
/// interrupted download is not taken for a kernel.
fn unpack(
    archive: &Archive,
    series: &str,
    arch: &str,
    folder: &Path,
    more: impl Fn(&str, &Path) -> Result<()>,
) -> Result<()> {
    let series = series.replace('.', r"\.");
    // The flavours, such as cloud and rt, have letters before the architecture.
    let package = archive.newest(&format!(
        r"^linux-image-{series}\.[0-9.]+(-[0-9]+|\+deb[0-9]+)-{arch}$"
    ))?;
    let release = package.trim_start_matches("linux-image-");
    let draft = folder.with_added_extension("part");
    let _ = fs::remove_dir_all(&draft);
    // From Linux 7 on, the package only depends on those with the image and the modules.
    archive.unpack(
        &archive.parts(
            &package,
            &[
                "linux-image-",
                "linux-base-",
                "linux-binary-",
                "linux-modules-",
            ],
        )?,
        &draft,
    )?;
    if !draft.join("lib").exists() {
        symlink("usr/lib", draft.join("lib"))?;
    }
    let image = draft.join(format!("boot/vmlinuz-{release}"));
    if !image.exists() {
        fs::create_dir_all(draft.join("boot"))?;
        fs::rename(draft.join(format!("lib/modules/{release}/vmlinuz")), image)?;
    }
    more(release, &draft)?;
    Command::new(tools::find("depmod")?)
        .arg("-b")
        .arg(&draft)
        .arg(release)
        .run()?;
    let _ = fs::remove_dir_all(folder);
    Ok(fs::rename(draft, folder)?)
}
