//! A second baseline: the bare relay, but it sends the agent's own messages over gRPC. It judges
//! nothing, so it shows what the public protocol alone costs.

use std::{fs, io, os::fd::AsFd, path::Path};

use anyhow::Result;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use node_health_agent::{agent::runtime, sensors::support::netlink};
use node_health_api::proto::v1::{
    GetRequest, Status, WatchRequest,
    health_client::HealthClient,
    health_server::{Health, HealthServer},
};
use node_health_tests::{Agent, Health as _, Lab, wait};
use prost::Message;
use rustix::{
    io::Errno,
    net::{RecvFlags, recv},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::UnixListener,
};
use tonic::{Request, Response, transport::Server};

use super::{CONFIG, Links, Rig};
use crate::{
    Options,
    client::{self, Client},
    network,
};

pub(super) fn compare(lab: &Lab, links: &Links, options: &Options) -> Result<()> {
    let (agent, socket) = (Agent::with_config(lab, CONFIG), lab.path("grpc-relay"));
    for (carrier, state) in [(false, "unhealthy"), (true, "healthy")] {
        links.timed.set(carrier)?;
        agent.wait_state(state);
        let get = async {
            anyhow::Ok(
                HealthClient::new(client::channel(&agent.socket()).await?)
                    .get(GetRequest {})
                    .await?,
            )
        };
        fs::write(
            socket.with_extension(carrier.to_string()),
            runtime()?.block_on(get)?.get_ref().encode_to_vec(),
        )?;
    }
    let (bare_links, _relay) = Links::with_baseline(lab, "grpc-relay", &socket)?;
    wait::until("the relay's socket", || socket.exists(), |exists| *exists);
    let rig = Rig {
        baseline: "gRPC relay",
        agent: &agent,
        sides: [
            (links, Client::watch(&agent.socket())?),
            (&bare_links, Client::watch(&socket)?),
        ],
    };
    rig.compare("To a Watch client, beside gRPC alone", options.trials(500))?
        .report("median", 0.5, None);
    Ok(())
}

struct Relay {
    index: u32,
    /// Without carrier, and with it.
    messages: [Status; 2],
}

/// Runs in the helper's process, whose standard input is the netlink socket.
pub fn serve(index: u32, socket: &Path) -> Result<()> {
    let read = |carrier: bool| {
        anyhow::Ok(Status::decode(
            &fs::read(socket.with_extension(carrier.to_string()))?[..],
        )?)
    };
    let relay = Relay {
        index,
        messages: [read(false)?, read(true)?],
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
    type WatchStream = BoxStream<'static, tonic::Result<Status>>;

    async fn get(&self, _: Request<GetRequest>) -> tonic::Result<Response<Status>> {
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
        let (index, messages) = (self.index, self.messages.clone());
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
