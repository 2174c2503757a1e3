//! A TCP listener for clients that we do not trust, serving HTTP/1 and HTTP/2.
//!
//! A newcomer is always heard. Requests are limited to fewer than connections, so a full
//! listener has an idle connection to close, and the kubelet's probes count against no limit.
//! Otherwise anyone who can hold sockets open could get the agent restarted.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::Router;
use tokio::{net::TcpListener, sync::Semaphore};

use super::{
    ACCEPT_PAUSE, Access, MAX_CONNECTIONS,
    access::Keyring,
    connection::{Connection, Site},
};

/// Requests being answered, streams included.
pub const MAX_REQUESTS: usize = 96;
const _: () = assert!(MAX_REQUESTS < MAX_CONNECTIONS);

pub struct Listener {
    socket: TcpListener,
    site: Arc<Site>,
}

impl Listener {
    /// Reads the keys first, so that the port is never open without them.
    ///
    /// The paths in `probes` are served to anyone: a kubelet has no certificate or token.
    pub async fn bind(
        address: SocketAddr,
        access: Access,
        router: Router,
        probes: &'static [&str],
    ) -> Result<Self> {
        let load = move || Keyring::load(access, !probes.is_empty());
        let keyring = tokio::task::spawn_blocking(load).await??;
        let socket = TcpListener::bind(address).await;
        let socket = socket.with_context(|| format!("cannot listen on {address}"))?;
        let requests = Arc::new(Semaphore::new(MAX_REQUESTS));
        let site = Arc::new(Site {
            router,
            probes,
            keyring,
            requests,
        });
        Ok(Self { socket, site })
    }

    /// Dropping the future closes the port and every connection.
    pub async fn serve(self) {
        let mut open: Vec<Connection> = Vec::new();
        loop {
            let stream = match self.socket.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::debug!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            open.retain(Connection::is_open);
            if open.len() >= MAX_CONNECTIONS {
                let idle = open.iter().enumerate();
                let idle =
                    idle.filter_map(|(index, connection)| Some((connection.idle_since()?, index)));
                if let Some((_, longest)) = idle.min() {
                    open.swap_remove(longest);
                }
            }
            open.push(Connection::spawn(stream, self.site.clone()));
            // Lets each newcomer be read before a burst behind it can push it out.
            tokio::task::yield_now().await;
        }
    }
}
