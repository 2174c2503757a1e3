//! Reads the layout: each filesystem on a block device, with its mounts and its disks.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::Timestamp;
use node_health_api::text;
use node_health_core::signals::storage::{Filesystem, Layout};
use smol_str::SmolStr;

use super::{blocks, system::SystemFolders};
use crate::{
    sensors::support::mounts::{self, Mount},
    sysfs,
};

/// System filesystems are never left out.
const MAX_FILESYSTEMS: usize = 2048;
const MAX_MOUNTS_NAMED: usize = 3;
const MAX_PATH_BYTES: usize = 160;

pub struct Reader {
    sys: PathBuf,
    mountinfo: PathBuf,
    root: PathBuf,
    system: SystemFolders,
    /// By `MAJOR:MINOR`. A filesystem stays mounted when its device goes, and sysfs then forgets it.
    names: BTreeMap<SmolStr, SmolStr>,
    last: Arc<Layout>,
}

impl Reader {
    pub fn new(sys: &Path, mountinfo: &Path, root: &Path) -> Self {
        Self {
            sys: sys.into(),
            mountinfo: mountinfo.into(),
            root: root.into(),
            system: SystemFolders::new(root),
            names: BTreeMap::new(),
            last: Arc::default(),
        }
    }

    pub fn read(&mut self) -> Arc<Layout> {
        let mounts =
            sysfs::found(&self.mountinfo, mounts::read(&self.mountinfo)).unwrap_or_default();
        let system = self.system.mounts(&mounts);
        let mut by_device = BTreeMap::<_, Vec<&Mount>>::new();
        for mount in &mounts {
            by_device.entry(&mount.device).or_default().push(mount);
        }
        let mut layout = Layout {
            disks: blocks::disks(&self.sys, &self.last.disks),
            ..Layout::default()
        };
        let mut names = BTreeMap::new();
        for (device, mut own) in by_device {
            let is_system = |mount: &Mount| system.iter().any(|it| it.id == mount.id);
            own.sort_by_key(|it| (!is_system(it), it.is_of_pod(), it.point.as_os_str().len()));
            let (first, has_room) = (own[0], layout.filesystems.len() < MAX_FILESYSTEMS);
            if let Some(name) = self.name(first).filter(|_| has_room || is_system(first)) {
                // Pods come and go, and a message that named their mounts would change with them.
                own.retain(|it| it.id == first.id || !it.is_of_pod());
                let filesystem = self.filesystem(&name, &own, is_system(first), &layout);
                layout.filesystems.insert(name.clone(), filesystem);
                names.insert(device.clone(), name);
            }
        }
        layout.is_cut = mounts.len() >= mounts::MAX_MOUNTS
            || layout.disks.len() >= blocks::MAX_DISKS
            || layout.filesystems.len() >= MAX_FILESYSTEMS;
        (self.names, self.last) = (names, Arc::new(layout));
        Arc::clone(&self.last)
    }

    /// The kernel's name for its block device. Btrfs has a number of its own, and only names that.
    fn name(&self, mount: &Mount) -> Option<SmolStr> {
        let source = mount.source.strip_prefix("/dev/");
        if mount.device.starts_with("0:") {
            let source = source.filter(|_| mount.kind == "btrfs")?;
            return blocks::name_of(&self.sys, source).map(Into::into);
        }
        let name = sysfs::link_name(self.sys.join("dev/block").join(&*mount.device));
        let known = || self.names.get(&mount.device).cloned();
        name.map(Into::into)
            .or_else(known)
            .or(source.map(Into::into))
    }

    fn filesystem(
        &self,
        name: &str,
        mounts: &[&Mount],
        is_system: bool,
        layout: &Layout,
    ) -> Filesystem {
        let Mount { kind, point, .. } = mounts[0];
        // The ext4 driver serves its forerunners too.
        let kind = if kind.starts_with("ext") {
            "ext4"
        } else {
            kind.as_str()
        };
        let folder = self.sys.join("fs").join(kind).join(name);
        let number = |file| (kind == "ext4").then(|| sysfs::read::<u64>(folder.join(file)))?;
        let errors = number("errors_count").unwrap_or(0);
        let last_error = (errors > 0).then(|| number("last_error_time")).flatten();
        // The root of a mount is always in memory, so this reads no disk.
        let refuses_stat = || {
            let root = self.root.join(point.strip_prefix("/").unwrap_or(point));
            fs::metadata(root).is_err_and(|it| it.raw_os_error() == Some(libc::EIO))
        };
        let mut points: Vec<SmolStr> = Vec::new();
        for mount in mounts.iter().take(MAX_MOUNTS_NAMED) {
            points.push(text::clean(&mount.point.to_string_lossy(), MAX_PATH_BYTES).into());
        }
        points.dedup();
        Filesystem {
            instance: blocks::instance(&folder).unwrap_or(0),
            kind: text::clean(kind, 32).into(),
            mounts: points,
            is_system,
            disks: blocks::under(&self.sys, name, &layout.disks),
            is_read_only: mounts[0].is_read_only,
            is_shut_down: is_system && kind == "xfs" && refuses_stat(),
            errors,
            last_error: last_error.and_then(|it| Timestamp::from_second(it.try_into().ok()?).ok()),
        }
    }
}
