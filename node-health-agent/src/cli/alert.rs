//! `node-health alert` and `node-health silence`.

use std::io::Write;

use anyhow::{Context, Result};
use jiff::Timestamp;
use node_health_api::{
    Action, Severity,
    proto::{
        self,
        v1::{
            ClearAlertRequest, OperatorReply, RaiseAlertRequest, SilenceRequest,
            operator_client::OperatorClient,
        },
    },
    terminal,
};
use node_health_core::model::Span;
use tonic::Response;

use super::client::{AgentArgs, TIMEOUT};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Raise an operator alert. It outlasts restarts and reboots
    Raise {
        /// Any name of up to 63 letters, digits, '-', '_' and '.'
        id: String,
        /// warning or critical
        #[arg(long, default_value = "critical")]
        severity: Severity,
        /// The device that a critical alert withdraws, by PCI address or name
        #[arg(long, value_name = "ID")]
        target: Option<String>,
        /// What cures it: none, reset, reboot or repair. With reboot, it sets RebootRecommended
        #[arg(long, default_value = "none")]
        action: Action,
        /// For operators
        #[arg(long, value_name = "TEXT")]
        message: Option<String>,
        /// For the tenant. Without it, the alert is not shown to tenants
        #[arg(long, value_name = "TEXT")]
        tenant_message: Option<String>,
        /// Let it expire after this long, such as 2h
        #[arg(long = "for", value_name = "DURATION")]
        duration: Option<Span>,
        #[command(flatten)]
        agent: AgentArgs,
    },
    /// Clear an operator alert, or release one that a detector raised
    Clear {
        id: String,
        /// Only the alert on this device or path, not all with the id
        #[arg(long)]
        target: Option<String>,
        #[command(flatten)]
        agent: AgentArgs,
    },
}

#[derive(clap::Args)]
pub struct SilenceArgs {
    /// Such as 2h. 0s ends a silence
    #[arg(long = "for", value_name = "DURATION")]
    duration: Span,
    #[command(flatten)]
    agent: AgentArgs,
}

pub fn run(args: Args) -> Result<()> {
    let reply = match args {
        Args::Raise {
            id,
            severity,
            target,
            action,
            message,
            tenant_message,
            duration,
            agent,
        } => {
            let request = RaiseAlertRequest {
                id,
                severity: severity.to_string(),
                message: message.unwrap_or_default(),
                tenant_message: tenant_message.unwrap_or_default(),
                until: duration.map(from_now).transpose()?,
                target: target.unwrap_or_default(),
                action: action.to_string(),
            };
            agent.call(TIMEOUT, async |channel| {
                OperatorClient::new(channel).raise_alert(request).await
            })
        }
        Args::Clear { id, target, agent } => {
            let target = target.unwrap_or_default();
            let request = ClearAlertRequest { id, target };
            agent.call(TIMEOUT, async |channel| {
                OperatorClient::new(channel).clear_alert(request).await
            })
        }
    };
    print(reply?)
}

pub fn silence(args: SilenceArgs) -> Result<()> {
    let until = Some(from_now(args.duration)?);
    let request = SilenceRequest { until };
    print(args.agent.call(TIMEOUT, async |channel| {
        OperatorClient::new(channel).silence(request).await
    })?)
}

fn from_now(span: Span) -> Result<prost_types::Timestamp> {
    let time = Timestamp::now().checked_add(span.0).ok();
    time.map(proto::timestamp)
        .with_context(|| format!("--for {span} is too long"))
}

fn print(reply: Response<OperatorReply>) -> Result<()> {
    Ok(writeln!(terminal::out(), "{}", reply.into_inner().message)?)
}
