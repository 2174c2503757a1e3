//! The agent's own socket: `nodehealth.v1`, the command line's service, and metrics.

use axum::Router;
use futures_util::stream::BoxStream;
use node_health_api::proto::{
    encoded::health_server::{self, HealthServer},
    v1,
};
use prost::bytes::Bytes;
use tonic::{Request, Response, server::NamedService, service::Routes};
use tonic_reflection::server::Builder as Reflection;

use super::{
    internal, metrics, operator,
    server::{self, MAX_REQUEST_BYTES},
    socket::Socket,
    status_encoder::StatusEncoder,
    streams::{self, Watchers},
    tenant,
};
use crate::hub::{Handle, Snapshots};

pub const DEFAULT_SOCKET: &str = "/run/node-health/health.sock";

/// Clients that connect before the first status is ready wait for it.
pub async fn serve(socket: Socket, hub: Handle) -> anyhow::Result<()> {
    let snapshots = hub.snapshots().await;
    let service = Health {
        snapshots: snapshots.clone(),
        watchers: Watchers::default(),
        encoder: StatusEncoder::default(),
    };
    let service = HealthServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES);
    let routes = Routes::new(service)
        .add_service(operator::service(hub.clone()))
        .add_service(tenant::service(&hub))
        .add_service(internal::service(hub.clone(), snapshots));
    let descriptors = [v1::DESCRIPTORS, v1::TENANT_DESCRIPTORS];
    let router = router::<HealthServer<Health>>(routes, &descriptors, metrics::router(&hub));
    socket.serve_in_place(router.await?).await
}

/// Joins gRPC and HTTP routes, and adds reflection and the standard `grpc.health.v1`.
///
/// `grpc.health.v1` reports the service `S` as serving. It describes the agent, not the node.
pub async fn router<S: NamedService>(
    grpc: Routes,
    descriptors: &[&'static [u8]],
    http: Router,
) -> anyhow::Result<Router> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<S>().await;
    let grpc = grpc.add_service(health.max_decoding_message_size(MAX_REQUEST_BYTES));
    let descriptors = [descriptors, &[tonic_health::pb::FILE_DESCRIPTOR_SET]].concat();
    let grpc = with_reflection(grpc, &descriptors)?.into_axum_router();
    Ok(grpc.merge(http).fallback(server::not_found))
}

/// Adds both versions of reflection, since clients are split between them.
pub fn with_reflection(routes: Routes, descriptors: &[&'static [u8]]) -> anyhow::Result<Routes> {
    let register = Reflection::register_encoded_file_descriptor_set;
    let sets = descriptors.iter().copied();
    let builder = || sets.clone().fold(Reflection::configure(), register);
    let (v1, v1alpha) = (builder().build_v1()?, builder().build_v1alpha()?);
    Ok(routes
        .add_service(v1.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(v1alpha.max_decoding_message_size(MAX_REQUEST_BYTES)))
}

struct Health {
    snapshots: Snapshots,
    watchers: Watchers,
    encoder: StatusEncoder,
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, tonic::Result<Bytes>>;

    async fn get(&self, _: Request<v1::GetRequest>) -> tonic::Result<Response<Bytes>> {
        Ok(Response::new(self.encoder.encode(&self.snapshots.latest())))
    }

    async fn watch(
        &self,
        request: Request<v1::WatchRequest>,
    ) -> tonic::Result<Response<Self::WatchStream>> {
        let (permit, encoder) = (self.watchers.take(&request)?, self.encoder.clone());
        Ok(streams::changes(
            self.snapshots.clone(),
            permit,
            move |it| encoder.encode(it),
        ))
    }
}
