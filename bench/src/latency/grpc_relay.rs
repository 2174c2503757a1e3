//! A second baseline: the bare relay, but it sends the agent's own messages over gRPC. It judges
//! and encodes nothing, so it shows what the public protocol alone costs.

use std::{
    fs, io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use anyhow::Result;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use node_health_agent::{agent::runtime, sensors::support::netlink};
use node_health_api::proto::{
    encoded::health_server::{Health, HealthServer},
    v1::{GetRequest, Status, WatchRequest, health_client::HealthClient},
};
use node_health_tests::{Agent, Lab, wait};
use prost::{Message, bytes::Bytes};
use rustix::{
    io::Errno,
    net::{RecvFlags, recv},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::UnixListener,
};
use tonic::{Request, Response, transport::Server};

use super::{CONFIG, Links, Rig, load};
use crate::{
    Options,
    client::{self, Client, LINK},
    network,
};

pub(super) fn compare(lab: &Lab, links: &Links, options: &Options) -> Result<()> {
    let (agent, socket) = (Agent::with_config(lab, CONFIG), lab.path("grpc-relay"));
    let (bare_links, _relay) = Links::with_baseline(lab, "grpc-relay", &socket)?;
    wait::until("the relay's socket", || socket.exists(), |exists| *exists);
    let compare = |title, trials| {
        let ours = Client::watch(&agent.socket())?;
        for carrier in [false, true] {
            links.timed.set(carrier)?;
            ours.wait_link(LINK, !carrier)?;
            let status = runtime()?.block_on(get(&agent.socket()))?;
            fs::write(message_file(&socket, carrier), status.encode_to_vec())?;
        }
        let rig = Rig {
            baseline: "gRPC relay",
            agent: &agent,
            sides: [(links, ours), (&bare_links, Client::watch(&socket)?)],
        };
        rig.compare(title, options.trials(trials))?
            .report("median", 0.5, None);
        Ok(())
    };
    compare("To a Watch client, beside gRPC alone", 500)?;
    load::during([&links.others, &bare_links.others], || {
        // So that the statuses have the storm's alerts.
        sleep(Duration::from_secs(1));
        compare("To a Watch client, under load, beside gRPC alone", 300)
    })?;
    Ok(())
}

async fn get(socket: &Path) -> Result<Status> {
    let mut health = HealthClient::new(client::channel(socket).await?);
    Ok(health.get(GetRequest {}).await?.into_inner())
}

fn message_file(socket: &Path, carrier: bool) -> PathBuf {
    socket.with_extension(carrier.to_string())
}

struct Relay {
    index: u32,
    socket: PathBuf,
}

/// Runs in the helper's process, whose standard input is the netlink socket.
pub fn serve(index: u32, socket: &Path) -> Result<()> {
    let relay = Relay {
        index,
        socket: socket.into(),
    };
    runtime()?.block_on(async {
        let accept =
            async |listener: UnixListener| Some((listener.accept().await.map(|it| it.0), listener));
        let clients = stream::unfold(UnixListener::bind(socket)?, accept);
        Ok(Server::builder()
            .serve_with_incoming(HealthServer::new(relay), clients)
            .await?)
    })
}

#[tonic::async_trait]
impl Health for Relay {
    type WatchStream = BoxStream<'static, tonic::Result<Bytes>>;

    async fn get(&self, _: Request<GetRequest>) -> tonic::Result<Response<Bytes>> {
        Err(tonic::Status::unimplemented("only Watch is timed"))
    }

    async fn watch(&self, _: Request<WatchRequest>) -> tonic::Result<Response<Self::WatchStream>> {
        // SAFETY: the descriptor is this value's own, and is never swapped.
        let socket = unsafe {
            AsyncFd::register_with_interest(
                io::stdin().as_fd().try_clone_to_owned()?,
                Interest::READABLE,
            )
        };
        let read = |carrier| fs::read(message_file(&self.socket, carrier)).map(Bytes::from);
        let (index, messages) = (self.index, [read(false)?, read(true)?]);
        let start = (socket.map_err(io::Error::from)?, vec![0; 32 * 1024], true);
        let changes = stream::unfold(start, move |(socket, mut buffer, last)| async move {
            loop {
                let receive = |socket: &_| match recv(socket, &mut buffer[..], RecvFlags::DONTWAIT)
                {
                    Err(Errno::NOBUFS) => Ok(0),
                    result => Ok(result?.0),
                };
                let length = socket.async_io(Interest::READABLE, receive).await.ok()?;
                if netlink::messages(&buffer[..length])
                    .any(|(_, it)| network::carrier_in(it) == Some((index, !last)))
                {
                    return Some((!last, (socket, buffer, !last)));
                }
            }
        });
        let statuses = stream::iter([true])
            .chain(changes)
            .map(move |carrier| Ok(messages[usize::from(carrier)].clone()));
        Ok(Response::new(statuses.boxed()))
    }
}
