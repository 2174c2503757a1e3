//! Each probe's time per event, by the kernel's own statistics.
//!
//! The statistics are on only while we hold a descriptor, so no setting of the machine changes.

use std::{collections::BTreeMap, env, process::Command};

use anyhow::{Context, Result, ensure};
use aya::{
    programs::loaded_programs,
    sys::{Stats, enable_stats},
};
use node_health_tests::{
    Agent, Guest, GuestAgent, Health, Kernel, Lab, Run,
    faults::{self, AerError},
    guest::quote,
};

use crate::{
    Options, helper,
    report::{self, time},
    tax, usage,
};

/// For each program's name: how often it ran, and the seconds that took.
pub type Runs = BTreeMap<String, (f64, f64)>;

const CONFIG: &str = "links: {include: [veth0]}";
const AER_DEVICE: &str = "0000:01:00.0";

pub fn run(options: &Options) -> Result<()> {
    on_this_kernel(options)?;
    in_a_guest(options)
}

fn repeat(times: usize, script: &str) -> String {
    format!("i=0; while [ $((i+=1)) -le {times} ]; do {script}; done")
}

/// A script that flaps a veth. Each change gives a message for each end; the far one is unwatched.
fn flaps(times: usize, name: &str) -> String {
    let once = format!("ip link set far-{name} down; ip link set far-{name} up");
    repeat(times, &once)
}

fn on_this_kernel(options: &Options) -> Result<()> {
    let lab = Lab::new();
    lab.cable("veth0");
    lab.cable("other");
    let agent = Agent::with_config(&lab, CONFIG);
    agent.wait_sensor("sandbox", "active");
    let measure = |script: &str, rows: &[(&str, &str)]| {
        let mut counter = helper::this_program()?;
        counter.args(["counter", &agent.pid().to_string(), script]);
        show(&counter.run().ok(), rows, "")
    };
    let times = options.trials(200);
    measure(&flaps(times, "other"), &[("link", "a pod's veth")])?;
    let watched = [("link", "a watched veth and its far end")];
    measure(&flaps(times, "veth0"), &watched)?;

    let spawns = |variables: &str| {
        let plain = (0..tax::VARIABLES).map(|index| format!("VARIABLE_{index}=value "));
        let script = repeat(5 * times, &format!("{variables} /bin/true"));
        let (plain, script) = (plain.collect::<String>(), quote(&script));
        format!("env -i {plain} /bin/sh -c {script}")
    };
    let host = [
        ("fork", "any process"),
        ("exec", "root on the host"),
        ("exit", "any process"),
    ];
    measure(&spawns(""), &host)?;
    let in_pod = format!("unshare --net --pid --fork {}", spawns(""));
    measure(&in_pod, &[("exec", "root in a pod")])?;
    let plugin = "CNI_COMMAND=CHECK CNI_CONTAINERID=c$i CNI_IFNAME=eth0 CNI_PATH=/bin";
    let of_plugin = [("exec", "a plugin"), ("exit", "a plugin")];
    measure(&spawns(plugin), &of_plugin)?;

    tax::start_capture(&lab, &agent);
    let copy = "dd if=/dev/zero of=/dev/null bs=1 count=100000";
    measure(copy, &[("text", "reads and writes of another process")])
}

/// For the probes that need fentry, PCIe errors or a NIC that hangs.
fn in_a_guest(options: &Options) -> Result<()> {
    let guest = Guest::builder(&Kernel::newest())
        .with_agent()
        .program_at(&env::current_exe()?, "/usr/local/bin/bench")
        .programs(&["ip"])
        .modules(&["virtio_pci", "virtio_net", "veth", "aer_inject"])
        .file("/error", AerError::BAD_TLP.request(AER_DEVICE))
        .qemu("-device pcie-root-port,id=root,chassis=1,addr=2 -device e1000e,bus=root,romfile=")
        .qemu(&faults::stuck_nic("stuck", "addr=5"))
        .boot();
    guest
        .sh("dmesg -n 1; ip link add veth0 up type veth peer name far-veth0; ip link set far-veth0 up")
        .ok();
    let agent = GuestAgent::start(&guest, CONFIG);
    let measure = |script: &str, rows: &[(&str, &str)]| {
        let counter = format!("bench counter {} {}", agent.pid(), quote(script));
        show(&guest.sh(&counter).ok(), rows, " (emulated)")
    };
    let times = options.trials(40);
    // The link probe is measured again, to show how much emulation adds.
    let veth = "a watched veth and its far end";
    measure(&flaps(times, "veth0"), &[("link", veth), ("carrier", veth)])?;
    let errors = repeat(times, "cat /error >/dev/aer_inject");
    measure(&errors, &[("pcie", "corrected errors")])?;
    let hang = "until node-health status | grep -q TransmitHang; do sleep 1; done";
    let hang = format!("{}\n{hang}", faults::fill_queue("eth0"));
    measure(&hang, &[("transmit", "a stuck queue")])
}

fn show(runs: &str, rows: &[(&str, &str)], note: &str) -> Result<()> {
    let runs: Runs = serde_json::from_str(runs)?;
    for (probe, what) in rows {
        let ran = runs.get(*probe).filter(|(count, _)| *count > 0.0);
        let (count, seconds) = ran.with_context(|| format!("the {probe} probe did not run"))?;
        let ours = format!("{}{note}, mean of {count}", time(seconds / count));
        report::figure(&format!("`{probe}`, for {what}"), ours, "");
    }
    Ok(())
}

pub fn print_runs(pid: u32, script: &str) -> Result<()> {
    let _counting = enable_stats(Stats::RunTime)?;
    let before = runs(pid)?;
    let output = Command::new("sh").args(["-ec", script]).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the script failed: {errors}");
    let mut after = runs(pid)?;
    for (name, (count, seconds)) in &mut after {
        let earlier = before.get(name).copied().unwrap_or_default();
        (*count, *seconds) = (*count - earlier.0, *seconds - earlier.1);
    }
    println!("{}", serde_json::to_string(&after)?);
    Ok(())
}

/// The statistics of the eBPF programs that the process `pid` holds.
pub fn runs(pid: u32) -> Result<Runs> {
    let ids = usage::descriptor_values(pid, "prog_id")?;
    let programs = loaded_programs().flatten();
    let own = programs.filter(|info| ids.contains(&info.id().into()));
    let runs = own.map(|info| {
        let name = info.name_as_str().unwrap_or_default().to_owned();
        let (count, seconds) = (info.run_count() as f64, info.run_time().as_secs_f64());
        (name, (count, seconds))
    });
    Ok(runs.collect())
}
