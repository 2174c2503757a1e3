//! `node-health explain`.

use node_health_api::{proto::internal::Nothing, terminal};

use super::client::{self, AgentArgs, TIMEOUT};
use crate::reports::explain;

#[derive(clap::Args)]
pub struct Args {
    /// An alert's id or target; this also finds one that has cleared [default: all active alerts]
    alert: Option<String>,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let ask = async |channel| client::internal(channel).explain(Nothing {}).await;
    let report = client::decode(args.agent.call(TIMEOUT, ask)?.get_ref())?;
    explain::print(&mut terminal::out(), &report, args.alert.as_deref())
}
