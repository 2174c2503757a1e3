//! Makes rules of node-problem-detector's, and notes what it leaves out.

use node_health_api::{Severity, text};
use node_health_core::{
    model::MAX_MESSAGE_BYTES,
    signals::site::{MAX_RULES, Rule},
};
use serde_json::json;

use super::monitor::{Monitor, Problem};

/// A word of a pattern, in lower case, and the alert that covers such lines.
const BUILT_IN: [(&str, &str); 19] = [
    ("xid", "GpuFault"),
    ("fallen off the bus", "GpuFault"),
    ("rminitadapter", "GpuFault"),
    ("gpu reset", "GpuFault"),
    ("pcie bus error", "PCIeFatalError and the other AER alerts"),
    ("aer:", "PCIeFatalError and the other AER alerts"),
    ("netdev watchdog", "TransmitHang"),
    ("killed process", "NodeOutOfMemory"),
    ("blocked for more than", "TaskHung"),
    ("unregister_netdevice", "NetdevStuck"),
    ("null pointer dereference", "KernelOops"),
    ("divide error", "KernelOops"),
    ("soft lockup", "KernelLockup"),
    ("ext4-fs error", "FilesystemFailed"),
    ("remounting filesystem read-only", "FilesystemFailed"),
    ("shutting down filesystem", "FilesystemFailed"),
    ("buffer i/o error", "DiskErrors"),
    ("memory read error", "MemoryErrors"),
    ("event severity", "MachineCheck and the alerts of memory"),
];

/// The reasons of stock checks that do not read the kernel log, and the alert that covers each.
const BUILT_IN_CHECKS: [(&str, &str); 8] = [
    ("FrequentKubeletRestart", "ServiceRestarting"),
    ("FrequentContainerdRestart", "ServiceRestarting"),
    ("FrequentDockerRestart", "ServiceRestarting"),
    ("ConntrackFull", "KernelTableFull"),
    ("NTPIsDown", "ClockUnsynchronized"),
    ("UnregisterNetDevice", "NetdevStuck"),
    ("KernelOops", "KernelOops"),
    ("VMcore", "UncleanReboot"),
];

const BY_SCRIPT: &str =
    "run it from a timer, and have it call `node-health alert raise ID --for 10m`";

#[derive(Default)]
pub struct Converter {
    /// Each with the monitor and the reason that it came from.
    drafts: Vec<(String, Rule)>,
    notes: Vec<String>,
}

impl Converter {
    pub fn add(&mut self, file: &str, monitor: &Monitor) {
        let place = [file, &monitor.source].join(": ");
        let place = place.trim_end_matches(": ");
        if let Some(why) = &monitor.unreadable {
            return self.notes.push(format!("{place}: cannot convert a monitor that is not valid JSON ({why}); for a chart, import the output of `helm template`"));
        }
        if monitor.plugin.is_empty() {
            return self.notes.push(format!("{place}: cannot convert system statistics; use the node exporter, and a `metric` rule for any limit"));
        }
        if monitor.reads_kernel_log() && !monitor.skiplist.is_empty() {
            self.notes.push(format!(
                "{place}: cannot convert skipList; narrow the patterns in its place"
            ));
        }
        for problem in &monitor.rules {
            let name = format!("{place}: {}", problem.reason);
            match self.convert(monitor, problem, &name) {
                Ok(Some(rule)) => self.drafts.push((name, rule)),
                Ok(None) => {}
                Err(why) => {
                    let check = BUILT_IN_CHECKS.iter().find(|it| it.0 == problem.reason);
                    self.notes.push(match check.filter(|_| !monitor.reads_kernel_log()) {
                        Some((_, alert)) => format!("{name}: much the same is built in as {alert}. Else, cannot convert {why}"),
                        None => format!("{name}: cannot convert {why}"),
                    });
                }
            }
        }
    }

    fn convert(
        &mut self,
        monitor: &Monitor,
        problem: &Problem,
        name: &str,
    ) -> Result<Option<Rule>, String> {
        if monitor.plugin == "custom" {
            return Err(format!(
                "the program {}; {BY_SCRIPT}. For a limit on a metric, write a `metric` rule",
                problem.path
            ));
        } else if !monitor.reads_kernel_log() {
            return Err(format!(
                "a rule for another log than the kernel's; write a script that searches that log, {BY_SCRIPT}"
            ));
        } else if problem.pattern.contains('\n')
            || problem.pattern.replace(r"\\", "").contains(r"\n")
        {
            return Err(
                "a pattern of several lines; write a rule for the one line that tells most".into(),
            );
        }
        // node-problem-detector takes any other word for `permanent`.
        let mut is_critical = problem.kind != "temporary";
        let condition = &problem.condition;
        if is_critical && monitor.conditions.iter().all(|it| it.name != *condition) {
            self.notes.push(format!("{name}: converted to a warning, since its monitor does not declare the condition {condition:?} and so never set it"));
            is_critical = false;
        }
        let pattern = problem.pattern.to_lowercase();
        match BUILT_IN.iter().find(|(word, _)| pattern.contains(word)) {
            Some((_, alert)) if is_critical => self.notes.push(format!("{name}: built in as {alert}, which tells the node's faults from a workload's; remove the rule once nothing reads {condition}")),
            Some((_, alert)) => {
                self.notes.push(format!("{name}: built in as {alert}, so it is left out"));
                return Ok(None);
            }
            None => {}
        }
        let id: String = problem
            .reason
            .chars()
            .filter(|c| text::is_name_character(*c))
            .collect();
        let mut rule = json!({"id": id, "kernelLog": to_the_end(&problem.pattern)});
        if is_critical {
            (rule["severity"], rule["condition"]) = (json!("critical"), json!(condition));
        }
        if !problem.message.is_empty() {
            rule["message"] = text::clean(&problem.message, MAX_MESSAGE_BYTES).into();
        }
        serde_json::from_value(rule)
            .map(Some)
            .map_err(|why| format!("its pattern, which {why}; shorten it"))
    }

    /// The rules, which are valid as a config, and the notes.
    pub fn finish(mut self) -> (Vec<Rule>, Vec<String>) {
        // A reason is the id of only one rule, and it matters most where it is a condition's.
        self.drafts
            .sort_by_key(|(_, rule)| rule.severity != Severity::Critical);
        let (mut rules, mut seen) = (Vec::new(), Vec::new());
        for (name, rule) in self.drafts {
            if !seen.contains(&rule) {
                seen.push(rule.clone());
                self.notes
                    .extend(place(rule, &mut rules).map(|note| format!("{name}: {note}")));
            }
        }
        (rules, self.notes)
    }
}

/// node-problem-detector's pattern must match to the end of the line, and need not from its start.
fn to_the_end(pattern: &str) -> String {
    let is_escaped = |rest: &str| rest.replace(r"\\", "").ends_with('\\');
    // YAML would not keep a tab or the like within single quotes.
    let pattern = pattern
        .chars()
        .map(|c| match c.is_control() || !c.is_ascii() {
            true => format!(r"\x{{{:x}}}", u32::from(c)),
            false => c.into(),
        });
    let pattern: String = pattern.collect();
    let open_end = pattern.strip_suffix(".*").or(pattern.strip_suffix('$'));
    match open_end.is_some_and(|rest| !is_escaped(rest)) {
        true => pattern,
        false => pattern + "$",
    }
}

/// Adds the rule, as part of one that differs only in its pattern if it can. Returns a note, if any.
fn place(mut rule: Rule, rules: &mut Vec<Rule>) -> Option<String> {
    let anonymous = Rule {
        id: "Rule".into(),
        ..rule.clone()
    };
    if let Err(why) = anonymous.check(&[]) {
        return Some(format!("cannot convert it: {why}; write this rule by hand"));
    }
    for other in rules.iter_mut() {
        let both = other
            .kernel_log
            .iter()
            .chain(&rule.kernel_log)
            .map(|it| format!("(?:{it})"));
        let kernel_log = both.collect::<Vec<_>>().join("|").parse().ok();
        let merged = Rule {
            kernel_log: kernel_log.clone(),
            ..rule.clone()
        };
        if merged
            == (Rule {
                kernel_log,
                ..other.clone()
            })
            && merged.check(&[]).is_ok()
        {
            *other = merged;
            return None;
        }
    }
    if rules.len() == MAX_RULES {
        return Some(format!(
            "cannot convert more than {MAX_RULES} rules; join some patterns with |"
        ));
    }
    let reason = rule.id.clone();
    for number in 2..=MAX_RULES + 2 {
        if rule.check(rules).is_ok() {
            let note = (rule.id != reason).then(|| {
                format!(
                    "converted with the id {}, since its reason is in use or is no id",
                    rule.id
                )
            });
            rules.push(rule);
            return note;
        }
        let stem = reason.trim_start_matches(['-', '_', '.']);
        rule.id = format!("{stem:.60}-{number}")
            .trim_start_matches('-')
            .into();
    }
    Some("cannot convert its reason to an id; write this rule by hand".into())
}
