//! `controller --taint-devices`, with a real scheduler and agents, under the chart's account and policy.

use std::fs;

use node_health_tests::{
    ApiServer, Controller, Lab, Run, agent::node_health, command, process::Signal, tools, wait,
    worker::Worker,
};
use serde_json::{Value, json};

const GATE: &str = "--feature-gates=DRADeviceTaints=true";
const RULES: &str = "/apis/resource.k8s.io/v1alpha3/devicetaintrules";
const CONTROLLER: &str = "--as=system:serviceaccount:node-health:node-health-controller";

/// In a PCI domain that this machine does not have.
const RAISE: &[&str] = &["alert", "raise", "GpuBurnt", "--target", "0abc:12:00.0"];

fn install(api: &ApiServer, taint_devices: bool) {
    let mut helm = command("helm");
    helm.args([
        "template",
        "node-health",
        "--namespace=node-health",
        "--no-hooks",
        "--kube-version=1.34",
    ]);
    helm.arg(tools::checkout().join("deploy/chart"));
    let manifest = helm
        .arg(format!("--set=controller.taintDevices={taint_devices}"))
        .run()
        .ok();
    assert_eq!(manifest.contains("- --taint-devices"), taint_devices);
    api.apply(
        &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "node-health"}})
            .to_string(),
    );
    api.apply(&manifest);
}

/// Three GPUs of another vendor's driver, at the same addresses on each node.
fn publish(api: &ApiServer, node: &str) {
    let gpu = |number: u8| {
        let address = json!({"string": format!("0abc:1{}:00.0", number + 2)});
        json!({"name": format!("gpu-{number}"), "attributes": {"resource.kubernetes.io/pciBusID": address}})
    };
    let slice = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": node},
        "spec": {"driver": "gpu.example.com", "nodeName": node, "devices": ([0, 1, 2].map(gpu)),
            "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}}});
    api.apply(&slice.to_string());
    let room =
        json!({"status": {"capacity": {"pods": "10"}, "allocatable": {"pods": "10"}}}).to_string();
    api.kubectl(&["patch", "node", node, "--subresource=status", "-p", &room])
        .ok();
    api.kubectl(&["patch", "node", node, "-p", r#"{"spec": {"taints": null}}"#])
        .ok();
}

/// A pod for this node, with a claim of the same name for one GPU.
fn claim(api: &ApiServer, name: &str, node: &str) {
    let claim = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]}}});
    let term =
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
        "resourceClaims": [{"name": "gpu", "resourceClaimName": name}], "containers": [{"name": "main", "image": "none"}]}});
    api.apply(&format!("{claim}\n---\n{pod}").replacen('{', "---\n{", 1));
}

fn wait_device(api: &ApiServer, name: &str) -> String {
    let path = "jsonpath={.status.allocation.devices.results[0].device}";
    wait::until(
        "an allocation",
        || {
            api.kubectl(&["get", "resourceclaim", name, "-o", path])
                .ok()
        },
        |it| !it.is_empty(),
    )
}

/// Each as `pool/device`.
#[track_caller]
fn wait_rules(api: &ApiServer, expected: &[&str]) -> Value {
    let names = |list: &Value| {
        let selectors = list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["spec"]["deviceSelector"]);
        let mut names: Vec<_> = selectors
            .map(|it| format!("{}/{}", it["pool"], it["device"]).replace('"', ""))
            .collect();
        names.sort();
        names
    };
    wait::until(
        &format!("the rules {expected:?}"),
        || api.get(RULES),
        |list| names(list) == expected,
    )
}

#[test]
fn the_scheduler_leaves_a_faulty_device_alone_until_it_recovers() {
    let lab = Lab::new();
    let api = ApiServer::with(
        &lab,
        "192.0.2.1",
        &[GATE, "--runtime-config=resource.k8s.io/v1alpha3=true"],
    );
    let _scheduler = api.start_component("kube-scheduler", &[GATE]);
    install(&api, true);
    api.kubectl(&["create", "serviceaccount", "default"]).ok();
    api.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "gpu"}, "spec": {}}).to_string());
    let token = |node: &str| api.account_on(node, "node-health", "node-health").token;
    let workers = [1, 2].map(|number| Worker::start(&api, number, "{}", token));
    let account = api.account("node-health", "node-health-controller");
    let start = |flags: &[&str]| Controller::start(&lab, &account.kubeconfig, 9000, flags);
    let controller = start(&["--taint-devices"]);
    workers[0].cli(RAISE).ok();
    workers
        .iter()
        .for_each(|worker| publish(&api, &worker.name));
    let rules = wait_rules(&api, &["node-1/gpu-0"]);
    assert_eq!(rules["items"][0]["spec"]["taint"]["effect"], "NoSchedule");

    // The scheduler takes the first device that it may.
    for (pod, node, device) in [
        ("a", "node-2", "gpu-0"),
        ("b", "node-1", "gpu-1"),
        ("c", "node-1", "gpu-2"),
    ] {
        claim(&api, pod, node);
        assert_eq!(wait_device(&api, pod), device);
    }
    claim(&api, "d", "node-1");
    let why = || {
        api.kubectl(&[
            "get",
            "pod",
            "d",
            "-o",
            "jsonpath={.status.conditions[0].message}",
        ])
        .ok()
    };
    wait::until("the pod to be refused", why, |it| {
        it.contains("cannot allocate all claims")
    });

    // A new controller writes nothing, and a rule that someone deletes is made again.
    controller.end(Signal::KILL);
    let controller = start(&["--taint-devices"]);
    workers[1].cli(RAISE).ok();
    let both = wait_rules(&api, &["node-1/gpu-0", "node-2/gpu-0"]);
    assert!(
        both["items"]
            .as_array()
            .unwrap()
            .contains(&rules["items"][0])
    );
    api.kubectl(&["delete", "devicetaintrules", "--wait=false", "--all"])
        .ok();
    wait_rules(&api, &["node-1/gpu-0", "node-2/gpu-0"]);

    workers[0].cli(&["alert", "clear", "GpuBurnt"]).ok();
    wait_rules(&api, &["node-2/gpu-0"]);
    assert_eq!(wait_device(&api, "d"), "gpu-0");

    for off in [
        "{observeOnly: true}",
        "{observeOnly: true, kubernetes: {summary: true}}",
        "{enabled: false}",
    ] {
        for (config, rules) in [(off, &[][..]), ("{}", &["node-2/gpu-0"])] {
            workers[1].with(move |it| it.agent.set_config(config));
            wait_rules(&api, rules);
        }
    }
    the_controller_can_neither_evict_nor_touch_anothers_rule(&api, &lab);

    controller.end(Signal::TERM);
    let cleanup = node_health(&["cleanup", "--kubeconfig"])
        .arg(api.kubeconfig())
        .run()
        .ok();
    assert!(cleanup.contains("deleted 1 DeviceTaintRules"), "{cleanup}");
    wait_rules(&api, &["other/gpu-0"]);
    let controller = start(&["--taint-devices"]);
    wait_rules(&api, &["node-2/gpu-0", "other/gpu-0"]);
    controller.end(Signal::TERM);
    install(&api, false);
    let _controller = start(&[]);
    wait_rules(&api, &["other/gpu-0"]);
}

fn the_controller_can_neither_evict_nor_touch_anothers_rule(api: &ApiServer, lab: &Lab) {
    let rule = |labels: Value, selector: Value, effect: &str| {
        json!({"apiVersion": "resource.k8s.io/v1alpha3", "kind": "DeviceTaintRule", "metadata": {"name": "other", "labels": labels},
            "spec": {"deviceSelector": selector, "taint": {"key": "example.com/other", "effect": effect}}}).to_string()
    };
    let (ours, one) = (
        json!({"node-health/unhealthy": "true"}),
        json!({"driver": "gpu.example.com", "pool": "other", "device": "gpu-0"}),
    );
    let file = lab.path("rule.json");
    for (rule, why) in [
        (
            rule(ours.clone(), one.clone(), "NoExecute"),
            "with NoSchedule",
        ),
        (rule(ours, json!({}), "NoSchedule"), "only keep one device"),
        (rule(json!({}), one.clone(), "NoSchedule"), "its own label"),
    ] {
        fs::write(&file, rule).unwrap();
        let output = api.kubectl(&[
            "create",
            CONTROLLER,
            "--validate=false",
            "-f",
            file.to_str().unwrap(),
        ]);
        assert!(output.stderr.contains(why), "{output:?}");
    }
    api.apply(&rule(json!({}), one, "NoSchedule"));
    assert!(
        api.kubectl(&["delete", CONTROLLER, "devicetaintrule", "other"])
            .stderr
            .contains("its own label")
    );
}

#[test]
fn a_cluster_without_the_api_gets_one_message_and_a_working_controller() {
    let lab = Lab::new();
    let api = ApiServer::new(&lab);
    let controller = Controller::start(&lab, &api.kubeconfig(), 9000, &["--taint-devices"]);
    wait::until(
        "the message",
        || controller.log(),
        |log| log.contains("DRADeviceTaints"),
    );
    api.create_node("new");
    controller.wait_metric("nodes", 1);
    assert_eq!(
        controller.log().matches("WARN").count(),
        1,
        "{}",
        controller.log()
    );
}
