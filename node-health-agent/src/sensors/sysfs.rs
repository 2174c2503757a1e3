//! Small readers of sysfs. Any of them may block, so call them through `Port::blocking`.

use std::{fs, path::Path, str::FromStr};

use node_health_core::text;

/// An attribute's value. `None` if it is absent, unreadable just now, or not a `T`.
pub fn read<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text::from_kernel(fs::read(path).ok()?.trim_ascii())
        .parse()
        .ok()
}

/// The last part of a link's target, such as the name behind `driver`.
pub fn link_name(path: impl AsRef<Path>) -> Option<String> {
    Some(text::from_kernel(
        fs::read_link(path).ok()?.file_name()?.as_encoded_bytes(),
    ))
}

/// The names in a folder, sorted. `None` if there is no such folder.
pub fn list(path: impl AsRef<Path>) -> Option<Vec<String>> {
    let entries = fs::read_dir(path).ok()?.flatten();
    let mut names: Vec<_> = entries
        .map(|entry| text::from_kernel(entry.file_name().as_encoded_bytes()))
        .collect();
    names.sort();
    Some(names)
}
