//! Gets the programs that the tests need. What is already on `PATH` is used as it is.

use std::fs::File;

use anyhow::{Context, Result, bail};

use crate::{
    kernels::{self, HEADERS},
    packages::{Archive, apt_install, conda_install, install_lock},
    tools::{self, Platform},
};

/// A file that shows a need is met, and the packages that meet it.
type Need = (&'static str, &'static str);

const LLDPD_LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu/libnetsnmpmibs.so.40";

/// Installed with apt. None starts a service.
const INSTALLED: &[Need] = &[
    ("busybox", "busybox-static"),
    ("curl", "curl"),
    ("dmsetup", "dmsetup"),
    ("ethtool", "ethtool"),
    // Debian 12's kernel headers name this compiler, and their objtool needs libelf.
    ("gcc-12", "gcc-12"),
    ("/usr/lib/x86_64-linux-gnu/libelf.so.1", "libelf1"),
    ("ip", "iproute2"),
    ("iptables", "iptables"),
    ("jq", "jq"),
    (
        LLDPD_LIBRARIES,
        "libsnmp40 libevent-2.1-7 libbsd0 libcap2 libreadline8 libxml2",
    ),
    ("make", "make"),
    ("mkfs.ext4", "e2fsprogs"),
    ("mkfs.xfs", "xfsprogs"),
    ("modprobe", "kmod"),
    ("nft", "nftables"),
    ("openssl", "openssl"),
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("setpriv", "util-linux"),
    ("systemd-analyze", "systemd"),
    ("xz", "xz-utils"),
    ("/usr/lib/cni/bridge", "containernetworking-plugins"),
];

/// Unpacked into the cache, since installing them would start services.
const UNPACKED: &[Need] = &[
    ("containerd", "containerd"),
    ("lldpd", "lldpd"),
    ("runc", "runc"),
    ("prometheus", "prometheus"),
    ("promtool", "prometheus"),
    ("prometheus-node-exporter", "prometheus-node-exporter"),
    (
        "slurmctld-wlm",
        "slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 libmunge2",
    ),
];

const CONDA: &[Need] = &[
    ("etcd", "etcd"),
    ("grpcurl", "grpcurl"),
    ("helm", "kubernetes-helm"),
    ("kube-apiserver", "kubernetes-server=1.34"),
    ("kubectl", "kubernetes-client=1.34"),
    ("kubelet", "kubernetes-node=1.34"),
    ("kube-scheduler", "kubernetes-server=1.34"),
    ("kube-controller-manager", "kubernetes-server=1.34"),
];

/// Older releases send `localhost` as a Unix socket's authority, and would pass the test unaided.
/// It has an environment of its own, since any `python` on `PATH` would be found before it.
const GRPCIO: Need = ("grpcio/bin/python", "python grpcio>=1.57");

/// What the demo needs of those.
pub const DEMO: &[&str] = &[
    "ip",
    "openssl",
    "/usr/lib/cni/bridge",
    "etcd",
    "grpcurl",
    "kube-apiserver",
    "kubectl",
    "lldpd",
    LLDPD_LIBRARIES,
];

pub fn for_tests() -> Result<()> {
    Plan::for_tests(false)?.carry_out()
}

/// Also what the guests of another architecture need.
pub fn for_all_platforms() -> Result<()> {
    for_tests()?;
    let _lock = install_lock()?;
    if tools::find("qemu-system-aarch64").is_err() {
        apt_install(&["qemu-system-arm"])?;
    }
    tools::PLATFORMS
        .iter()
        .filter(|it| !it.folder().exists())
        .try_for_each(get_platform)
}

fn get_platform(platform: &Platform) -> Result<()> {
    let Platform {
        suite,
        series,
        arch,
    } = platform;
    kernels::unpack_platform(platform)
        .with_context(|| format!("cannot get Linux {series} for {arch} from Debian {suite}"))
}

pub fn only(programs: &[&str]) -> Result<()> {
    Plan::new(|program| programs.contains(&program), &[])?.carry_out()
}

/// The packages that are missing. Making a plan lists them, or fails if there is no way to get them.
pub struct Plan {
    installed: Vec<&'static str>,
    unpacked: Vec<&'static str>,
    conda: Vec<&'static str>,
    grpcio: Vec<&'static str>,
    kernels: Vec<&'static str>,
    platforms: Vec<&'static Platform>,
    _lock: File,
}

impl Plan {
    /// Everything. Debian's kernels are left out for a user who brings one.
    pub fn for_tests(own_kernel: bool) -> Result<Self> {
        Self::new(|_| true, if own_kernel { &[] } else { &tools::KERNELS })
    }

    fn new(wanted: impl Fn(&str) -> bool, kernels: &[&'static str]) -> Result<Self> {
        let lock = install_lock()?;
        let missing = |needs: &[Need]| {
            let mut packages: Vec<_> = needs
                .iter()
                .filter(|(program, _)| wanted(program) && tools::find(program).is_err())
                .flat_map(|(_, packages)| packages.split(' '))
                .collect();
            packages.sort_unstable();
            packages.dedup();
            packages
        };
        let absent = |series: &&str| !tools::kernel_folder(series).join(HEADERS).is_dir();
        let is_missing = |it: &&Platform| {
            !kernels.is_empty()
                && it.is_native()
                && !kernels.contains(&it.series)
                && !it.folder().exists()
        };
        let lacks_grpcio = wanted(GRPCIO.0) && !tools::cache().join(GRPCIO.0).is_file();
        let plan = Self {
            installed: missing(INSTALLED),
            unpacked: missing(UNPACKED),
            conda: missing(CONDA),
            grpcio: GRPCIO.1.split(' ').filter(|_| lacks_grpcio).collect(),
            kernels: kernels.iter().copied().filter(absent).collect(),
            platforms: tools::PLATFORMS.iter().filter(is_missing).collect(),
            _lock: lock,
        };
        plan.announce()?;
        Ok(plan)
    }

    fn describe(&self) -> String {
        let platforms: Vec<_> = self.platforms.iter().map(|it| it.series).collect();
        [
            ("Debian packages, to install", &self.installed),
            ("Debian packages, only to unpack", &self.unpacked),
            ("Debian's kernels, only to unpack", &self.kernels),
            ("Kernels of its other releases, only to unpack", &platforms),
            ("conda-forge packages", &self.conda),
            ("conda-forge packages, for a Python client", &self.grpcio),
        ]
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(kind, names)| format!("  {kind}: {}\n", names.join(" ")))
        .collect()
    }

    fn announce(&self) -> Result<()> {
        let missing = self.describe();
        if missing.is_empty() {
            return Ok(());
        }
        let debian = [&self.installed, &self.unpacked, &self.kernels];
        for (installer, needed) in [
            ("apt-get", debian.iter().any(|names| !names.is_empty())),
            (
                "micromamba",
                !self.conda.is_empty() || !self.grpcio.is_empty(),
            ),
        ] {
            if needed && tools::find(installer).is_err() {
                bail!(
                    "these are missing, and there is no {installer} to get them with:\n{missing}\
                     Install {installer}, or put their programs on PATH. \
                     `cargo xtask test --kernel PATH` needs no kernel of Debian's."
                );
            }
        }
        eprintln!(
            "Getting what is missing. All but what apt installs goes into {}.\n{missing}",
            tools::cache().display()
        );
        Ok(())
    }

    pub fn carry_out(self) -> Result<()> {
        let cache = tools::cache();
        if !self.installed.is_empty() {
            apt_install(&self.installed)?;
        }
        if !self.unpacked.is_empty() {
            Archive::of_this_machine().unpack(&self.unpacked, &cache.join("debian"))?;
        }
        if !self.conda.is_empty() {
            conda_install(&cache.join("conda"), &self.conda)?;
        }
        if !self.grpcio.is_empty() {
            conda_install(&cache.join("grpcio"), &self.grpcio)?;
        }
        for series in &self.kernels {
            kernels::unpack_with_headers(series).with_context(|| {
                format!("cannot get Debian 12's Linux {series}; `--kernel PATH` uses another")
            })?;
        }
        self.platforms.iter().try_for_each(|it| get_platform(it))
    }
}
