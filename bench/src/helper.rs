//! What must run in a process of its own: this program, started again.

use std::{
    env,
    io::{self, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use node_health_agent::{
    agent::runtime,
    sensors::support::netlink::{self, Socket},
};
use node_health_tests::{Lab, Process, command};
use rustix::io::Errno;

use crate::{
    client,
    latency::{grpc_relay, same_patch, xid},
    network::{self, Cable},
    probes, tax,
};

#[derive(clap::Subcommand)]
pub enum Helper {
    /// The bare netlink reader: sends one byte for each change of one link's carrier
    #[command(hide = true)]
    Relay { index: u32, socket: PathBuf },
    /// The same, but it sends a status over gRPC
    #[command(hide = true)]
    GrpcRelay { index: u32, socket: PathBuf },
    /// The same, but it patches a Node
    #[command(hide = true)]
    Patcher { index: u32, kubeconfig: PathBuf },
    /// The same, but with the agent's own patches
    #[command(hide = true)]
    SamePatcher { index: u32, kubeconfig: PathBuf },
    /// In a guest, the bare reader of the kernel log: patches a Node at each Xid
    #[command(hide = true)]
    XidPatcher,
    /// In a guest, gives the fault module each line that comes from this address
    #[command(hide = true)]
    Logger { address: String },
    /// Prints what a spawn takes
    #[command(hide = true)]
    Spawner,
    /// Prints the runs of an agent's probes during a script
    #[command(hide = true)]
    Counter { pid: u32, script: String },
}

impl Helper {
    pub fn run(&self) -> Result<()> {
        match self {
            Self::Relay { index, socket } => {
                let mut client = UnixStream::connect(socket)?;
                follow(*index, |carrier| Ok(client.write_all(&[carrier.into()])?))
            }
            Self::Patcher { index, kubeconfig } => {
                let runtime = runtime()?;
                let nodes = runtime.block_on(client::nodes(kubeconfig))?;
                let patch = |carrier: bool| {
                    let links = [(client::LINK, !carrier)];
                    runtime.block_on(client::mark(&nodes, client::BARE_NODE, &links))
                };
                patch(true)?;
                follow(*index, patch)
            }
            Self::GrpcRelay { index, socket } => grpc_relay::serve(*index, socket),
            Self::SamePatcher { index, kubeconfig } => {
                same_patch::patch_at_each(*index, kubeconfig)
            }
            Self::XidPatcher => xid::patch_at_each(),
            Self::Logger { address } => xid::log_on_request(address),
            Self::Spawner => tax::print_spawn_time(),
            Self::Counter { pid, script } => probes::print_runs(*pid, script),
        }
    }
}

pub fn this_program() -> Result<Command> {
    Ok(command(env::current_exe()?))
}

/// Starts a relay or `patcher` for this cable. It reads the netlink socket as its standard input.
///
/// `to` is where it reports: the relay's socket, or the patcher's kubeconfig.
pub fn start(lab: &Lab, name: &str, cable: &Cable, to: &Path, netlink: Socket) -> Result<Process> {
    let mut helper = this_program()?;
    helper.arg(name).arg(cable.index.to_string()).arg(to);
    helper.stdin(netlink.as_fd().try_clone_to_owned()?);
    let log = lab.path(&format!("{name}.log"));
    Ok(Process::spawn(&mut helper, &log))
}

/// Calls `tell` at each change of the carrier of the link with this index.
pub fn follow(index: u32, mut tell: impl FnMut(bool) -> Result<()>) -> Result<()> {
    let (socket, mut buffer, mut last) = (io::stdin(), vec![0; 32 * 1024], true);
    loop {
        let length = match rustix::io::read(&socket, &mut buffer[..]) {
            Err(Errno::NOBUFS) => continue,
            length => length?,
        };
        for (_, payload) in netlink::messages(&buffer[..length]) {
            if network::carrier_in(payload) == Some((index, !last)) {
                last = !last;
                tell(last)?;
            }
        }
    }
}
