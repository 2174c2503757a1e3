//! Reads a process's table of mounts.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
};

use smol_str::SmolStr;

/// Several times what a node with its most pods has.
pub const MAX_MOUNTS: usize = 32_768;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u32,
    /// As `MAJOR:MINOR`.
    pub device: SmolStr,
    pub point: PathBuf,
    /// Such as `ext4`.
    pub kind: SmolStr,
    pub source: SmolStr,
    /// Of the filesystem, and not only of this mount.
    pub is_read_only: bool,
    /// An overlay's writable folder.
    pub upper: Option<String>,
}

impl Mount {
    /// Whether a server or a program must answer for it, which the node does not control.
    pub fn is_remote(&self) -> bool {
        const KINDS: [&str; 11] = [
            "fuse", "nfs", "cifs", "smb", "ceph", "lustre", "9p", "virtiofs", "gpfs", "beegfs",
            "wekafs",
        ];
        let is_the_hosts =
            ["fusectl", "nfsd", "fuse.lxcfs", "fuse.snapfuse"].contains(&self.kind.as_str());
        !is_the_hosts && KINDS.iter().any(|it| self.kind.starts_with(it))
    }

    /// Whether the kubelet or a CSI driver has made it for a pod.
    pub fn is_of_pod(&self) -> bool {
        let marks = [
            "/volumes/kubernetes.io~",
            "/volume-subpaths/",
            "/plugins/kubernetes.io/",
        ];
        let point = self.point.to_string_lossy();
        marks.iter().any(|mark| point.contains(mark))
    }
}

/// In the kernel's order, where a mount comes after those that it hides.
pub fn read(mountinfo: &Path) -> io::Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    for line in BufReader::new(File::open(mountinfo)?)
        .split(b'\n')
        .take(MAX_MOUNTS)
    {
        mounts.extend(parse(&String::from_utf8_lossy(&line?)));
    }
    Ok(mounts)
}

/// From `ID PARENT DEVICE ROOT POINT OPTIONS [TAGS...] - KIND SOURCE OPTIONS`.
pub fn parse(line: &str) -> Option<Mount> {
    let (own, filesystem) = line.split_once(" - ")?;
    let (mut own, mut filesystem) = (own.split(' '), filesystem.split(' '));
    let (id, device, point) = (own.next()?, own.nth(1)?, own.nth(1)?);
    let (kind, source) = (filesystem.next()?, filesystem.next()?);
    let mut options = filesystem.next()?.split(',');
    Some(Mount {
        id: id.parse().ok()?,
        device: device.into(),
        point: unescape(point).into(),
        kind: kind.into(),
        source: source.into(),
        is_read_only: options.next() == Some("ro"),
        upper: options
            .find_map(|it| it.strip_prefix("upperdir="))
            .map(unescape),
    })
}

fn unescape(path: &str) -> String {
    let escapes = [
        (r"\040", " "),
        (r"\011", "\t"),
        (r"\012", "\n"),
        (r"\134", r"\"),
    ];
    match path.contains('\\') {
        true => escapes
            .iter()
            .fold(path.into(), |it, (from, to)| it.replace(from, to)),
        false => path.into(),
    }
}

/// The mount that a path is on. The path must have no symbolic link.
pub fn holding<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    let above = mounts.iter().filter(|it| path.starts_with(&it.point));
    above.max_by_key(|it| it.point.as_os_str().len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sensors::support::fixture::mutations;

    const LINE: &str =
        r"36 35 8:1 /a /mnt/a\040-\040b rw,noatime shared:1 - ext4 /dev/sda1 ro,errors=remount-ro";

    #[test]
    fn a_mount_point_cannot_imitate_the_other_fields() {
        let mount = parse(LINE).unwrap();
        assert_eq!(mount.point, Path::new("/mnt/a - b"));
        assert_eq!(
            (&*mount.device, &*mount.kind, mount.is_read_only),
            ("8:1", "ext4", true)
        );
        for bytes in mutations(LINE.as_bytes()) {
            assert!(
                parse(&String::from_utf8_lossy(&bytes)).is_none_or(|it| !it.kind.contains(' '))
            );
        }
    }

    #[test]
    fn a_path_is_on_the_last_of_the_deepest_mounts_above_it() {
        let mounts = ["/", "/var", "/var", "/var/li"].iter().zip(1..);
        let mounts = mounts.map(|(point, id)| parse(&format!("{id} 0 0:1 / {point} rw - a b rw")));
        let mounts: Vec<_> = mounts.flatten().collect();
        assert_eq!(holding(&mounts, Path::new("/var/lib")).unwrap().id, 3);
    }
}
