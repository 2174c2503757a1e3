//! Reads the kernel's reports of its own faults from its log.
//!
//! A process can have its name, of up to 15 bytes, logged at the start or the end of a line. So each
//! form is matched from the start, and by more than those bytes.

use node_health_api::text;
use smol_str::SmolStr;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Report {
    Lockup(Lockup),
    /// The first lines of an oops. The last of them has its number in this boot.
    Oops {
        what: SmolStr,
        number: Option<u64>,
    },
    /// The function that an oops, a warning or a lockup was in.
    Place(SmolStr),
    /// A `WARN`, or a check of the kernel's that it goes on from.
    Warning,
    /// The victim's name.
    NodeOutOfMemory(SmolStr),
    CgroupOutOfMemory,
    /// Of any network namespace, so only the counters can tell whether it is the node's.
    TableOverflow,
    /// The interface's name.
    NetdevWaiting(SmolStr),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Lockup {
    Soft {
        cpu: u32,
        seconds: u32,
        task: SmolStr,
    },
    Hard {
        cpu: u32,
    },
    Rcu,
}

const MAX_TEXT_BYTES: usize = 96;

impl Report {
    pub fn parse(line: &str) -> Option<Self> {
        let forms = [lockup, oops, place, out_of_memory, netdev, other];
        forms.into_iter().find_map(|form| form(line))
    }
}

fn short(words: &str) -> SmolStr {
    text::clean(words, MAX_TEXT_BYTES).into()
}

fn starts_with_any(line: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| line.starts_with(start))
}

fn lockup(line: &str) -> Option<Report> {
    let prefixes = ["watchdog: ", "NMI watchdog: ", "rcu: "];
    let rest = prefixes.iter().find_map(|it| line.strip_prefix(it));
    let line = rest.unwrap_or(line);
    let lockup = if let Some(rest) = line.strip_prefix("BUG: soft lockup - CPU#") {
        let (cpu, rest) = rest.split_once(" stuck for ")?;
        let (seconds, task) = rest.split_once("s! [")?;
        Lockup::Soft {
            cpu: cpu.parse().ok()?,
            seconds: seconds.parse().ok()?,
            task: short(task.rsplit_once(':')?.0),
        }
    } else if let Some(rest) = line.strip_prefix("INFO: rcu_") {
        // An expedited grace period may time out after milliseconds, so its stall is no lockup.
        let (_, what) = rest.split_once(' ')?;
        let stalls = [
            "self-detected stall on CPU",
            "detected stalls on CPUs/tasks",
        ];
        starts_with_any(what, &stalls).then_some(Lockup::Rcu)?
    } else {
        // Later kernels put the CPU before these words too.
        let numbered = line.strip_prefix("CPU").and_then(|it| it.split_once(": "));
        let line = numbered.map_or(line, |(_, rest)| rest);
        let cpu = line.strip_prefix("Watchdog detected hard LOCKUP on cpu ")?;
        Lockup::Hard {
            cpu: cpu.trim().parse().ok()?,
        }
    };
    Some(Report::Lockup(lockup))
}

fn oops(line: &str) -> Option<Report> {
    const HEADLINES: [&str; 3] = [
        "BUG: kernel NULL pointer dereference",
        "BUG: unable to handle ",
        "Unable to handle kernel ",
    ];
    if starts_with_any(line, &HEADLINES) {
        let what = line.trim_start_matches("BUG: ");
        let ends = [", address", " for address", " at "];
        let end = ends.iter().filter_map(|it| what.find(it)).min();
        let (what, number) = (short(&what[..end.unwrap_or(what.len())]), None);
        return Some(Report::Oops { what, number });
    }
    if let Some(place) = line.strip_prefix("kernel BUG at ") {
        let (file, number) = place.strip_suffix('!')?.rsplit_once(':')?;
        let is_source = number.parse::<u32>().is_ok() && !file.contains(' ');
        let (what, number) = (short(line.trim_end_matches('!')), None);
        return is_source.then_some(Report::Oops { what, number });
    }
    numbered_oops(line)
}

/// As in `Oops: 0002 [#1] PREEMPT SMP`, or `invalid opcode: 0000 [#2] SMP` before Linux 6.10.
fn numbered_oops(line: &str) -> Option<Report> {
    const STARTS: [&str; 10] = [
        "Oops: ",
        "Internal error: ",
        "general protection fault",
        "invalid opcode: ",
        "divide error: ",
        "stack segment: ",
        "stack guard page: ",
        "double fault: ",
        "int3: ",
        "Bad pagetable: ",
    ];
    let (head, rest) = starts_with_any(line, &STARTS).then(|| line.split_once(" [#"))??;
    let (number, options) = rest.split_once(']')?;
    let (what, _code) = head.rsplit_once(": ")?;
    let is_option = |c: char| c.is_ascii_uppercase() || " _".contains(c);
    let what = what.trim_start_matches("Oops: ").split(',').next()?;
    options.chars().all(is_option).then_some(Report::Oops {
        what: short(what),
        number: Some(number.parse().ok()?),
    })
}

/// From `RIP: 0010:FUNCTION+0x1/0x20 [MODULE]`, or arm64's `pc : FUNCTION+0x1/0x20 [MODULE]`.
fn place(line: &str) -> Option<Report> {
    let rest = line.strip_prefix("RIP: 0010:");
    let (function, rest) = rest.or(line.strip_prefix("pc : "))?.split_once("+0x")?;
    let module = rest.split_once(' ').map_or("", |(_, module)| module);
    Some(Report::Place(short(format!("{function} {module}").trim())))
}

fn out_of_memory(line: &str) -> Option<Report> {
    let starts = [
        "Out of memory: Killed process ",
        "Out of memory (oom_kill_allocating_task): Killed process ",
    ];
    let rest = starts.iter().find_map(|start| line.strip_prefix(start))?;
    let (name, _) = rest.split_once(" (")?.1.rsplit_once(") total-vm:")?;
    Some(Report::NodeOutOfMemory(short(name)))
}

fn netdev(line: &str) -> Option<Report> {
    let rest = line.strip_prefix("unregister_netdevice: waiting for ")?;
    let (name, _) = rest.split_once(" to become free")?;
    Some(Report::NetdevWaiting(short(name)))
}

fn other(line: &str) -> Option<Report> {
    const OVERFLOWS: [&str; 5] = [
        "nf_conntrack: nf_conntrack: table full",
        "nf_conntrack: table full",
        "neighbour: arp_cache: neighbor table overflow",
        "neighbour: ndisc_cache: neighbor table overflow",
        "VFS: file-max limit ",
    ];
    const CHECKS: [&str; 3] = [
        "BUG: Bad page state",
        "BUG: Bad page map",
        "BUG: scheduling while atomic",
    ];
    // The second form is that of Linux 6.19 and later.
    let is_warn = line.starts_with("WARNING: CPU: ") && line.contains(" PID: ")
        || line.starts_with("WARNING: ") && line.contains(", CPU#");
    if is_warn || starts_with_any(line, &CHECKS) {
        Some(Report::Warning)
    } else if line.starts_with("Memory cgroup out of memory: Killed process ") {
        Some(Report::CgroupOutOfMemory)
    } else {
        starts_with_any(line, &OVERFLOWS).then_some(Report::TableOverflow)
    }
}
