//! `TaskHung`: a task sleeps in the kernel, and cannot be killed.
//!
//! The kernel says when a task has hung, and never that it runs again. So the sensor follows each.

use std::collections::BTreeMap;

use smol_str::SmolStr;

use crate::signals::{
    kernel::TENANT_MESSAGE,
    kmsg::LogLine,
    prelude::*,
    tasks::{Blocked, FollowTasks, HungTask, SENSOR, TasksFact},
};

const ID: &str = "TaskHung";

/// For a task that the sensor cannot follow. By default the kernel reports one every 2 min.
const CLEAR_AFTER: Threshold = Threshold::span(ID, "clearAfter", Span::mins(5));

/// The task of an old line may only be in a short sleep now, so it must stay blocked this long.
const CONFIRM: Span = Span::secs(5);

/// A workload can hang any number of its own tasks. So at this bound the newest of those gives way,
/// and a service's task is still looked at.
const MAX_TASKS: usize = 1024;

const TASK_HUNG: &AlertKind = &AlertKind {
    id: ID,
    condition: KERNEL_PROBLEM,
    sensor: SENSOR,
    thresholds: &[CLEAR_AFTER],
    fires: "when the kernel reports a blocked task. It is critical for the host's kubelet, container \
            runtime or PID 1, unless that waits on a pod's volume or a network or FUSE filesystem",
    clears: "the task running again, or if the agent cannot see the host's tasks, {clearAfter} \
             without a report",
    advice: "`cat /proc/PID/stack` shows what the task waits for. Mostly it is a disk, a frozen \
             filesystem, or a file server that does not answer.",
    tenant_message: TENANT_MESSAGE,
    survives_reboot: false,
    covered_by_redundancy: false,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskHung {
    tasks: BTreeMap<u32, Task>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Task {
    name: SmolStr,
    /// When it counts from.
    since: BootTime,
    reported: BootTime,
    /// Only an old line tells of it, so it counts only once the sensor has seen it blocked.
    is_old: bool,
    seen: Option<Blocked>,
}

impl Task {
    /// A service has an alert of its own. All other tasks share the node's.
    fn subject(&self) -> Subject {
        let service = self.seen.as_ref().and_then(|it| it.service.clone());
        Subject::whole(service.unwrap_or_default())
    }

    fn is_critical(&self) -> bool {
        let seen = self.seen.as_ref();
        seen.is_some_and(|it| it.service.is_some() && !it.on_volume)
    }

    fn finding(&self, pid: u32, has_others: bool) -> Finding {
        let seen = self.seen.clone().unwrap_or_default();
        let mut message = match &seen.service {
            Some(service) => format!("{service} (task {pid}) is blocked"),
            None => format!("the task {} ({pid}) is blocked", self.name),
        };
        message.extend(seen.function.map(|it| format!(" in {it}")));
        match seen.on_volume {
            true => message += ", perhaps on a pod's storage or a network or FUSE filesystem",
            false => message.extend(seen.mount.map(|it| format!(" on {it}"))),
        }
        message.extend(has_others.then_some(", and so are others"));
        message += &format!("; see /proc/{pid}/stack");
        match self.is_critical() {
            true => Finding::critical(Action::None, message),
            false => Finding::warning(Action::None, message),
        }
    }
}

impl TaskHung {
    fn add(&mut self, hung: &HungTask, age: Option<Span>, cx: &mut Context<'_>) {
        let now = cx.now.boot;
        cx.add_evidence(&Target::default());
        if let Some(known) = self.tasks.get_mut(&hung.pid) {
            known.reported = now;
            if age.is_none() && known.is_old {
                (known.is_old, known.since) = (false, known.since.min(now));
                self.judge(cx);
            }
            return;
        }
        if self.tasks.len() >= MAX_TASKS {
            cx.overflow("hung tasks");
            let others = self.tasks.iter().filter(|(_, it)| !it.is_critical());
            match others.max_by_key(|(_, it)| (it.seen.is_some(), it.since)) {
                Some((&pid, _)) => drop(self.tasks.remove(&pid)),
                None => return,
            }
        }
        let task = Task {
            name: hung.name.clone(),
            since: if age.is_some() { now + CONFIRM } else { now },
            reported: now,
            is_old: age.is_some(),
            seen: None,
        };
        self.tasks.insert(hung.pid, task);
        cx.count("hung-task", "", 1);
        self.follow(cx);
        self.judge(cx);
    }

    fn on_followed(&mut self, states: &BTreeMap<u32, Option<Blocked>>, cx: &mut Context<'_>) {
        let before = self.tasks.len();
        self.tasks.retain(|pid, task| match states.get(pid) {
            Some(Some(now)) => {
                let before = task.seen.replace(now.clone());
                before.is_none_or(|it| it.switches == now.switches)
            }
            Some(None) => false,
            None => true,
        });
        if self.tasks.len() != before {
            self.follow(cx);
        }
        for task in self.tasks.values() {
            cx.add_evidence(&task.subject().target);
        }
        self.judge(cx);
    }

    fn follow(&self, cx: &mut Context<'_>) {
        cx.request(FollowTasks(self.tasks.keys().copied().collect()));
        cx.save();
    }

    fn judge(&mut self, cx: &mut Context<'_>) {
        let (now, quiet) = (cx.now.boot, cx.config.span(CLEAR_AFTER));
        self.tasks
            .retain(|_, it| it.seen.is_some() || now.since(it.reported) < quiet);
        let due = self.tasks.values().filter_map(|it| match it.seen {
            None => Some(it.reported + quiet),
            Some(_) => Some(it.since).filter(|since| *since > now),
        });
        cx.set_timer(&Subject::default(), due.min());

        let mut alerts = BTreeMap::<_, Vec<_>>::new();
        for (pid, task) in &self.tasks {
            if task.since <= now && (!task.is_old || task.seen.is_some()) {
                alerts.entry(task.subject()).or_default().push((*pid, task));
            }
        }
        let findings = alerts.into_iter().filter_map(|(subject, tasks)| {
            let (pid, first) = tasks
                .iter()
                .min_by_key(|(_, it)| (!it.is_critical(), it.since))?;
            Some((subject, first.finding(*pid, tasks.len() > 1)))
        });
        cx.set_findings(TASK_HUNG, findings.collect());
    }
}

impl Detector for TaskHung {
    fn kinds() -> &'static [&'static AlertKind] {
        &[TASK_HUNG]
    }

    fn on_fact(&mut self, fact: &Fact, cx: &mut Context<'_>) {
        if let Some((line, hung)) = LogLine::parsed(fact, HungTask::in_log) {
            self.add(&hung, line.age, cx);
        }
        match fact {
            Fact::Tasks(TasksFact::Hung(hung)) => self.add(hung, None, cx),
            Fact::Tasks(TasksFact::Followed(states)) => self.on_followed(states, cx),
            Fact::Started { .. } => {
                self.follow(cx);
                self.judge(cx);
            }
            _ => {}
        }
    }

    fn on_timer(&mut self, node: &Subject, cx: &mut Context<'_>) {
        if cx.can_confirm(TASK_HUNG, node) {
            self.judge(cx);
        }
    }

    /// A task that the sensor sees blocked is raised again.
    fn on_operator_clear(&mut self, _: &str, _: &Subject, cx: &mut Context<'_>) {
        self.tasks.retain(|_, it| it.seen.is_some());
        self.judge(cx);
    }
}
