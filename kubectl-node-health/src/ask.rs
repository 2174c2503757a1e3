//! Puts a question to agents, and prints their answers. [`node_health_api::request`] describes the exchange.

use std::{collections::BTreeSet, io::Write, pin::pin};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kube::{
    ResourceExt,
    api::{ListParams, Patch, PatchParams, WatchEvent, WatchParams},
};
use node_health_api::{
    request::{Answer, Asker, NO_SUCH_ALERT, Question, REPLY, SILENCE_UNTIL},
    terminal, text,
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    cluster::{Cluster, Node},
    node::NodeReport,
};

/// Agents that are asked at once. Each takes a connection to the API server.
const AT_ONCE: usize = 32;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Targets {
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Choose the nodes by label, such as rack=r12
    #[arg(short = 'l', long, value_name = "SELECTOR", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    selector: Option<String>,
}

/// kubectl prints a Node's name as `node/NAME`.
fn node_name(word: &str) -> Result<String> {
    let name = ["node/", "nodes/"]
        .iter()
        .find_map(|kind| word.strip_prefix(kind))
        .unwrap_or(word);
    ensure!(
        text::is_dns_name(name),
        "{word:?} is not the name of a node"
    );
    Ok(name.into())
}

pub async fn one(cluster: &Cluster, node: &str, question: Question) -> Result<()> {
    let node = node_name(node)?;
    let answer = ask(cluster, &node, &question, None).await?;
    print(&answer.map_err(|why| anyhow!("{node}: {why}"))?, "")
}

/// A node that refuses or does not answer does not stop the others. `silence` is for [`Question::Silence`].
pub async fn each(
    cluster: &Cluster,
    targets: Targets,
    question: Question,
    silence: Option<Timestamp>,
) -> Result<()> {
    let nodes: BTreeSet<_> = match &targets.selector {
        Some(selector) => {
            BTreeSet::from_iter(cluster.list(Some(selector), |it| it.name_any()).await?)
        }
        None => targets
            .nodes
            .iter()
            .map(|it| node_name(it))
            .collect::<Result<_>>()?,
    };
    ensure!(
        !nodes.is_empty(),
        "no node has the labels {}",
        targets.selector.unwrap_or_default()
    );
    let answers =
        stream::iter(&nodes).map(async |node| (node, ask(cluster, node, &question, silence).await));
    let mut answers = pin!(answers.buffered(AT_ONCE));
    let (mut failed, mut lacking, mut separator) = (0, 0, "");
    while let Some((node, answer)) = answers.next().await {
        let start = format!("{node}: ");
        match answer.unwrap_or_else(|error| Err(format!("{error:#}"))) {
            // A ticket names its node itself.
            Ok(text) if question == Question::Ticket => {
                print(&format!("{separator}{text}"), "")?;
                separator = "\n---\n\n";
            }
            Ok(text) => print(&text, &start)?,
            Err(why) if nodes.len() == 1 => bail!("{start}{why}"),
            Err(why) if why == NO_SUCH_ALERT => {
                print(&why, &start)?;
                lacking += 1;
            }
            Err(why) => {
                terminal::report(node, &anyhow!(why));
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{failed} of {} nodes failed", nodes.len());
    ensure!(
        lacking < nodes.len(),
        "none of the nodes has that alert; letter case counts"
    );
    Ok(())
}

/// A node may have been broken into, so nothing that it says may steer the terminal.
fn print(answer: &str, start: &str) -> Result<()> {
    let out = &mut terminal::out();
    Ok(answer
        .lines()
        .try_for_each(|line| writeln!(out, "{start}{}", text::clean(line, usize::MAX)))?)
}

async fn ask(
    cluster: &Cluster,
    node: &str,
    question: &Question,
    silence: Option<Timestamp>,
) -> Result<Answer> {
    let (asker, prefix) = (Asker::default(), &cluster.prefix);
    let key = format!("{prefix}{}", asker.annotation());
    let mut annotations = json!({&key: asker.request(question.clone())});
    if *question == Question::Silence {
        annotations[format!("{prefix}{SILENCE_UNTIL}")] =
            json!(silence.map(|until| format!("{until:.0}")));
    }
    // Before the request is made, so that a missing permission does not leave it carried out unseen.
    let by_name = format!("metadata.name={node}");
    let listed = cluster
        .request(
            "list",
            cluster.nodes.list(&ListParams::default().fields(&by_name)),
        )
        .await?;
    let (params, version) = (
        WatchParams::default().fields(&by_name),
        listed.metadata.resource_version.unwrap_or_default(),
    );
    let events = cluster
        .request("watch", cluster.nodes.watch(&params, &version))
        .await?;
    let written = annotate(cluster, node, annotations).await?;

    let reply_key = format!("{prefix}{REPLY}");
    let answers = events.try_filter_map(async |event| match event {
        WatchEvent::Modified(node) => Ok(node
            .annotations()
            .get(&reply_key)
            .and_then(|reply| asker.open(reply).ok())),
        WatchEvent::Error(status) => Err(kube::Error::Api(status)),
        _ => Ok(None),
    });
    let why = match timeout(cluster.timeout, pin!(answers).next()).await {
        Ok(Some(Ok(answer))) => return Ok(answer),
        Ok(Some(Err(error))) => format!(
            "the answer was missed: {}",
            cluster.describe("watch", &error)
        ),
        Ok(None) => "the API server has ended the watch before an answer came".into(),
        Err(_) => format!(
            "no agent has answered in {:?}; it may be down, cut off, or older than this plugin",
            cluster.timeout
        ),
    };
    annotate(cluster, node, json!({key: null})).await?;
    Ok(Err(match question {
        Question::Silence if silence.is_some() => {
            format!("{why}. The silence is on the Node, and holds once an agent reads it")
        }
        Question::Ticket | Question::Explain { .. } => {
            why + &NodeReport::new(&written, prefix).last_words()
        }
        _ => why,
    }))
}

async fn annotate(cluster: &Cluster, node: &str, annotations: Value) -> Result<Node> {
    let params = PatchParams {
        field_manager: Some("kubectl-node-health".into()),
        ..PatchParams::default()
    };
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    cluster
        .request("patch", cluster.nodes.patch(node, &params, &patch))
        .await
}
