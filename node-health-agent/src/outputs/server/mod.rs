//! Serves gRPC and HTTP on one listener, within limits.
//!
//! This file serves the Unix sockets, whose clients are root. [`tcp`] serves strangers.

mod access;
mod connection;
mod refusal;
pub mod tcp;

use std::{io, time::Duration};

use axum::Router;
use http::HeaderMap;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::JoinSet,
    time::{sleep, timeout},
};

pub use self::access::Access;
use self::refusal::{Refusal, is_grpc};

pub const MAX_CONNECTIONS: usize = 128;
pub const MAX_REQUEST_BYTES: usize = 16 * 1024;

/// Connections past the limit that are told so. Any more are closed.
const MAX_REFUSALS: usize = 32;
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// Out of files, `accept` fails at once and would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const MAX_STREAMS: u32 = 32;
/// What is held for a stream that does not read, besides the message in hand.
const SEND_BUFFER_BYTES: usize = 16 * 1024;

/// Serves each connection that `accept` gives, until it is dropped.
pub async fn serve<S, F>(accept: impl Fn() -> F, router: Router)
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    F: Future<Output = io::Result<S>>,
{
    let (mut connections, mut refusals) = (JoinSet::new(), JoinSet::new());
    loop {
        tokio::select! {
            biased;
            Some(_) = connections.join_next() => {}
            Some(_) = refusals.join_next() => {}
            stream = accept() => match stream {
                Ok(stream) if connections.len() < MAX_CONNECTIONS => {
                    connections.spawn(converse(stream, router.clone()));
                }
                Ok(stream) if refusals.len() < MAX_REFUSALS => {
                    refusals.spawn(timeout(REFUSAL_TIME, converse(stream, Router::new().fallback(refuse))));
                }
                Ok(_) => {}
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

fn protocols() -> Builder<TokioExecutor> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .max_buf_size(MAX_REQUEST_BYTES);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_REQUEST_BYTES as u32)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .initial_stream_window_size(65_535)
        .initial_connection_window_size(65_535);
    builder
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, router: Router) {
    let builder = protocols();
    let served = builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    if let Err(error) = served.await {
        tracing::debug!("a connection ended: {error}");
    }
}

async fn refuse(headers: HeaderMap) -> axum::response::Response {
    Refusal::Connections.response(is_grpc(&headers))
}

/// For a router with both protocols. gRPC's own fallback is a 200, which `curl -f` takes for fine.
pub async fn not_found(headers: HeaderMap) -> axum::response::Response {
    Refusal::NotFound.response(is_grpc(&headers))
}
