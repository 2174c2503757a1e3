//! Whether pods' veths wake the agent.

use std::{
    os::unix::net::UnixListener,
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

/// The agent's polls fall in some turns, so the least counts. The veths would wake it in each.
const TURNS: usize = 3;

pub fn run(options: &Options) -> Result<()> {
    let lab = Lab::new();
    let cable = Cable::new(&lab, "eth0")?;
    lab.ip("netns add pod");
    lab.ip("link add cni0 up type bridge");
    let agent = Agent::with_config(&lab, "links: {include: [eth0]}");
    agent.wait_device("eth0", "healthy");
    let path = lab.path("relay.sock");
    let _listener = UnixListener::bind(&path)?;
    let relay = helper::start(&lab, "relay", &cable, &path, network::subscribe()?)?;

    let batch = |name, commands: fn(usize) -> String| {
        lab.write(name, (0..PODS).map(commands).collect::<String>());
    };
    batch("here", |pod| {
        let add = format!("link add veth{pod} type veth peer name pod{pod} netns pod");
        format!("{add}\nlink set veth{pod} master cni0 up\n")
    });
    batch("there", |pod| format!("link set pod{pod} up\n"));
    batch("gone", |pod| format!("link delete veth{pod}\n"));
    // By then the threads that loaded the probes have ended, whose counts would vanish midway, and a
    // sensor that this kernel lacks is not tried again for a minute.
    sleep(Duration::from_secs(23));

    let count = || anyhow::Ok([usage::wakeups(agent.pid())?, usage::wakeups(relay.pid())?]);
    let during = |work: &dyn Fn()| {
        let (began, before) = (Instant::now(), count()?);
        work();
        let after = count()?;
        let wakeups = [0, 1].map(|side| after[side] - before[side]);
        anyhow::Ok((began.elapsed(), wakeups))
    };
    let rounds = options.trials(10);
    let script = "ip -batch here; ip -netns pod -batch there; ip -batch gone";
    let (mut churning, mut rests) = (Vec::new(), Vec::new());
    for _ in 0..TURNS {
        let (took, wakeups) = during(&|| (0..rounds).for_each(|_| _ = lab.sh(script).ok()))?;
        churning.push(wakeups);
        rests.push(during(&|| sleep(took))?.1);
    }
    let least =
        |turns: &[[f64; 2]], side: usize| turns.iter().map(|it| it[side]).fold(f64::MAX, f64::min);
    let (ours, bare, resting) = (least(&churning, 0), least(&churning, 1), least(&rests, 0));
    let veths = rounds * PODS;
    report::judged(
        &format!("Wake-ups as {veths} veths come, join a bridge and go"),
        format!("{ours}; {resting} in as long a rest"),
        format!("{bare} (bare netlink reader)"),
        "none of their own",
        ours <= resting,
    );
    Ok(())
}
