//! What other processes pay while the agent runs. Rounds with it and without it alternate.
//!
//! A shared host's speed drifts by several percent within a second, which would hide a cost of one.
//! So each timed call is followed by like work that no probe can see, and rounds are compared by the
//! ratio of the two.

use std::{
    env,
    fs::File,
    hint::black_box,
    io::Write,
    os::unix::fs::{FileExt, OpenOptionsExt},
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use aya::sys::{Stats, enable_stats};
use node_health_tests::{Agent, Health, Lab, Run, command, process::tool, tools, wait};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::{
    Options, helper, probes,
    report::{self, time},
    samples::Samples,
    usage,
};

/// The exec probe searches the environment of a root process on the host. A login shell has about this many.
pub const VARIABLES: usize = 30;

/// A first failure, which makes the agent capture error text for a while.
const FAILING_PLUGIN: &str = "env CNI_COMMAND=ADD CNI_CONTAINERID=c1 CNI_IFNAME=eth0 CNI_PATH=/bin \
    'CNI_ARGS=K8S_POD_NAMESPACE=a;K8S_POD_NAME=b;K8S_POD_UID=c' false || true";

/// The seconds that one call takes, and their ratio to those of the reference.
type Cost = [f64; 2];

/// On the host, and in a pod.
type Spawns = [Cost; 2];

pub fn run(options: &Options) -> Result<()> {
    let lab = Lab::new();
    count_probe_runs(&lab)?;
    let (mut without, mut with) = (Vec::new(), Vec::new());
    for turn in 0..options.trials(150) {
        // The two sides take turns to go first, so that drift favours neither.
        without.extend((turn % 2 == 0).then(spawns).transpose()?);
        let mut agent = start(&lab);
        with.push(spawns()?);
        agent.stop();
        without.extend((turn % 2 == 1).then(spawns).transpose()?);
    }
    for (index, measure) in ["Spawn, root on the host", "Spawn, root in a pod"]
        .iter()
        .enumerate()
    {
        let (ours, bare, (low, high)) =
            compare(with.iter().zip(&without).map(|(a, b)| (a[index], b[index])));
        match (low..high).contains(&1.0) {
            true => report::row(measure, ours, bare, "1%: inconclusive"),
            false => report::judged(measure, ours, bare, "1%", high < 1.0),
        }
    }
    let (ours, bare, _) = compare(without.windows(2).map(|pair| (pair[0][0], pair[1][0])));
    report::figure(
        "The method's own error: no agent beside no agent",
        ours,
        bare,
    );

    let (mut without, mut capturing) = (Vec::new(), Vec::new());
    for _ in 0..options.trials(20) {
        without.push(syscalls()?);
        let agent = start(&lab);
        start_capture(&lab, &agent);
        capturing.push(syscalls()?);
    }
    for (index, call) in ["`getppid`", "`write`"].iter().enumerate() {
        let (ours, bare, _) = compare(
            capturing
                .iter()
                .zip(&without)
                .map(|(a, b)| (a[index], b[index])),
        );
        report::figure(&format!("{call} while error text is captured"), ours, bare);
    }
    Ok(())
}

fn start(lab: &Lab) -> Agent {
    let agent = Agent::with_config(lab, "{}");
    agent.wait_sensor("sandbox", "active");
    agent
}

/// The two cells of a row, and the 95% confidence interval of the change in percent.
fn compare(pairs: impl Iterator<Item = (Cost, Cost)> + Clone) -> (String, String, (f64, f64)) {
    let change: Samples = pairs
        .clone()
        .map(|(with, without)| 100.0 * (with[1] / without[1] - 1.0))
        .collect();
    let seconds: Vec<_> = pairs.map(|(with, without)| [with[0], without[0]]).collect();
    let [with, without] = Samples::columns(&seconds).map(|it| time(it.median()));
    let ((low, high), median) = (change.median_range(), change.median());
    (
        format!("{with} ({median:+.1}%; {low:+.1} to {high:+.1})"),
        format!("{without} (no agent)"),
        (low, high),
    )
}

/// A probe that does not run costs nothing, which no timing could show as exactly.
fn count_probe_runs(lab: &Lab) -> Result<()> {
    #[repr(align(4096))]
    struct Block([u8; 4096]);
    let (agent, _counting) = (start(lab), enable_stats(Stats::RunTime)?);
    agent.wait_sensor("storage", "active");
    // Other processes of this machine may start and end meanwhile.
    let of_processes = ["fork", "exec", "scan", "exit", "sched_process_e"];
    let count = || {
        let runs = probes::runs(agent.pid())?.into_iter();
        anyhow::Ok(
            runs.filter(|it| !of_processes.contains(&it.0.as_str()))
                .map(|it| it.1.0)
                .sum::<f64>(),
        )
    };
    let report = |measure: &str, work: &dyn Fn() -> Result<()>| {
        let before = count()?;
        work()?;
        let runs = count()? - before;
        report::judged(measure, runs, "", "none", runs == 0.0);
        anyhow::Ok(())
    };
    report("Probe runs in 60,000 system calls", &|| {
        syscalls().map(drop)
    })?;
    let scratch = tempfile::NamedTempFile::new_in(tools::checkout().join("target"))?;
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_DIRECT)
        .open(&scratch)?;
    report(
        "Probe runs in 2,000 direct writes and reads of a file",
        &|| {
            let mut block = Block([1; 4096]);
            for offset in (0..1000).map(|it| it * 4096) {
                file.write_all_at(&block.0, offset)?;
                file.read_exact_at(&mut block.0, offset)?;
            }
            Ok(())
        },
    )
}

/// Returns once the probe on every syscall is attached.
pub fn start_capture(lab: &Lab, agent: &Agent) {
    lab.sh(FAILING_PLUGIN).ok();
    wait::ok("the capture of error text", || {
        let links = usage::descriptors(agent.pid())?;
        let attached = links.iter().any(|info| info.contains("sys_enter"));
        ensure!(attached, "it is off");
        Ok(())
    });
}

fn spawns() -> Result<Spawns> {
    // The kernel frees the last agent's probes, and a new agent locks its program, in the background.
    sleep(Duration::from_millis(200));
    let mut in_pod = command("unshare");
    in_pod.args(["--net", "--pid", "--fork"]);
    in_pod.arg(env::current_exe()?);
    let spawn = |mut spawner: Command| serde_json::from_str(&spawner.arg("spawner").run().ok());
    Ok([spawn(helper::this_program()?)?, spawn(in_pod)?])
}

/// Their reference makes no system call.
fn syscalls() -> Result<[Cost; 2]> {
    let mut null = File::create("/dev/null")?;
    let reference = || _ = black_box((0..100).map(black_box).sum::<u64>());
    Ok([
        typical(
            30,
            1000,
            || _ = black_box(rustix::process::getppid()),
            reference,
        ),
        typical(30, 1000, || _ = black_box(null.write(&[0])), reference),
    ])
}

/// The medians of batches, which leave out those that were interrupted.
fn typical(batches: u32, size: u32, mut call: impl FnMut(), mut reference: impl FnMut()) -> Cost {
    let seconds = |work: &mut dyn FnMut()| {
        let began = Instant::now();
        (0..size).for_each(|_| work());
        began.elapsed().as_secs_f64() / f64::from(size)
    };
    let batch = |_| {
        let own = seconds(&mut call);
        [own, own / seconds(&mut reference)]
    };
    Samples::columns(&(0..batches).map(batch).collect::<Vec<_>>()).map(|it| it.median())
}

/// Times `true` from spawn to exit. So small a program gives the probes their largest share.
pub fn print_spawn_time() -> Result<()> {
    // Stay on one core, so that the time to wake another is not counted.
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    sched_setaffinity(None, &core)?;
    let variables = (0..VARIABLES).map(|index| (format!("VARIABLE_{index}"), "x".repeat(30)));
    let path = tool("true");
    let mut program = Command::new(&path);
    program.env_clear().envs(variables);
    ensure!(program.status()?.success(), "`true` failed");
    // Like a spawn, it opens files, and maps, touches and frees pages. The block is too large for
    // the allocator to keep.
    let reference = || {
        (0..16).for_each(|_| drop(File::open(&path)));
        let mut block = vec![0_u8; 64 << 20];
        block
            .iter_mut()
            .step_by(4096)
            .take(100)
            .for_each(|byte| *byte = 1);
        black_box(block);
    };
    println!(
        "{:?}",
        typical(200, 1, || drop(program.status()), reference)
    );
    Ok(())
}
