//! `node-health controller`.

use std::path::PathBuf;

use anyhow::ensure;
use node_health_api::text;
use node_health_core::model::Span;

use super::{cleanup::PrefixArg, run::LogArg};
use crate::{controller, outputs::http::HttpOptions};

#[derive(clap::Args)]
pub struct Args {
    /// [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where the agents' pods are. Without it, an agent is silent once its heartbeat is overdue
    #[arg(long, value_name = "NS", value_parser = namespace)]
    namespace: Option<String>,
    /// An agent is silent when its pod is not Ready, and it has not written, for this long
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = silent_after)]
    silent_after: Span,
    /// Keep the scheduler from allocating faulty devices of DRA drivers, by DeviceTaintRules
    #[arg(long)]
    taint_devices: bool,
    #[command(flatten)]
    prefix: PrefixArg,
    #[command(flatten)]
    http: HttpOptions,
    #[command(flatten)]
    log: LogArg,
}

fn namespace(name: &str) -> anyhow::Result<String> {
    ensure!(
        text::is_dns_name(name),
        "give it as `kubectl get namespaces` shows it"
    );
    Ok(name.into())
}

fn silent_after(text: &str) -> anyhow::Result<Span> {
    let span: Span = text.parse().map_err(anyhow::Error::msg)?;
    ensure!(
        (Span::secs(1)..=Span::mins(24 * 60)).contains(&span),
        "give a time from 1s to 24h"
    );
    Ok(span)
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.log.init()?;
    controller::run(controller::Options {
        kubeconfig: args.kubeconfig,
        namespace: args.namespace,
        silent_after: args.silent_after,
        prefix: args.prefix.prefix,
        taint_devices: args.taint_devices,
        http: args.http,
    })
}
