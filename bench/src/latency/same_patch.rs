//! A second baseline for the Node: the bare patcher, but it sends the agent's own patches to a Node
//! that has the agent's conditions. It judges nothing, so it shows what the API server takes over them.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use node_health_agent::{
    agent::runtime,
    clock,
    kubernetes::{marks::Marks, node},
};
use node_health_tests::{Agent, ApiServer, Lab};
use serde_json::Value;

use super::{Links, OUR_NODE, Rig};
use crate::{
    Options,
    client::{self, Client, LINK},
    helper,
};

const NODE: &str = "same";
const PATCHES: &str = "patches.json";

pub(super) fn compare(
    lab: &Lab,
    links: &Links,
    agent: &Agent,
    api: &ApiServer,
    options: &Options,
) -> Result<()> {
    let (runtime, kubeconfig) = (runtime()?, api.kubeconfig());
    let nodes = runtime.block_on(client::nodes(&kubeconfig))?;
    let ours = Client::node(&kubeconfig, OUR_NODE)?;
    let marks = |carrier: bool| {
        links.timed.set(carrier)?;
        ours.wait_link(LINK, !carrier)?;
        let node = runtime.block_on(nodes.get(OUR_NODE))?;
        anyhow::Ok(Marks::select(
            &node,
            |it| node.ours.conditions.contains(it),
            |it, _| node.ours.labels.contains(it),
            |it| node.ours.annotations.contains(it),
        ))
    };
    let (faulty, healthy) = (marks(false)?, marks(true)?);
    let patch = |to: &Marks, from| {
        to.patch(from, clock::now().wall, false)
            .context("the marks are the same")
    };
    let patches = [patch(&faulty, &healthy)?, patch(&healthy, &faulty)?];
    fs::write(
        kubeconfig.with_file_name(PATCHES),
        serde_json::to_vec(&patches)?,
    )?;
    api.create_node(NODE);
    runtime.block_on(node::patch(
        &nodes,
        NODE,
        &patch(&healthy, &Marks::default())?,
    ))?;

    let (bare_links, _patcher) = Links::with_baseline(lab, "same-patcher", &kubeconfig)?;
    let rig = Rig {
        baseline: "the same PATCH",
        agent,
        sides: [
            (links, ours),
            (&bare_links, Client::node(&kubeconfig, NODE)?),
        ],
    };
    let title = "To a Node watcher, beside its PATCH alone";
    rig.compare(title, options.trials(300))?
        .report("median", 0.5, None);
    Ok(())
}

/// Runs in the helper's process.
pub fn patch_at_each(index: u32, kubeconfig: &Path) -> Result<()> {
    let patches: [Value; 2] =
        serde_json::from_slice(&fs::read(kubeconfig.with_file_name(PATCHES))?)?;
    let runtime = runtime()?;
    let nodes = runtime.block_on(client::nodes(kubeconfig))?;
    helper::follow(index, |carrier| {
        runtime.block_on(node::patch(&nodes, NODE, &patches[usize::from(carrier)]))?;
        Ok(())
    })
}
