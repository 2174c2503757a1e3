//! Tells the host's own kubelet, container runtime and PID 1 from a process that only has the name.

use std::{collections::BTreeMap, fs};

use node_health_common::kernel::SERVICES;
use rustix::thread::CapabilitySet;
use smol_str::SmolStr;

use crate::sysfs;

/// A file of a task. It may hold any bytes, since a task chooses its name and those of its cgroups.
pub fn read(pid: u32, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// A value of a file such as `status`. The kernel escapes a line break in a task's name there.
pub fn field<'a>(file: &'a str, key: &str) -> Option<&'a str> {
    let mut values = file
        .lines()
        .filter_map(|it| it.strip_prefix(key)?.strip_prefix(':'));
    values.next().map(str::trim)
}

/// The service that this process is, if any.
pub fn service(process: u32) -> Option<SmolStr> {
    let name: SmolStr = sysfs::try_read(format!("/proc/{process}/comm"))?;
    let is_service = || SERVICES.contains(&name.as_str()) && is_hosts_own(process) == Some(true);
    (process == 1 || is_service()).then_some(name)
}

/// Whether it has what no unprivileged workload can have. `None` if it has ended.
pub fn is_hosts_own(pid: u32) -> Option<bool> {
    const WORKLOADS: [&str; 3] = ["kubepods", "slurmstepd", "/slurm/"];
    let status = read(pid, "status")?;
    let capabilities = u64::from_str_radix(field(&status, "CapEff")?, 16).ok()?;
    let has_own = |kind: &str| {
        let [its, ours] =
            [&pid.to_string(), "self"].map(|it| fs::read_link(format!("/proc/{it}/ns/{kind}")));
        its.is_ok_and(|its| ours.is_ok_and(|ours| its != ours))
    };
    let is_privileged = field(&status, "Uid")?.split('\t').all(|it| it == "0")
        && capabilities & CapabilitySet::SYS_ADMIN.bits() != 0
        && field(&status, "NSpid").is_none_or(|it| !it.contains('\t'))
        && !["user", "net"].into_iter().any(has_own);
    let is_in_workload = || {
        Some(
            read(pid, "cgroup")?
                .lines()
                .any(|line| WORKLOADS.iter().any(|it| line.contains(it))),
        )
    };
    Some(is_privileged && !is_in_workload()?)
}

/// Whether these arguments, each with its NUL, ask a service's program a question and start no service.
pub fn is_command(arguments: &[u8]) -> bool {
    const FLAGS: &str = "--version -version --help -h --validate";
    const COMMANDS: &str = "version help config status check wipe publish oci-hook";
    let text = String::from_utf8_lossy(arguments);
    let words: Vec<_> = text.trim_end_matches('\0').split('\0').skip(1).collect();
    let is_in = |list: &str, word: &str| list.split(' ').any(|it| it == word);
    // For the kubelet, `-v` has a level after it.
    words == ["-v"]
        || words
            .iter()
            .any(|it| is_in(COMMANDS, it) || is_in(FLAGS, it.split('=').next().unwrap_or(it)))
}

/// Finds the running services by their processes.
#[derive(Default)]
pub struct Scanner {
    /// Every process, and how many scans have looked at it. One may be new and yet to run its program.
    seen: BTreeMap<u32, (u8, Option<SmolStr>)>,
}

impl Scanner {
    pub fn services(&mut self) -> BTreeMap<u32, SmolStr> {
        let names = sysfs::list("/proc").into_iter().flatten();
        let look = |pid: u32| match self.seen.remove(&pid).unwrap_or_default() {
            (looks @ ..2, None) if pid != 1 => {
                let is_start =
                    |_: &_| read(pid, "cmdline").is_some_and(|it| !is_command(it.as_bytes()));
                (pid, (looks + 1, service(pid).filter(is_start)))
            }
            known => (pid, known),
        };
        self.seen = names.filter_map(|it| it.parse().ok()).map(look).collect();
        let services = self
            .seen
            .iter()
            .filter_map(|(pid, it)| Some((*pid, it.1.clone()?)));
        services.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_to_a_services_program_is_no_start() {
        let is = |line: &str| is_command(format!("{}\0\0\0", line.replace(' ', "\0")).as_bytes());
        for line in [
            "kubelet --version=raw",
            "containerd -v",
            "containerd -c /c config dump",
            "crio wipe",
        ] {
            assert!(is(line), "{line}");
        }
        for line in [
            "containerd",
            "kubelet -v 2",
            "kubelet --config /etc/config",
            "dockerd -H fd://",
        ] {
            assert!(!is(line), "{line}");
        }
    }
}
