//! The way to the cluster, by kubectl's flags, and the few fields of a Node that are read.

use std::{error::Error, iter, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use kube::{
    Api, Client, Config,
    api::{ApiResource, GroupVersionKind, ListParams, NotUsed, Object},
    config::{KubeConfigOptions, Kubeconfig},
};
use node_health_api::text;
use serde::Deserialize;
use tokio::time::timeout;

/// Nodes in one answer, as in kubectl.
pub const PAGE: u32 = 500;

pub type Node = Object<NotUsed, NodeStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct NodeStatus {
    pub conditions: Option<Vec<Condition>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub name: String,
    pub status: String,
    pub reason: String,
    /// As text: the API server accepts times that cannot be parsed here, and one must not spoil a list.
    pub last_heartbeat_time: Option<String>,
    pub last_transition_time: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context of the kubeconfig to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// A group to impersonate; it can be repeated
    #[arg(long, global = true, value_name = "GROUP", requires = "impersonate")]
    as_group: Vec<String>,
    /// How long to wait for the API server, and for each agent. 0 is no limit
    #[arg(long, global = true, value_name = "DURATION", default_value = "20s", value_parser = crate::duration)]
    request_timeout: Duration,
    /// The agents' kubernetes.prefix
    #[arg(long, global = true, default_value = "node-health/")]
    prefix: String,
    /// Nodes have no namespace, but a shell alias may add one.
    #[arg(short, long, global = true, hide = true)]
    namespace: Option<String>,
}

pub struct Cluster {
    pub nodes: Api<Node>,
    /// With its closing slash.
    pub prefix: String,
    pub timeout: Duration,
    server: String,
}

impl ClusterArgs {
    pub async fn connect(&self) -> Result<Cluster> {
        let domain = self.prefix.trim_end_matches('/');
        ensure!(
            text::is_dns_name(domain),
            "--prefix must be a lower-case DNS name, such as health.example.com/"
        );
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let file = self
            .kubeconfig
            .as_ref()
            .map_or_else(Kubeconfig::read, Kubeconfig::read_from);
        let config = match file {
            Ok(file) => Config::from_custom_kubeconfig(file, &options).await,
            // A pod has no kubeconfig.
            Err(error) if self.kubeconfig.is_none() && self.context.is_none() => {
                Config::incluster().or(Err(error))
            }
            Err(error) => Err(error),
        };
        let mut config = config.map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?;
        if self.impersonate.is_some() {
            config.auth_info.impersonate.clone_from(&self.impersonate);
            config.auth_info.impersonate_groups = Some(self.as_group.clone());
        }
        let server = config.cluster_url.to_string();
        let client = Client::try_from(config).context("cannot use the kubeconfig")?;
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Node"));
        Ok(Cluster {
            nodes: Api::all_with(client, &resource),
            prefix: format!("{domain}/"),
            timeout: Some(self.request_timeout)
                .filter(|it| !it.is_zero())
                .unwrap_or(Duration::MAX),
            server,
        })
    }
}

impl Cluster {
    /// Makes a request that needs the permission `verb` on Nodes.
    pub async fn request<T>(
        &self,
        verb: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let late = |_| {
            anyhow!(
                "the API server at {} did not answer in {:?}",
                self.server,
                self.timeout
            )
        };
        let answer = timeout(self.timeout, request).await.map_err(late)?;
        answer.map_err(|error| self.describe(verb, &error))
    }

    pub fn describe(&self, verb: &str, error: &kube::Error) -> anyhow::Error {
        match error {
            kube::Error::Api(status) => match status.code {
                401 => anyhow!("the API server does not accept your credentials; log in again"),
                403 => anyhow!(
                    "this needs the permission to {verb} nodes: {}",
                    status.message
                ),
                _ => anyhow!("{}", status.message),
            },
            _ => {
                let causes = iter::successors(Some(error as &dyn Error), |&error| error.source());
                let cause = causes.last().unwrap_or(error);
                anyhow!("cannot {verb} nodes at {}: {cause}", self.server)
            }
        }
    }

    /// Lists the Nodes page by page, and keeps what `read` makes of each.
    pub async fn list<T>(
        &self,
        selector: Option<&str>,
        read: impl Fn(Node) -> T,
    ) -> Result<Vec<T>> {
        let (mut params, mut all) = (ListParams::default().limit(PAGE), Vec::new());
        params.label_selector = selector.map(Into::into);
        loop {
            let page = self.request("list", self.nodes.list(&params)).await?;
            all.extend(page.items.into_iter().map(&read));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }
}
