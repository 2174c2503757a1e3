//! The time from a logged Xid until a watcher of the Node learns of it.
//!
//! Only a guest's kernel log may be written to, so both sides run emulated. Each has a guest of its
//! own, so that neither wakes for the other's lines, and they take turns.

use std::{
    env,
    fs::{File, OpenOptions},
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use node_health_agent::agent::runtime;
use node_health_tests::{
    ApiServer, Guest, GuestAgent, Kernel, Lab,
    api_server::ADMIN_TOKEN,
    faults::{self, RECOVERED},
};

use super::Comparison;
use crate::{
    Options,
    client::{self, BARE_NODE, Client},
};

/// As in the label of the fault module's first GPU.
const GPU: &str = "0001_3b_01_0";

/// The agent sums the repeats of a line for 250 ms, so each trial waits for longer.
const REST: Duration = Duration::from_millis(300);

/// Each guest has translated the code that it needs after so many trials.
const WARM_UP: usize = 5;

struct Side {
    guest: Guest,
    logger: TcpStream,
    client: Client,
}

impl Side {
    /// `number` picks its tap and its subnet.
    fn new(lab: &Lab, api: &ApiServer, number: u8, node: &str) -> Result<Self> {
        let (tap, host) = (
            format!("tap{number}"),
            format!("198.51.100.{}", 4 * number + 1),
        );
        lab.ip(&format!("tuntap add {tap} mode tap"));
        lab.ip(&format!("address add {host}/30 dev {tap}"));
        lab.ip(&format!("link set {tap} up"));
        api.create_node(node);
        let guest = Guest::builder(&Kernel::newest())
            .with_agent()
            .fault_module()
            .tap(&tap);
        let guest = guest.program_at(&env::current_exe()?, "/bin/bench");
        let guest = guest
            .file("/kubeconfig", api.kubeconfig_text(ADMIN_TOKEN))
            .boot();
        faults::cause(&guest, "nvidia 8");
        let listener = TcpListener::bind((host.as_str(), 0))?;
        let script = format!(
            "ip address add 198.51.100.{}/30 dev eth0; ip link set eth0 up
            ip route add default via {host}
            bench logger {} >/logger.log 2>&1 &",
            4 * number + 2,
            listener.local_addr()?,
        );
        guest.sh(&script).ok();
        Ok(Self {
            guest,
            logger: listener.accept()?.0,
            client: Client::node(&api.kubeconfig(), node)?,
        })
    }

    /// Returns the seconds until the watcher saw the GPU as `faulty`, or not.
    fn log(&mut self, code: u32, text: &str, faulty: bool) -> Result<f64> {
        sleep(REST / 2);
        let command = faults::xid(1, code, text) + "\n";
        self.logger.write_all(command.as_bytes())?;
        self.logger.read_exact(&mut [0])?;
        let logged = Instant::now();
        Ok((self.client.wait_link(GPU, faulty)? - logged).as_secs_f64())
    }

    fn clear(&mut self) -> Result<()> {
        self.guest.sh("node-health alert clear GpuFault").ok();
        sleep(REST / 2);
        self.client.wait_link(GPU, false).map(drop)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let lab = Lab::new();
    // The audit log would slow both sides, and so flatter the ratio.
    let api = ApiServer::with(&lab, "192.0.2.1", &["--audit-log-path="]);
    let mut sides = [
        Side::new(&lab, &api, 0, "ours")?,
        Side::new(&lab, &api, 1, BARE_NODE)?,
    ];
    let args = "--node-name ours --kubeconfig /kubeconfig";
    drop(GuestAgent::start_with(&sides[0].guest, "{}", "", args));
    sides[1]
        .guest
        .sh("bench xid-patcher >/patcher.log 2>&1 &")
        .ok();
    api.wait_condition("ours", "GPUProblem", "False");
    api.wait_condition(BARE_NODE, "LinkDown", "False");

    let mut times = Vec::new();
    for trial in 0..WARM_UP + options.trials(200) {
        let mut both = [0.0; 2];
        for side in [trial % 2, 1 - trial % 2] {
            both[side] = sides[side].log(48, "pid=7, name=train, An uncorrectable error", true)?;
            // After two resets, only an operator ends a GPU's fault.
            match side {
                0 => sides[side].clear()?,
                _ => _ = sides[side].log(154, RECOVERED, false)?,
            }
        }
        times.push(both);
    }
    let comparison = Comparison::new("To a Node watcher", "bare PATCH", &times[WARM_UP..]);
    comparison.report("median", 0.5, Some(1.5));
    comparison.report("p90", 0.9, None);
    Ok(())
}

/// Answers each command just before it is carried out, so that its way to the guest is not timed.
pub fn log_on_request(address: &str) -> Result<()> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    let mut module = OpenOptions::new().write(true).open("/proc/fault")?;
    for command in BufReader::new(stream.try_clone()?).lines() {
        let command = command?;
        stream.write_all(&[0])?;
        module.write_all(command.as_bytes())?;
    }
    Ok(())
}

pub fn patch_at_each() -> Result<()> {
    let runtime = runtime()?;
    let nodes = runtime.block_on(client::nodes(Path::new("/kubeconfig")))?;
    let patch = |faulty| runtime.block_on(client::mark(&nodes, BARE_NODE, &[(GPU, faulty)]));
    patch(false)?;
    for record in BufReader::new(File::open("/dev/kmsg")?).lines() {
        if let Some((_, xid)) = record?.split_once(";NVRM: Xid ") {
            patch(xid.contains("): 48,"))?;
        }
    }
    Ok(())
}
