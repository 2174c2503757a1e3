//! Which mounts the node cannot do without: those of `/`, the kubelet and the container runtime.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, ResolveFlags, open, openat2},
    io::Errno,
};

use crate::sensors::support::mounts::{self, Mount};

const USUAL_FOLDERS: [&str; 4] = [
    "/var/lib/kubelet",
    "/var/lib/containerd",
    "/var/lib/containers/storage",
    "/var/lib/docker",
];

/// Where each usual folder leads, since it is often a link to a larger disk.
pub struct SystemFolders {
    root: PathBuf,
    resolved: BTreeMap<&'static str, PathBuf>,
}

impl SystemFolders {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            resolved: BTreeMap::new(),
        }
    }

    pub fn mounts<'a>(&mut self, mounts: &'a [Mount]) -> Vec<&'a Mount> {
        for folder in USUAL_FOLDERS {
            // After the first time, a lookup must not wait for a disk that may have failed.
            let flags = match self.resolved.contains_key(folder) {
                true => ResolveFlags::IN_ROOT | ResolveFlags::CACHED,
                false => ResolveFlags::IN_ROOT,
            };
            let known = self.resolved.entry(folder).or_insert(folder.into());
            match resolve(&self.root, folder, flags) {
                Ok(path) => *known = path,
                Err(Errno::NOENT) => *known = folder.into(),
                Err(_) => {}
            }
        }
        let mut folders: BTreeSet<_> = self.resolved.values().map(PathBuf::as_path).collect();
        folders.extend(
            mounts
                .iter()
                .filter_map(folder_in_use)
                .chain([Path::new("/")]),
        );
        folders
            .into_iter()
            .filter_map(|it| mounts::holding(mounts, it))
            .collect()
    }
}

fn resolve(root: &Path, folder: &str, flags: ResolveFlags) -> Result<PathBuf, Errno> {
    let mode = OFlags::PATH | OFlags::CLOEXEC;
    let found = openat2(
        open(root, mode, Mode::empty())?,
        folder,
        mode,
        Mode::empty(),
        flags,
    )?;
    fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd())).map_err(|_| Errno::IO)
}

/// The kubelet's or the runtime's folder, wherever it is, as a pod's mount shows it.
fn folder_in_use(mount: &Mount) -> Option<&Path> {
    let of_kubelet = || {
        let (folder, rest) = mount.point.to_str()?.split_once("/pods/")?;
        rest.split_once('/')?
            .1
            .starts_with("volumes/kubernetes.io~")
            .then_some(folder)
    };
    let of_runtime = || {
        let (upper, point) = (mount.upper.as_deref()?, mount.point.to_str()?);
        let is_of_task = point.contains("/io.containerd.runtime.");
        upper
            .split_once("/snapshots/")
            .filter(|_| is_of_task)
            .map(|it| it.0)
    };
    of_kubelet().or_else(of_runtime).map(Path::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_in_other_places_are_found_by_the_pods_mounts_and_a_volume_is_none() {
        let table = "\
            1 0 8:1 / / rw - ext4 /dev/sda1 rw
            2 1 8:17 / /data rw - xfs /dev/sdb1 rw
            3 1 8:33 / /fast rw - xfs /dev/sdc1 rw
            4 1 8:49 / /scratch rw - xfs /dev/sdd1 rw
            5 2 0:60 / /data/k/pods/0a1b/volumes/kubernetes.io~projected/token rw - tmpfs tmpfs rw
            6 2 8:64 / /data/k/pods/0a1b/volumes/kubernetes.io~csi/pvc-1/mount rw - ext4 /dev/sde rw
            7 1 0:61 / /run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io/9f/rootfs rw - overlay overlay rw,lowerdir=/x,upperdir=/fast/io.containerd.snapshotter.v1.overlayfs/snapshots/9/fs
            8 1 0:62 / /mnt/job rw - overlay overlay rw,upperdir=/scratch/snapshots/1";
        let mounts: Vec<_> = table
            .lines()
            .filter_map(|it| mounts::parse(it.trim()))
            .collect();
        let root = tempfile::tempdir().unwrap();
        let system = SystemFolders::new(root.path()).mounts(&mounts);
        assert_eq!(
            BTreeSet::from_iter(system.iter().map(|it| it.id)),
            [1, 2, 3].into()
        );
    }
}
