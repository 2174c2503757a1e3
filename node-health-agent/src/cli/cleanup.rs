//! `node-health cleanup`.

use std::{io::Write, path::PathBuf};

use anyhow::{bail, ensure};
use node_health_api::terminal;
use node_health_core::signals::Config;
use serde_json::json;

use crate::{
    agent,
    kubernetes::{self, cleanup, taint_rules},
};

/// The most failures that are listed, since one cause tends to fail every Node.
const MAX_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Only this Node [default: every Node]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node_name: Option<String>,
    #[command(flatten)]
    prefix: PrefixArg,
    /// [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct PrefixArg {
    /// The agents' kubernetes.prefix
    #[arg(long, default_value_t = Config::default().kubernetes.prefix(), value_parser = prefix)]
    pub prefix: String,
}

/// Validates `--prefix` by the same rules as `kubernetes.prefix` in the config.
fn prefix(text: &str) -> anyhow::Result<String> {
    let config: Config = serde_json::from_value(json!({"kubernetes": {"prefix": text}}))?;
    config.validate()?;
    Ok(config.kubernetes.prefix())
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (prefix, only) = (&args.prefix.prefix, args.node_name.as_deref());
    let (report, rules) = agent::runtime()?.block_on(async {
        let client = kubernetes::connect(args.kubeconfig.as_deref()).await?;
        let report = cleanup::run(client.clone(), prefix, only).await?;
        anyhow::Ok((report, taint_rules::remove_all(&client, prefix, only).await))
    })?;
    if let Some(name) = only {
        ensure!(report.seen > 0, "there is no Node {name:?}");
    }
    let summary = format!("cleaned {} of {} Nodes", report.cleaned, report.seen);
    if !report.failed.is_empty() {
        let shown = report.failed.iter().take(MAX_SHOWN);
        let lines = shown.map(|(node, cause)| format!("\n{node}: {cause}"));
        let (count, lines) = (report.failed.len(), lines.collect::<String>());
        bail!("{summary}, and {count} failed:{lines}");
    }
    match rules {
        Ok(0) => {}
        Ok(count) => writeln!(terminal::out(), "deleted {count} DeviceTaintRules")?,
        Err(error) => bail!(
            "{summary}, but cannot delete the DeviceTaintRules: {}",
            kubernetes::cause(&error)
        ),
    }
    let line = format!("{summary}; none has our conditions or our marks under {prefix} now");
    Ok(writeln!(terminal::out(), "{line}")?)
}
