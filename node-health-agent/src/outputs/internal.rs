//! What only the command line asks for: the full status, the event stream, explanations and the history.

use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt};
use node_health_api::proto::internal::{
    EventsRequest, Json, Nothing,
    cli_server::{Cli, CliServer},
};
use node_health_core::model::Span;
use serde::Serialize;
use tonic::{Request, Response, Status};

use super::{server::MAX_REQUEST_BYTES, streams::StreamLimit};
use crate::hub::{Handle, Snapshots};

const MAX_EVENT_READERS: usize = 8;

pub struct Service {
    hub: Handle,
    snapshots: Snapshots,
    readers: StreamLimit,
}

pub fn service(hub: Handle, snapshots: Snapshots) -> CliServer<Service> {
    let service = Service {
        hub,
        snapshots,
        readers: StreamLimit::new(MAX_EVENT_READERS, "event readers"),
    };
    CliServer::new(service).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl Cli for Service {
    type EventsStream = BoxStream<'static, tonic::Result<Json>>;

    async fn status(&self, _: Request<Nothing>) -> tonic::Result<Response<Json>> {
        json(&self.snapshots.latest().status).map(Response::new)
    }

    async fn events(
        &self,
        request: Request<EventsRequest>,
    ) -> tonic::Result<Response<Self::EventsStream>> {
        let permit = self.readers.take()?;
        let since = Span(Duration::from_millis(request.into_inner().since_millis));
        let lines = self.hub.clone().follow(since).await.map(move |line| {
            // Moves the permit into the stream, so that it is held until the stream is dropped.
            let _held = &permit;
            json(&line)
        });
        Ok(Response::new(lines.boxed()))
    }

    async fn explain(&self, _: Request<Nothing>) -> tonic::Result<Response<Json>> {
        json(&self.hub.explain().await).map(Response::new)
    }

    async fn history(&self, _: Request<Nothing>) -> tonic::Result<Response<Json>> {
        json(&self.hub.visit(|hub| hub.engine.history()).await).map(Response::new)
    }
}

fn json(value: &impl Serialize) -> tonic::Result<Json> {
    serde_json::to_vec(value)
        .map(|json| Json { json })
        .map_err(|error| Status::internal(error.to_string()))
}
