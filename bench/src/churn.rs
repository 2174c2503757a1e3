//! Whether pods' veths wake the agent.

use std::{fmt::Write, thread::sleep, time::Duration};

use anyhow::Result;
use node_health_tests::{Agent, Health, Lab};

use crate::{
    Options, helper,
    network::{self, Cable},
    report,
    samples::Samples,
    usage,
};

const PODS: usize = 20;

pub fn run(options: &Options) -> Result<()> {
    let lab = Lab::new();
    let cable = Cable::new(&lab, "eth0")?;
    lab.ip("netns add pod");
    lab.ip("link add cni0 up type bridge");
    let agent = Agent::with_config(&lab, "links: {include: [eth0]}");
    agent.wait_device("eth0", "healthy");
    let path = lab.path("relay.sock");
    let _listener = std::os::unix::net::UnixListener::bind(&path)?;
    let mut relay = helper::this_program()?;
    relay.arg("relay").arg(cable.index.to_string()).arg(path);
    let relay = helper::start(relay, network::subscribe()?, lab.path("relay.log"))?;

    let (mut here, mut there, mut gone) = (String::new(), String::new(), String::new());
    for pod in 0..PODS {
        writeln!(
            here,
            "link add veth{pod} type veth peer name pod{pod} netns pod"
        )?;
        writeln!(here, "link set veth{pod} master cni0 up")?;
        writeln!(there, "link set pod{pod} up")?;
        writeln!(gone, "link delete veth{pod}")?;
    }
    for (name, commands) in [("here", here), ("there", there), ("gone", gone)] {
        lab.write(name, commands);
    }
    sleep(Duration::from_secs(1));

    let count = || anyhow::Ok([usage::wakeups(agent.pid())?, usage::wakeups(relay.pid())?]);
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..options.trials(11) {
        let before = count()?;
        lab.sh("ip -batch here; ip -netns pod -batch there; ip -batch gone")
            .ok();
        for ((round, before), after) in rounds.iter_mut().zip(before).zip(count()?) {
            round.push(after - before);
        }
    }
    // The agent's own timers fall into a round now and then, so the median is what the pods cause.
    let [ours, bare] = rounds.map(|round| Samples::from_iter(round).median());
    report::judged(
        &format!("Wake-ups as {PODS} veths come, join a bridge and go, median"),
        ours,
        format!("{bare} (bare netlink reader)"),
        "0",
        ours == 0.0,
    );
    Ok(())
}
