//! Finds the reason of the last panic in pstore, or in systemd's copies of its records.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use node_health_api::text;

/// systemd moves the records to the second folder early in the boot.
const FOLDERS: [&str; 2] = ["sys/fs/pstore", "var/lib/systemd/pstore"];
const MAX_DEPTH: u8 = 3;
const MAX_ENTRIES: usize = 4096;

/// One panic is split into many records, of about 1 KiB each in EFI's variables.
const MAX_RECORDS_READ: usize = 64;
const MAX_RECORD_BYTES: u64 = 1024 * 1024;

/// The time of the newest record that tells of a panic, and its reason.
pub fn last_panic(root: &Path) -> Option<(Timestamp, String)> {
    let (mut records, mut budget) = (Vec::new(), MAX_ENTRIES);
    for folder in FOLDERS {
        list(&root.join(folder), MAX_DEPTH, &mut budget, &mut records);
    }
    records.sort_unstable();
    let mut newest = records.into_iter().rev().take(MAX_RECORDS_READ);
    newest.find_map(|(time, path)| {
        let mut bytes = Vec::new();
        File::open(path)
            .ok()?
            .take(MAX_RECORD_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        let log = String::from_utf8_lossy(&bytes);
        let (_, reason) = log.rsplit_once("Kernel panic - not syncing: ")?;
        Some((time, text::clean(reason.lines().next()?, 160)))
    })
}

fn list(folder: &Path, depth: u8, budget: &mut usize, records: &mut Vec<(Timestamp, PathBuf)>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (Ok(file), 1..) = (entry.metadata(), *budget) else {
            return;
        };
        *budget -= 1;
        if file.is_dir() && depth > 1 {
            list(&entry.path(), depth - 1, budget, records);
        } else if file.is_file() && entry.file_name().as_encoded_bytes().starts_with(b"dmesg") {
            let time = file.modified().ok().and_then(|it| it.try_into().ok());
            records.extend(time.map(|time| (time, entry.path())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oops_is_no_panic_and_systemds_copy_is_found() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("var/lib/systemd/pstore/1767225600/001");
        fs::create_dir_all(&folder).unwrap();
        fs::write(
            folder.join("dmesg-efi-1"),
            "Oops#1 Part1\n<4>[ 9.1] Oops: 0002 [#1]\n",
        )
        .unwrap();
        assert_eq!(last_panic(root.path()), None);
        let log =
            b"Panic#2 Part1\n\xff<0>[ 9.2] Kernel panic - not syncing: Fatal\x1b exception\n<4>x";
        fs::write(folder.join("dmesg.txt"), log).unwrap();
        assert_eq!(last_panic(root.path()).unwrap().1, "Fatal? exception");
    }
}
