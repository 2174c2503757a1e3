//! The fault that matters most: the first that an agent sees, with none of its path warmed up.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use node_health_tests::{Agent, Lab};

use crate::{client::Client, network::Cable, samples::Samples};

/// By then an agent has let go of what only its start needed.
const REST: Duration = Duration::from_secs(3);

/// One trial for each of so many agents, which have a link each.
pub fn measure(lab: &Lab, agents: usize) -> Result<Samples> {
    let start = |cable: Cable| {
        let agent = Agent::with_config(lab, &format!("links: {{include: [{}]}}", cable.name));
        Ok((Client::watch(&agent.socket())?, cable, agent))
    };
    let cables = Cable::many(lab, "first", agents)?.into_iter();
    let nodes = cables.map(start).collect::<Result<Vec<_>>>()?;
    sleep(REST);
    let trial = |(client, cable, _): &(Client, Cable, Agent)| {
        sleep(Duration::from_millis(100));
        let pulled = Instant::now();
        cable.set(false)?;
        Ok((client.hears(&cable.name, true)? - pulled).as_secs_f64())
    };
    nodes.iter().map(trial).collect()
}
