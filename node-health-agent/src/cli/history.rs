//! `node-health history`.

use node_health_api::{
    Occurrence,
    proto::internal::Nothing,
    terminal::{self, Format},
};

use super::client::{self, AgentArgs, TIMEOUT};
use crate::reports::history;

#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let ask = async |channel| client::internal(channel).history(Nothing {}).await;
    let alerts: Vec<Occurrence> = client::decode(args.agent.call(TIMEOUT, ask)?.get_ref())?;
    history::print(&mut terminal::out(), &alerts, args.output)
}
