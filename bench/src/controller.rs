//! The real controller, under the manifest's account and policy, with thousands of Nodes on a real
//! API server. The benchmark writes what their agents and kubelets would.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use kube::{
    api::{Patch, PatchParams, PostParams},
    core::Request,
};
use node_health_agent::{agent::runtime, kubernetes};
use node_health_api::conditions;
use node_health_tests::{ApiServer, Controller, Lab, tools, wait};
use serde_json::{Value, json};

use crate::{
    Options,
    report::{self, MIB, size, time},
    usage,
};

const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/namespaces/node-health/pods";

/// The default `sandbox.window`.
const WINDOW: Duration = Duration::from_mins(10);

/// The benchmark's own requests under way at once.
const WRITERS: usize = 8;

struct Figures {
    /// Seconds until it is ready.
    start: f64,
    writes_at_rest: usize,
    cpu_at_rest: f64,
    /// Seconds from the first failing summary to the last, and to the last Node's answer.
    reported: f64,
    answered: f64,
    /// Accepted or not.
    most_writes_in_10s: usize,
    peak: f64,
}

pub fn run(options: &Options) -> Result<()> {
    let (few, many) = (options.trials(500), options.trials(5000));
    // Each has a lab and an API server of its own.
    let measure =
        |count| std::thread::scope(|scope| scope.spawn(|| measure(count, options)).join().ok());
    let small = measure(few).context("a rig failed")??;
    let large = measure(many).context("a rig failed")??;
    let at = |figure: String| format!("{figure} (at {few})");
    let linear = "linear (10×), within 1.5×";
    let grown = |show: fn(f64) -> String, of: fn(&Figures) -> f64| {
        let ratio = of(&large) / of(&small);
        (
            format!("{} ({ratio:.1}×)", show(of(&large))),
            at(show(of(&small))),
            ratio <= 15.0,
        )
    };

    let (ours, baseline, is_linear) = grown(size, |it| it.peak);
    let (goal, met) = ("100 MiB, and linear", large.peak < 100.0 * MIB && is_linear);
    report::judged(
        &format!("Peak resident, at {many} Nodes"),
        ours,
        baseline,
        goal,
        met,
    );
    let (ours, baseline, is_linear) = grown(time, |it| it.start);
    report::judged(
        "From its start until it is ready",
        ours,
        baseline,
        linear,
        is_linear,
    );
    let (rest, writes) = (options.trials(60), large.writes_at_rest);
    report::judged(
        &format!("Writes in {rest} s of rest"),
        writes,
        at(small.writes_at_rest.to_string()),
        "0",
        writes == 0,
    );
    let (ours, baseline, _) = grown(time, |it| it.cpu_at_rest);
    report::figure("CPU in that time", ours, baseline);
    let (ours, baseline, _) = grown(time, |it| it.reported);
    report::figure("All fail: until the last has reported", ours, baseline);
    let (ours, baseline, is_linear) = grown(time, |it| it.answered);
    let met = is_linear && large.answered < WINDOW.as_secs_f64() / 2.0;
    report::judged(
        "All fail: until the last is told `shared`",
        ours,
        baseline,
        "half the window, and linear",
        met,
    );
    // A span of 10 s can touch 21 rounds of 25 writes.
    let most = large.most_writes_in_10s;
    report::judged(
        "Most writes in 10 s",
        most,
        at(small.most_writes_in_10s.to_string()),
        "525",
        most <= 525,
    );
    Ok(())
}

fn measure(count: usize, options: &Options) -> Result<Figures> {
    let lab = Lab::new();
    let api = ApiServer::new(&lab);
    api.apply(&fs::read_to_string(
        tools::checkout().join("deploy/node-health.yaml"),
    )?);
    let account = api.account("node-health", "node-health-controller");
    for_each_node(&api.kubeconfig(), count, create)?;

    let began = Instant::now();
    let controller = Controller::start(
        &lab,
        &account.kubeconfig,
        9000,
        &["--namespace", "node-health"],
    );
    let start = began.elapsed().as_secs_f64();
    controller.wait_metric("nodes", count.try_into()?);
    let cpu = usage::cpu(controller.pid())?;
    sleep(Duration::from_secs(options.trials(60) as u64));
    let cpu_at_rest = usage::cpu(controller.pid())? - cpu;
    let writes_at_rest = api.writes(&account.user).len();

    let began = Timestamp::now();
    for_each_node(&api.kubeconfig(), count, fail)?;
    let reported = Timestamp::now().duration_since(began).as_secs_f64();
    let (mut writes, mut told) = (Vec::new(), BTreeMap::new());
    wait::ok_within(2 * WINDOW, "an answer to every Node", || {
        // Reading the audit log takes CPU from the API server, so that waits for the metric.
        let written = controller.metric(r#"writes_total{result="ok"}"#);
        ensure!(written >= count as f64, "{written} writes");
        sleep(Duration::from_secs(5));
        writes = api.writes(&account.user);
        for write in &writes {
            let is_word = write["requestObject"].to_string().contains("shared");
            if is_word && write["responseStatus"]["code"] == 200 {
                let at = audited_time(write, "stageTimestamp")?;
                told.entry(write["objectRef"]["name"].to_string())
                    .or_insert(at);
            }
        }
        ensure!(told.len() == count, "{} are told", told.len());
        Ok(())
    });
    let last = told.into_values().max().unwrap_or(began);
    let sent = writes
        .iter()
        .map(|it| audited_time(it, "requestReceivedTimestamp"));
    let mut sent = sent.collect::<Result<Vec<_>>>()?;
    sent.sort_unstable();
    let in_10s = |(index, from): (usize, &Timestamp)| {
        sent[index..].partition_point(|at| *at < *from + SignedDuration::from_secs(10))
    };
    Ok(Figures {
        start,
        writes_at_rest,
        cpu_at_rest,
        reported,
        answered: last.duration_since(began).as_secs_f64(),
        most_writes_in_10s: sent.iter().enumerate().map(in_10s).max().unwrap_or(0),
        peak: usage::memory(controller.pid(), "VmHWM")?,
    })
}

fn audited_time(record: &Value, name: &str) -> Result<Timestamp> {
    Ok(record[name]
        .as_str()
        .context("an audit record has no time")?
        .parse()?)
}

pub fn for_each_node(
    kubeconfig: &Path,
    count: usize,
    job: impl AsyncFn(&kube::Client, String) -> Result<()>,
) -> Result<()> {
    runtime()?.block_on(async {
        let client = kubernetes::connect(Some(kubeconfig)).await?;
        let jobs = stream::iter(0..count).map(|index| job(&client, format!("node-{index}")));
        jobs.buffer_unordered(WRITERS).try_collect().await
    })
}

/// A healthy Node of about 10 KB, with as many images as a kubelet lists, and its agent's Ready pod.
pub async fn create(client: &kube::Client, name: String) -> Result<()> {
    let now = format!("{:.0}", Timestamp::now());
    let condition = |kind: &str, status: &str| json!({"type": kind, "status": status, "lastHeartbeatTime": now});
    let ours = conditions::ALL
        .iter()
        .map(|kind| condition(kind.name, "False"));
    let all: Vec<_> = ours.chain([condition("Ready", "True")]).collect();
    let image = |index: u32| {
        let repository = format!("registry.example/team/image-{index}");
        json!({"names": [format!("{repository}@sha256:{index:064}"), format!("{repository}:1.0")], "sizeBytes": 1 << 30})
    };
    let node = json!({
        "metadata": {"name": name, "annotations": summary(json!([]))},
        "status": {"conditions": all, "images": (0..50).map(image).collect::<Vec<_>>()},
    });
    let pod = json!({
        "metadata": {"name": name, "labels": {"app.kubernetes.io/name": "node-health"}},
        "spec": {"nodeName": name, "serviceAccountName": "node-health", "hostNetwork": true,
            "containers": [{"name": "agent", "image": "localhost/node-health"}]},
    });
    for (path, object) in [(NODES, node), (PODS, pod)] {
        let request =
            Request::new(path).create(&PostParams::default(), serde_json::to_vec(&object)?)?;
        client.request_text(request).await?;
    }
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    patch_status(client, PODS, &name, ready).await
}

pub async fn publish(client: &kube::Client, name: String, alert: Value) -> Result<()> {
    let patch = json!({"metadata": {"annotations": summary(json!([alert]))}});
    patch_status(client, NODES, &name, patch).await
}

async fn fail(client: &kube::Client, name: String) -> Result<()> {
    let alert = json!({"id": "SandboxFailing", "target": "cilium-cni/eth0", "severity": "warning",
        "action": "none", "since": Timestamp::now(), "signature": "network-agent-down"});
    publish(client, name, alert).await
}

fn summary(alerts: Value) -> Value {
    let summary = json!({"version": 1, "windowSeconds": WINDOW.as_secs(), "alerts": alerts});
    json!({"node-health/summary": summary.to_string()})
}

async fn patch_status(client: &kube::Client, path: &str, name: &str, patch: Value) -> Result<()> {
    let (params, patch) = (PatchParams::default(), Patch::Strategic(patch));
    let request = Request::new(path).patch_subresource("status", name, &params, &patch)?;
    client.request_text(request).await?;
    Ok(())
}
