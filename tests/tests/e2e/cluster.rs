//! The chart and the image on a real node, from `helm install` to `helm uninstall`.
//!
//! An emulated node is slow to start, so this is one test, and each step builds on the last.

use std::{fs, time::Instant};

use anyhow::ensure;
use node_health_api::{ConditionType, conditions};
use node_health_tests::{
    Health, Kernel, Lab, Lines, Output, Run,
    api_server::Node,
    faults::{self, AerError},
    node::{self, API_ADDRESS, Cluster, NAME, POD_ADDRESSES, SLEEPER},
    process::Signal,
    tools, wait,
};
use serde_json::{Value, json};

use crate::churn;

const RESOURCE: &str = "example.com/nic";

/// The resource's NICs, `eth1` and `eth2`. In QEMU they are `nic0` and `nic1`.
const NICS: [&str; 2] = ["0000:00:10.0", "0000:00:11.0"];

/// Two NICs behind root ports, where PCIe errors can be injected. Bus numbers.
const PCIE_BUSES: [u8; 2] = [1, 2];

/// A shell word for the agent's process id. The controller's process has the same name.
const AGENT_PID: &str = "$(for pid in $(pidof node-health); do grep -q controller /proc/$pid/cmdline || echo $pid; done)";

type Step = fn(&Lab, &Cluster);

#[test]
fn the_chart_keeps_a_real_node_informed_from_install_to_uninstall() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab, &Kernel::newest(), |mut guest| {
        for (index, bus) in PCIE_BUSES.iter().enumerate() {
            guest = guest.qemu(&format!(
                "-netdev hubport,id=cable{index},hubid={index} \
                 -netdev hubport,id=far{index},hubid={index} \
                 -device virtio-net-pci,netdev=cable{index},addr=0x1{index},id=nic{index},romfile= \
                 -device pcie-root-port,id=port{bus},chassis={bus},addr=0x1{} \
                 -device e1000e,bus=port{bus},romfile=",
                4 + index,
            ));
        }
        churn::prepare(guest.modules(&["e1000e", "aer_inject"]).fault_module())
    });
    let steps: [(&str, Step); 10] = [
        ("install", install),
        (
            "churn",
            churn::pods_that_come_and_go_under_load_raise_nothing,
        ),
        (
            "cable",
            a_pulled_cable_lowers_allocatable_and_spares_the_running_pod,
        ),
        ("kubelet", the_plugin_registers_with_a_restarted_kubelet),
        (
            "faults",
            pcie_errors_and_an_empty_address_pool_mark_the_node,
        ),
        ("upgrade", an_upgrade_during_the_faults_changes_no_mark),
        (
            "capabilities",
            the_agent_sees_as_much_with_named_capabilities,
        ),
        ("token", the_agents_token_is_confined),
        (
            "silence",
            an_agent_that_cannot_run_leaves_no_healthy_condition,
        ),
        (
            "uninstall",
            uninstalling_leaves_nothing_even_on_an_offline_node,
        ),
    ];
    for (name, step) in steps {
        let start = Instant::now();
        step(&lab, &cluster);
        eprintln!("{name}: done in {:.0?}", start.elapsed());
    }
}

fn install(lab: &Lab, cluster: &Cluster) {
    // The firmware of this machine gives no device a NUMA node.
    for address in NICS {
        let device = format!("/sys/bus/pci/devices/{address}");
        let script = format!("echo 0 >{device}/numa_node; ip link set $(ls {device}/*/net) up");
        cluster.guest.sh(&script).ok();
    }
    let values = json!({
        "apiServer": {"host": API_ADDRESS},
        "hostBinary": {"enabled": true},
        "config": {
            "sandbox": {"window": "40s"},
            "devicePlugin": {"resources": [{"name": RESOURCE, "interfaces": ["eth1", "eth2"]}]},
            // Pulling one cable again and again is not what this tests.
            "detectors": {"LinkFlapping": {"enabled": false}},
        },
    });
    let values = lab.write("values.json", values.to_string());
    let mut helm = cluster.helm();
    helm.args([
        "install",
        "node-health",
        "deploy/chart",
        "--create-namespace",
    ]);
    helm.arg("--values").arg(values).run().ok();

    wait_for_rollout(cluster, "1");
    let path = "/apis/apps/v1/namespaces/node-health/deployments/node-health-controller";
    cluster.wait_object("the controller to be ready", path, |it| {
        it["status"]["readyReplicas"] == 1
    });
    let node = cluster.wait_node("a clean bill of health", |node| {
        let fine = |kind: &&ConditionType| node.condition(kind.name)["status"] == "False";
        conditions::ALL.iter().all(fine) && nics(node) == ("2", "2")
    });
    assert_eq!(marks(&node)["labels"], json!({}));
    // `check` gives up after 2 s, and an emulated node that is still starting a pod can be slower.
    let check = || {
        cluster
            .guest
            .sh("/var/lib/node-health/bin/node-health check")
    };
    let in_time = |output: &Output| !output.stdout.contains("did not answer");
    wait::until("an answer", check, in_time).ok();
}

fn a_pulled_cable_lowers_allocatable_and_spares_the_running_pod(_: &Lab, cluster: &Cluster) {
    create_pod(cluster, "first", true);
    let first = wait_running(cluster, "first");
    // The controller takes this condition's time for the start of a pod's network.
    wait_pod(cluster, "first", "show its network", |status| {
        let mut conditions = status["conditions"].as_array().unwrap().iter();
        conditions.any(|it| it["type"] == "PodReadyToStartContainers" && it["status"] == "True")
    });
    let [held] = held_nics(cluster)[..] else {
        panic!("the pod has no NIC");
    };
    let checkpoint = "cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
    let entries = &cluster.guest.sh(checkpoint).json()["Data"]["PodDeviceEntries"];
    assert_eq!(
        entries[0]["DeviceIDs"],
        json!({"0": [NICS[held]]}),
        "by NUMA node"
    );

    set_cable(cluster, held, false);
    let node = cluster.wait_node("the NIC to leave allocatable", |node| {
        nics(node).0 == "1" && node.condition("NetworkLinkProblem")["status"] == "True"
    });
    assert_eq!(nics(&node), ("1", "2"));
    let labels = json!({"node-health/network": "unhealthy", device_label(NICS[held]): "unhealthy"});
    assert_eq!(marks(&node)["labels"], labels);

    create_pod(cluster, "second", true);
    let second = wait_pod(cluster, "second", "be refused a node", |status| {
        status["conditions"][0]["reason"] == "Unschedulable"
    });
    let message = second["conditions"][0]["message"].as_str().unwrap();
    assert!(
        message.contains("Insufficient example.com/nic"),
        "{message}"
    );
    assert_eq!(second["phase"], "Pending");

    set_cable(cluster, held, true);
    wait_running(cluster, "second");
    assert_eq!(held_nics(cluster), [0, 1]);
    assert_eq!(wait_running(cluster, "first"), first);
    cluster.wait_node("the labels to go", |node| {
        marks(node)["labels"] == json!({})
    });
}

fn the_plugin_registers_with_a_restarted_kubelet(_: &Lab, cluster: &Cluster) {
    cluster.stop_kubelet();
    // Only a new registration can tell the next kubelet of this. The cable stays out for a while.
    set_cable(cluster, 0, false);
    cluster.start_kubelet();
    cluster.wait_node("one NIC to be offered", |node| nics(node) == ("1", "2"));
}

fn pcie_errors_and_an_empty_address_pool_mark_the_node(_: &Lab, cluster: &Cluster) {
    inject_fatal_error(cluster, PCIE_BUSES[0]);
    let node = cluster.wait_node("PCIeProblem", |node| {
        node.condition("PCIeProblem")["status"] == "True"
    });
    assert_eq!(node.condition("PCIeProblem")["reason"], "PCIeFatalError");
    assert_eq!(node.label("node-health/pcie"), "unhealthy");
    assert_eq!(node.label(&device_label("0000:01:00.0")), "unhealthy");

    assert_eq!(POD_ADDRESSES, 2, "`first` and `second` have them all");
    wedge(cluster, ["third", "fourth"]);
    cluster.wait_object("an Event", "/api/v1/events", |events| {
        let mut events = events["items"].as_array().unwrap().iter();
        events.any(|event| event["reason"] == "SandboxWedged")
    });
}

fn an_upgrade_during_the_faults_changes_no_mark(_: &Lab, cluster: &Cluster) {
    let before = cluster.api.node(NAME);
    // Without privileges, the kernel log is read by its system call.
    let mut sensors = sensor_states(cluster);
    let kmsg = sensors.iter_mut().find(|it| it[0] == "kmsg").unwrap();
    assert_eq!(std::mem::replace(&mut kmsg[1], "degraded".into()), "active");
    let version = before.0["metadata"]["resourceVersion"].as_str().unwrap();
    let path = format!("/api/v1/nodes?watch&resourceVersion={version}");
    let mut watch = Lines::spawn(cluster.api.kubectl_command().args(["get", "--raw", &path]));

    let mut helm = cluster.helm();
    helm.args(["upgrade", "node-health", "deploy/chart", "--reuse-values"]);
    helm.args(["--set", "privileged=false"]).run().ok();
    wait_for_rollout(cluster, "2");
    wait::ok_within(node::DEADLINE, "the same sensors to run", || {
        let now = sensor_states(cluster);
        ensure!(now == sensors, "{now:?}");
        Ok(())
    });
    // Only a new agent that has read the Node and written to it can remove this.
    let ask = ["annotate", "node", NAME, "node-health/clear=NoSuchAlert"];
    cluster.api.kubectl(&ask).ok();
    let asked = |node: &Node| !node.annotation("node-health/clear").is_null();
    cluster.wait_node("the new agent to write", |node| !asked(node));

    let mut was_asked = false;
    loop {
        let node = Node(watch.json()["object"].take());
        assert_eq!(marks(&node), marks(&before));
        if was_asked && !asked(&node) {
            break;
        }
        was_asked = asked(&node);
    }
    watch.end(Signal::TERM);
    cluster.wait_node("one NIC to be offered", |node| nics(node) == ("1", "2"));
}

fn the_agent_sees_as_much_with_named_capabilities(_: &Lab, cluster: &Cluster) {
    let status = cluster
        .guest
        .sh(&format!("cat /proc/{AGENT_PID}/status"))
        .ok();
    let effective = status
        .lines()
        .find_map(|line| line.strip_prefix("CapEff:\t"));
    let effective = u64::from_str_radix(effective.unwrap(), 16).unwrap();
    let values = fs::read_to_string(tools::checkout().join("deploy/chart/values.yaml")).unwrap();
    let values: Value = serde_saphyr::from_str(&values).unwrap();
    let named = values["capabilities"].as_array().unwrap();
    assert_eq!(effective.count_ones() as usize, named.len());

    faults::cause(&cluster.guest, "nvidia 1");
    for (xid, status) in [((48, "ECC"), "True"), ((154, faults::RECOVERED), "False")] {
        faults::cause(&cluster.guest, &faults::xid(1, xid.0, xid.1));
        cluster.wait_node("the Xid", |node| {
            node.condition("GPUProblem")["status"] == status
        });
    }

    set_cable(cluster, 0, true);
    inject_fatal_error(cluster, PCIE_BUSES[1]);
    delete_pods(cluster, ["first", "second"]);
    for pod in ["fifth", "sixth"] {
        create_pod(cluster, pod, false);
    }
    cluster.wait_node("the link and the wedge to clear, and a new error", |node| {
        let labels = json!({
            "node-health/pcie": "unhealthy",
            device_label("0000:01:00.0"): "unhealthy",
            device_label("0000:02:00.0"): "unhealthy",
        });
        marks(node)["labels"] == labels && nics(node) == ("2", "2")
    });
    wait_running(cluster, "fifth");
    wait_running(cluster, "sixth");
    // In one namespace this takes the plugin's error text, and so a probe attached on demand.
    wedge(cluster, ["seventh", "eighth"]);
    assert_eq!(cluster.status().sensor("sandbox")["state"], "active");
}

fn the_agents_token_is_confined(_: &Lab, cluster: &Cluster) {
    let token = format!("cat /proc/{AGENT_PID}/root/var/run/secrets/*/serviceaccount/token");
    let token = cluster.guest.sh(&token).ok();
    cluster.api.create_node("other");
    let label = |name: &str| json!({"metadata": {"labels": {name: "x"}}});
    let taint = json!({"spec": {"taints": [{"key": "x", "effect": "NoSchedule"}]}});
    for (path, patch, answer) in [
        (
            "other/status",
            label("node-health/x"),
            "only the Node that its token is bound to",
        ),
        ("guest/status", label("zone"), "only its own labels"),
        ("guest", taint.clone(), "cannot patch resource"),
        // The server takes this one, and drops the spec.
        ("guest/status", taint, "\"kind\": \"Node\""),
    ] {
        let path = format!("/api/v1/nodes/{path}");
        let output = node::patch_as(&cluster.api, &token, &path, &patch);
        assert!(output.stdout.contains(answer), "{path}: {output:?}");
    }
    assert_eq!(cluster.api.node(NAME).0["spec"]["taints"], Value::Null);
    assert_eq!(
        cluster.api.node("other").label("node-health/x"),
        &Value::Null
    );
}

fn an_agent_that_cannot_run_leaves_no_healthy_condition(_: &Lab, cluster: &Cluster) {
    let before = cluster.api.node(NAME);
    let kubectl = |words: &str| {
        let words = format!("--namespace node-health {words}");
        cluster
            .api
            .kubectl(&words.split(' ').collect::<Vec<_>>())
            .ok()
    };
    kubectl("set image daemonset/node-health *=localhost/missing:1");
    let start = Instant::now();
    let node = cluster.wait_node("AgentSilent", |node| {
        node.condition("NetworkLinkProblem")["reason"] == "AgentSilent"
    });
    eprintln!(
        "AgentSilent came {:.0?} after the image was changed",
        start.elapsed()
    );
    for kind in conditions::ALL.iter().map(|kind| kind.name) {
        match before.condition(kind)["status"] == "False" {
            true => assert_eq!(node.condition(kind)["status"], "Unknown"),
            false => assert_eq!(node.condition(kind), before.condition(kind)),
        }
    }
    assert_eq!(marks(&node)["labels"], marks(&before)["labels"]);

    kubectl("rollout undo daemonset/node-health");
    cluster.wait_node("the conditions to recover", |node| {
        let is_back = |kind: &&ConditionType| {
            node.condition(kind.name)["status"] == before.condition(kind.name)["status"]
        };
        conditions::ALL.iter().all(is_back) && node.annotation("node-health/fleet").is_null()
    });
}

fn uninstalling_leaves_nothing_even_on_an_offline_node(_: &Lab, cluster: &Cluster) {
    // A twin of the guest, with its marks and its room for pods, whose kubelet is gone.
    let mut offline = cluster.api.node(NAME).0;
    let metadata = offline["metadata"].take();
    offline["metadata"] = json!({"name": "offline", "labels": metadata["labels"], "annotations": metadata["annotations"]});
    offline["spec"] = json!({});
    for condition in offline["status"]["conditions"].as_array_mut().unwrap() {
        if condition["type"] == "Ready" {
            condition["status"] = "Unknown".into();
        }
    }
    cluster.api.apply(&offline.to_string());
    assert_eq!(
        cluster.api.node("offline").label("node-health/status"),
        "wedged"
    );

    cluster.run_long(
        cluster
            .helm()
            .args(["uninstall", "node-health", "--timeout=10m"]),
    );
    wait::ok_within(
        node::DEADLINE,
        "the agent and the controller to end",
        || cluster.guest.sh("! pidof node-health").result(),
    );
    for name in [NAME, "offline"] {
        let nothing = json!({"conditions": {}, "labels": {}, "annotations": {}});
        let node = cluster.api.node(name);
        assert_eq!(marks(&node), nothing, "{name}");
        for key in ["node-health/summary", "node-health/fleet"] {
            assert_eq!(node.annotation(key), &Value::Null, "{name}");
        }
    }
    let kinds = "daemonsets,deployments,jobs,configmaps,serviceaccounts,roles,rolebindings,clusterroles,\
        clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let ours = "--selector=app.kubernetes.io/name=node-health";
    let left = || {
        cluster
            .api
            .kubectl(&["get", kinds, "-A", ours, "-oname"])
            .ok()
    };
    wait::until("the release's objects to go", left, String::is_empty);
}

/// Ours, but for wording and heartbeats, which may change at any time.
fn marks(node: &Node) -> Value {
    let mut marks = json!({"conditions": {}, "labels": {}, "annotations": {}});
    for kind in conditions::ALL.iter().map(|kind| kind.name) {
        if let Some(found) = node.condition(kind).as_object() {
            marks["conditions"][kind] =
                json!(["status", "reason", "lastTransitionTime"].map(|key| &found[key]));
        }
    }
    for part in ["labels", "annotations"] {
        for (key, value) in node.0["metadata"][part].as_object().into_iter().flatten() {
            match key.strip_prefix("node-health/") {
                // Requests are no verdicts, and warnings come and go in the summary.
                None | Some("clear" | "fleet" | "summary") => {}
                Some("reason") => marks[part][key] = true.into(),
                Some(_) => marks[part][key] = value.clone(),
            }
        }
    }
    marks
}

/// Allocatable, and capacity.
fn nics(node: &Node) -> (&str, &str) {
    let count = |of| node.0["status"][of][RESOURCE].as_str().unwrap_or("none");
    (count("allocatable"), count("capacity"))
}

fn device_label(address: &str) -> String {
    format!(
        "node-health/device.{}.state",
        address.replace([':', '.'], "_")
    )
}

fn sensor_states(cluster: &Cluster) -> Vec<Value> {
    let status = cluster.status();
    let state = |sensor: &Value| json!([sensor["name"], sensor["state"]]);
    status.list("sensors").iter().map(state).collect()
}

/// Indexes into `NICS`, from the environments of the pods' processes.
fn held_nics(cluster: &Cluster) -> Vec<usize> {
    let script = r"for pid in $(pidof sleep); do tr '\0' '\n' </proc/$pid/environ || true; done";
    let variables = cluster.guest.sh(script).ok();
    let is_held = |index: &usize| {
        let wanted = format!("PCIDEVICE_EXAMPLE_COM_NIC={}", NICS[*index]);
        variables.lines().any(|line| line == wanted)
    };
    (0..NICS.len()).filter(is_held).collect()
}

fn set_cable(cluster: &Cluster, nic: usize, up: bool) {
    faults::set_cable(&cluster.guest, &format!("nic{nic}"), up);
}

fn inject_fatal_error(cluster: &Cluster, bus: u8) {
    AerError::MALFORMED_TLP.inject(&cluster.guest, &format!("0000:{bus:02x}:00.0"));
}

/// Has two pods fail for want of an address, until the node is wedged.
fn wedge(cluster: &Cluster, pods: [&str; 2]) {
    for pod in pods {
        create_pod(cluster, pod, false);
    }
    let node = cluster.wait_node("the wedge", |node| {
        node.label("node-health/status") == "wedged"
    });
    assert_eq!(node.condition("Ready")["status"], "True");
    assert_eq!(
        node.condition("PodSandboxProblem")["reason"],
        "SandboxWedged"
    );
    let signature = node.annotation("node-health/signature");
    // On a busy host, a plugin can run for a fifth of our short window, and that is a hang.
    assert!(
        signature == "address-pool-empty" || signature == "hang",
        "{signature}"
    );
    // Their retries would keep the emulated processor busy. Quiet does not end a wedge.
    delete_pods(cluster, pods);
}

fn create_pod(cluster: &Cluster, name: &str, with_nic: bool) {
    let limits = if with_nic {
        json!({RESOURCE: 1})
    } else {
        json!({})
    };
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "containers": [{"name": "sleep", "image": SLEEPER, "resources": {"limits": limits}}],
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
        },
    });
    cluster.api.apply(&pod.to_string());
}

/// Returns once the kubelet has taken their sandboxes down.
fn delete_pods(cluster: &Cluster, pods: [&str; 2]) {
    cluster.run_long(
        cluster
            .api
            .kubectl_command()
            .args(["delete", "pod"])
            .args(pods),
    );
}

/// Returns its status.
#[track_caller]
fn wait_pod(cluster: &Cluster, name: &str, what: &str, done: impl Fn(&Value) -> bool) -> Value {
    let (what, path) = (
        format!("{name} to {what}"),
        format!("/api/v1/namespaces/default/pods/{name}"),
    );
    cluster.wait_object(&what, &path, |pod| done(&pod["status"]))["status"].take()
}

/// Returns its container's status, which would show a restart.
#[track_caller]
fn wait_running(cluster: &Cluster, name: &str) -> Value {
    let status = wait_pod(cluster, name, "run", |status| status["phase"] == "Running");
    status["containerStatuses"][0].clone()
}

#[track_caller]
fn wait_for_rollout(cluster: &Cluster, generation: &str) {
    let path = "/api/v1/namespaces/node-health/pods?labelSelector=pod-template-generation";
    cluster.wait_object("the agent to be ready", path, |pods| {
        let pod = &pods["items"][0];
        let current = pod["metadata"]["labels"]["pod-template-generation"] == generation;
        let container = &pod["status"]["containerStatuses"][0];
        let last_exit = container["lastState"]["terminated"]["exitCode"].as_u64();
        assert!(
            !current || last_exit != Some(1),
            "the agent will not start: {container}"
        );
        current && container["ready"] == true
    });
}
