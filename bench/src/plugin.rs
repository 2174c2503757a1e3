//! `kubectl node-health status` beside `kubectl get nodes -o json`, on the Nodes of the controller's benchmark.

use std::{fs, process::Stdio, time::Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use node_health_tests::{ApiServer, Lab, tools};
use serde_json::json;

use crate::{
    Options,
    controller::{create, for_each_node, publish},
    report::{self, time},
    samples::Samples,
};

const ROUNDS: usize = 5;

pub fn run(options: &Options) -> Result<()> {
    let (lab, count) = (Lab::new(), options.trials(5000));
    let api = ApiServer::new(&lab);
    api.apply(&fs::read_to_string(
        tools::checkout().join("deploy/node-health.yaml"),
    )?);
    for_each_node(&api.kubeconfig(), count, async |client, name: String| {
        create(client, name.clone()).await?;
        // One node in ten has a dead link, to one of 100 switches.
        let Some(number) = name.strip_suffix('0') else {
            return Ok(());
        };
        let switch = format!(
            "leaf-{}",
            number.trim_start_matches("node-").parse().unwrap_or(0) % 100
        );
        let alert = json!({"id": "LinkDown", "target": "0000:84:00.0", "severity": "critical", "action": "repair",
            "since": Timestamp::now(), "neighbor": {"system": switch, "port": "Ethernet12"}});
        publish(client, name, alert).await
    })?;
    let seconds = |words: &str| {
        let (mut kubectl, began) = (api.kubectl_command(), Instant::now());
        ensure!(
            kubectl
                .args(words.split(' '))
                .stdout(Stdio::null())
                .status()?
                .success(),
            "kubectl {words} failed"
        );
        Ok(began.elapsed().as_secs_f64())
    };
    let round = |_| {
        Ok([
            seconds("node-health status")?,
            seconds("get nodes -o json")?,
        ])
    };
    let [ours, baseline] = Samples::columns(&(0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?)
        .map(|it| it.median());
    let (measure, ratio) = (
        format!("`status` at {count} Nodes, median"),
        ours / baseline,
    );
    report::judged(
        &measure,
        format!("{} ({ratio:.2}×)", time(ours)),
        time(baseline),
        "1.5×",
        ratio <= 1.5,
    );
    let screen = api.plugin("status").ok();
    eprintln!("{screen}");
    report::figure("Lines that it prints", screen.lines().count(), "");
    Ok(())
}
