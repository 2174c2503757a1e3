//! Small readers of sysfs. Any of them may block, so call them through `Port::blocking`.
//!
//! Devices come and go under a reader, so a failed read means "absent". One that fails for our own
//! lack of descriptors or memory does not: it spoils the whole reading, and [`checked`] says so.

use std::{cell::Cell, fs, io, path::Path, str::FromStr};

use node_health_core::text;

thread_local! {
    static SHORTAGE: Cell<Option<io::Error>> = const { Cell::new(None) };
}

/// What `reading` returns, unless one of its reads met a shortage.
pub fn checked<T>(reading: impl FnOnce() -> T) -> io::Result<T> {
    SHORTAGE.take();
    let result = reading();
    SHORTAGE.take().map_or(Ok(result), Err)
}

/// Use it in place of `ok()` for any access to sysfs.
pub fn found<T>(result: io::Result<T>) -> Option<T> {
    let note = |error: io::Error| {
        if let Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) = error.raw_os_error() {
            SHORTAGE.set(Some(error));
        }
    };
    result.map_err(note).ok()
}

/// An attribute's value. `None` if it is absent, unreadable just now, or not a `T`.
pub fn read<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text::from_kernel(found(fs::read(path))?.trim_ascii())
        .parse()
        .ok()
}

/// The last part of a link's target, such as the name behind `driver`.
pub fn link_name(path: impl AsRef<Path>) -> Option<String> {
    Some(text::from_kernel(
        found(fs::read_link(path))?.file_name()?.as_encoded_bytes(),
    ))
}

/// The names in a folder, sorted. `None` if there is no such folder.
pub fn list(path: impl AsRef<Path>) -> Option<Vec<String>> {
    let entries = found(fs::read_dir(path))?.filter_map(found);
    let mut names: Vec<_> = entries
        .map(|entry| text::from_kernel(entry.file_name().as_encoded_bytes()))
        .collect();
    names.sort();
    Some(names)
}
