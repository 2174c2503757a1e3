//! What the agent costs at its start and at rest, beside Prometheus's node exporter.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use node_health_agent::agent::runtime;
use node_health_api::proto::v1::{GetRequest, health_client::HealthClient};
use node_health_tests::{Agent, ApiServer, Health, Lab, Process, agent::Builder, command, wait};

use crate::{
    Options, client,
    network::Cable,
    report::{self, MIB, median_and_max, size, time},
    samples::Samples,
    usage,
};

const CONFIG: &str = "links: {include: ['eth*']}";
const NODE: &str = "node";
const EXPORTER: &str = "127.0.0.1:9100";
const LISTEN: &str = "127.0.0.1:9464";
const SCRAPE_SECONDS: u64 = 15;

/// The requests of the chart's probes and of Prometheus, each with its period in seconds.
const REQUESTS: [(&str, &str, u64); 4] = [
    (LISTEN, "/readyz", 10),
    (LISTEN, "/healthz", 30),
    (LISTEN, "/metrics", SCRAPE_SECONDS),
    (EXPORTER, "/metrics", SCRAPE_SECONDS),
];

fn agent_on(lab: &Lab, api: &ApiServer) -> Builder {
    let agent = Agent::builder(lab).config(CONFIG);
    agent.kubernetes(NODE, &api.kubeconfig())
}

fn node(lab: &Lab) -> Result<ApiServer> {
    Cable::many(lab, "eth", 8)?;
    let api = ApiServer::new(lab);
    api.create_node(NODE);
    Ok(api)
}

fn exporter(lab: &Lab) -> Process {
    let mut exporter = command("prometheus-node-exporter");
    exporter.arg(format!("--web.listen-address={EXPORTER}"));
    Process::spawn(&mut exporter, &lab.path("exporter.log"))
}

fn scrape() -> Result<()> {
    get(EXPORTER, "/metrics")
}

/// Asks for gzip, as Prometheus does.
fn get(address: &str, path: &str) -> Result<()> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nAccept-Encoding: gzip\r\n\r\n").as_bytes())?;
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply)?;
    ensure!(reply.starts_with(b"HTTP/1.0 200"), "{address}{path} failed");
    Ok(())
}

pub fn at_rest(options: &Options) -> Result<()> {
    let lab = Lab::new();
    let api = node(&lab)?;
    let (agent, exporter) = (agent_on(&lab, &api).start(), exporter(&lab));
    api.wait_condition(NODE, "NetworkLinkProblem", "False");
    api.create_node("deployed");
    let deployed = Agent::builder(&lab).config(CONFIG);
    let deployed = deployed.args(["--listen", LISTEN]);
    let deployed = deployed.kubernetes("deployed", &api.kubeconfig()).start();
    wait::ok("the node exporter", scrape);
    // By then the agent has freed what only its start needed.
    sleep(Duration::from_secs(15));

    let all = |read: &dyn Fn(u32) -> Result<f64>| {
        let [ours, theirs, deployed] = [agent.pid(), exporter.pid(), deployed.pid()].map(read);
        anyhow::Ok([ours?, theirs?, deployed?])
    };
    let (began, before) = (Instant::now(), all(&usage::cpu)?);
    for second in (0..options.trials(120) as u64).step_by(5) {
        for (address, path, every) in REQUESTS {
            if second % every == 0 {
                get(address, path)?;
            }
        }
        sleep(Duration::from_secs(5));
    }
    let (minutes, after) = (began.elapsed().as_secs_f64() / 60.0, all(&usage::cpu)?);

    let theirs = |figure| format!("{figure} (node exporter)");
    let [ours, other, resident] = all(&|pid| usage::memory(pid, "VmRSS"))?;
    let met = ours <= 20.0 * MIB;
    report::judged("Resident", size(ours), theirs(size(other)), "20 MiB", met);
    let [ours, other, _] = all(&|pid| usage::memory(pid, "RssAnon"))?;
    report::judged(
        "Of that, not file pages",
        size(ours),
        size(other),
        "5 MiB",
        ours <= 5.0 * MIB,
    );
    let locked = usage::descriptor_values(agent.pid(), "memlock")?;
    let locked = locked.iter().sum::<u64>() as f64;
    report::figure("eBPF maps and programs", size(locked), "");
    let [ours, other, busy] = [0, 1, 2].map(|side| (after[side] - before[side]) / minutes);
    report::judged(
        "CPU a minute",
        time(ours),
        theirs(time(other)),
        "5 ms",
        ours <= 0.005,
    );
    report::judged(
        "CPU a minute, when probed and scraped",
        time(busy),
        theirs(time(other)),
        "8 ms",
        busy <= 0.008,
    );
    report::figure("Resident, when probed and scraped", size(resident), "");

    // A fault and a `status` page in code that an idle agent has not yet run.
    lab.ip("link set far-eth0 down");
    api.wait_condition(NODE, "NetworkLinkProblem", "True");
    agent.wait_alert("LinkDown");
    sleep(Duration::from_secs(1));
    let used = usage::memory(agent.pid(), "VmRSS")?;
    let measure = "Resident after a fault and a `status`";
    report::figure(measure, size(used), "");
    Ok(())
}

pub fn start(options: &Options) -> Result<()> {
    let lab = Lab::new();
    let api = node(&lab)?;
    let runtime = runtime()?;
    let socket = lab.path("health.sock");
    let verdict = async || {
        let mut health = HealthClient::new(client::channel(&socket).await?);
        let state = health.get(GetRequest {}).await?.into_inner().state;
        ensure!(state == "healthy", "the first verdict is {state}");
        Ok(())
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..options.trials(20) {
        let agent = agent_on(&lab, &api).args(["--socket"]).args([&socket]);
        let spawn = || Process::spawn(&mut agent.command(), &lab.path("agent.log"));
        ours.push(first_answer(spawn, || runtime.block_on(verdict()))?);
        theirs.push(first_answer(|| exporter(&lab), scrape)?);
    }
    let ([ours, our_peaks], [theirs, their_peaks]) =
        (Samples::columns(&ours), Samples::columns(&theirs));
    let ratio = ours.median() / theirs.median();
    report::judged(
        "To the first verdict, median and slowest",
        format!("{} ({ratio:.1}×)", median_and_max(&ours)),
        format!("{} (node exporter's first scrape)", median_and_max(&theirs)),
        "4×",
        ratio <= 4.0,
    );
    let (ours, theirs) = (our_peaks.max(), their_peaks.max());
    let met = ours <= 30.0 * MIB;
    report::judged("Peak resident", size(ours), size(theirs), "30 MiB", met);
    Ok(())
}

/// The seconds until a new process answers, and its peak memory once it has settled.
fn first_answer(spawn: impl Fn() -> Process, ask: impl Fn() -> Result<()>) -> Result<[f64; 2]> {
    let began = Instant::now();
    let process = spawn();
    while let Err(error) = ask() {
        ensure!(began.elapsed() < Duration::from_secs(30), error);
        sleep(Duration::from_millis(1));
    }
    let took = began.elapsed().as_secs_f64();
    sleep(Duration::from_millis(500));
    Ok([took, usage::memory(process.pid(), "VmHWM")?])
}
