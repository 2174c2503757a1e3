//! The tenant view's listener. It does not route the operator's services at all.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{Router, extract::State, response::IntoResponse, routing::get};
use futures_util::stream::BoxStream;
use http::{
    StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE},
};
use node_health_api::{
    TenantView,
    proto::v1::{self, TenantGetRequest, tenant_server::TenantServer},
    text,
};
use node_health_core::{config::TenantConfig, engine::tenant};
use tonic::{Request, Response, service::Routes};

use super::{
    grpc,
    server::{Access, MAX_REQUEST_BYTES, tcp::Listener},
    streams::{self, Watchers},
};
use crate::hub::{Handle, Snapshot};

/// A Secret may be mounted, or a port freed, some time after the config asks for it.
const RETRY: Duration = Duration::from_secs(2);

/// Binds at once, so that a bad address fails the start, and serves in the background.
pub async fn start(hub: &Handle) -> Result<()> {
    let section = hub.config().borrow().tenant.clone();
    let listener = bind(hub, &section).await?;
    tokio::spawn(follow(hub.clone(), section, listener));
    Ok(())
}

/// Serves, and rebinds when the `tenant` section changes. The old listener closes first, so that
/// no client is served under the old access rules.
async fn follow(hub: Handle, mut section: TenantConfig, mut first: Option<Listener>) {
    let mut config = hub.config();
    loop {
        section = tokio::select! {
            () = serve(&hub, &section, first.take()) => return,
            changed = config.wait_for(|config| config.tenant != section) => match changed {
                Ok(config) => config.tenant.clone(),
                Err(_) => return,
            },
        };
    }
}

/// Serves on `bound`, or else keeps trying to bind. It never returns.
async fn serve(hub: &Handle, section: &TenantConfig, bound: Option<Listener>) {
    if let Some(listener) = bound {
        return listener.serve().await;
    }
    loop {
        let result = bind(hub, section).await;
        let warning = result
            .as_ref()
            .err()
            .map(|error| text::clean(&format!("{error:#}"), 512));
        hub.warn("tenant", warning).await;
        match result {
            Ok(Some(listener)) => listener.serve().await,
            Ok(None) => std::future::pending().await,
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    }
}

async fn bind(hub: &Handle, section: &TenantConfig) -> Result<Option<Listener>> {
    let Some(address) = section.listen else {
        return Ok(None);
    };
    let access = Access {
        tls_cert: section.tls_cert.clone(),
        tls_client_ca: section.tls_client_ca.clone(),
        bearer_token: section.bearer_token.clone(),
    };
    let listener = Listener::bind(address, access, router(hub).await?, &[]).await;
    listener.map(Some).context("the tenant view is not served")
}

async fn router(hub: &Handle) -> Result<Router> {
    let http = Router::new()
        .route("/v1/health", get(json))
        .route("/latest/meta-data/health", get(json))
        .with_state(hub.clone());
    let routes = Routes::new(service(hub));
    grpc::router::<TenantServer<Tenant>>(routes, &[v1::TENANT_DESCRIPTORS], http).await
}

async fn view(hub: &Handle) -> TenantView {
    // Wait for the hub, so that a stuck agent times out and does not report a stale "healthy".
    hub.visit(|_| ()).await;
    tenant::view(&hub.snapshots().await.latest().status)
}

async fn json(State(hub): State<Handle>) -> Result<impl IntoResponse, StatusCode> {
    let body = serde_json::to_string(&view(&hub).await);
    let body = body.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    let content_type = (CONTENT_TYPE, "application/json");
    // A cache could go on saying "healthy" after the node has failed.
    Ok(([content_type, (CACHE_CONTROL, "no-store")], body + "\n"))
}

pub fn service(hub: &Handle) -> TenantServer<Tenant> {
    let tenant = Tenant {
        hub: hub.clone(),
        watchers: Watchers::default(),
    };
    TenantServer::new(tenant).max_decoding_message_size(MAX_REQUEST_BYTES)
}

pub struct Tenant {
    hub: Handle,
    watchers: Watchers,
}

#[tonic::async_trait]
impl v1::tenant_server::Tenant for Tenant {
    type WatchStream = BoxStream<'static, tonic::Result<v1::TenantView>>;

    async fn get(&self, _: Request<TenantGetRequest>) -> tonic::Result<Response<v1::TenantView>> {
        Ok(Response::new(encode(view(&self.hub).await)))
    }

    async fn watch(
        &self,
        request: Request<v1::TenantWatchRequest>,
    ) -> tonic::Result<Response<Self::WatchStream>> {
        let permit = self.watchers.take(&request)?;
        // Compare views, not statuses, so that a hidden change sends the tenant no message.
        let view = |it: &Arc<Snapshot>| encode(tenant::view(&it.status));
        Ok(streams::changes(self.hub.snapshots().await, permit, view))
    }
}

fn encode(view: TenantView) -> v1::TenantView {
    let alerts = view.alerts.into_iter().map(|alert| v1::TenantAlert {
        id: alert.id.into(),
        message: alert.message,
        severity: alert.severity.as_str().into(),
    });
    v1::TenantView {
        state: view.state.as_str().into(),
        alerts: alerts.collect(),
    }
}
