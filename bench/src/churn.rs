//! Whether pods' veths wake the agent.

use std::{
    fmt::Write,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use node_health_tests::{Agent, Health, Lab};

use crate::{
    Options, helper,
    network::{self, Cable},
    report, usage,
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
    // The threads that loaded the probes end after 10 s, and their counts with them.
    sleep(Duration::from_secs(16));

    let count = || anyhow::Ok([usage::wakeups(agent.pid())?, usage::wakeups(relay.pid())?]);
    let during = |work: &dyn Fn()| {
        let (began, before) = (Instant::now(), count()?);
        work();
        let after = count()?;
        anyhow::Ok((
            began.elapsed(),
            [0, 1].map(|side| after[side] - before[side]),
        ))
    };
    let rounds = options.trials(10);
    let script = "ip -batch here; ip -netns pod -batch there; ip -batch gone";
    let (took, [ours, bare]) = during(&|| (0..rounds).for_each(|_| _ = lab.sh(script).ok()))?;
    let (_, [resting, _]) = during(&|| sleep(took))?;
    report::judged(
        &format!(
            "Wake-ups as {} veths come, join a bridge and go",
            rounds * PODS
        ),
        format!("{ours}; {resting} in as long a rest"),
        format!("{bare} (bare netlink reader)"),
        "none of their own",
        ours <= resting,
    );
    Ok(())
}
