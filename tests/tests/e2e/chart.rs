//! What the chart renders, and the systemd unit that must match it, short of a running node.

use std::{fs, path::PathBuf};

use node_health_core::signals::Config;
use node_health_tests::{
    ApiServer, Lab, Output, Run, agent::binary, command, oci::Image, process::tool, tools,
};
use serde_json::{Value, json};

pub fn deploy(name: &str) -> PathBuf {
    tools::checkout().join("deploy").join(name)
}

pub fn read(name: &str) -> String {
    fs::read_to_string(deploy(name)).unwrap()
}

fn template(values: &Value, args: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = command("helm");
    helm.args(["template", "node-health"]).arg(deploy("chart"));
    helm.arg("--values").arg(file.path()).args(args).run()
}

struct Objects(Vec<Value>);

impl Objects {
    fn render(values: &Value, args: &[&str]) -> Self {
        Self(serde_saphyr::from_multiple(&template(values, args).ok()).unwrap())
    }

    fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    #[track_caller]
    fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self.all(kind).find(|o| o["metadata"]["name"] == name);
        found.unwrap_or_else(|| panic!("there is no {kind} {name}"))
    }

    fn pod(&self, name: &str) -> &Value {
        &self.get("DaemonSet", name)["spec"]["template"]["spec"]
    }

    /// As the agent would take it.
    fn config(&self, name: &str) -> Config {
        let text = &self.get("ConfigMap", name)["data"]["config.yaml"];
        let config: Config = serde_saphyr::from_str(text.as_str().unwrap()).unwrap();
        config.validate().unwrap();
        config
    }
}

fn everything() -> Value {
    let on = json!({"enabled": true});
    json!({
        "image": {"repository": "registry.example/nh", "tag": "1", "pullSecrets": [{"name": "a"}]},
        "config": {"amd": {"socket": "/var/lib/amd/health.socket"}},
        "pools": {"gpu": {"values": ["8"], "config": {
            "devicePlugin": {"resources": [{"name": "example.com/nic", "driver": "mlx5_core"}]},
        }}},
        "privileged": false,
        "apiServer": {"host": "192.0.2.1"},
        "hostBinary": on,
        "metrics": {
            "address": "::", "tlsSecret": "tls", "clientCaSecret": "ca", "tokenSecret": "token",
            "podMonitor": {"enabled": true, "labels": {"release": "a"}, "endpoint": {"interval": "1m"}},
            "rules": on, "dashboard": on,
        },
        "podLabels": {"team": "a"},
        "podAnnotations": {"note": "a: b"},
        "extraVolumes": [{"name": "tenant", "secret": {"secretName": "tenant"}}],
        "extraVolumeMounts": [{"name": "tenant", "mountPath": "/etc/tenant"}],
    })
}

#[test]
fn the_manifest_is_what_the_chart_renders() {
    let rendered = command(deploy("render.sh")).env("HELM", tool("helm")).run();
    assert!(
        rendered.result().unwrap() == read("node-health.yaml"),
        "it has drifted: run deploy/render.sh > deploy/node-health.yaml"
    );
}

#[test]
fn the_chart_passes_lint_and_names_the_image_that_we_build() {
    let mut lint = command("helm");
    lint.args(["lint", "--strict"]).arg(deploy("chart"));
    lint.run().ok();
    let objects = Objects::render(&json!({}), &[]);
    let image = Image::agent("binary".as_ref());
    let container = &objects.pod("node-health")["containers"][0];
    assert_eq!(container["image"], image.name);
    assert_eq!(objects.config("node-health"), Config::default());
    let dockerfile = read("Dockerfile");
    for line in [
        format!("ENTRYPOINT {}", json!(image.entrypoint)),
        format!("CMD {}", json!(image.command)),
        format!("/rust:{}-", env!("CARGO_PKG_RUST_VERSION")),
    ] {
        assert!(dockerfile.contains(&line), "the Dockerfile lacks {line}");
    }
}

#[test]
fn the_controller_is_on_by_default_with_its_own_account_and_needs_no_pod_network() {
    // `helm upgrade --reuse-values` from a release without a controller gives no such values.
    for values in [json!({}), json!({"controller": null})] {
        let objects = Objects::render(&values, &[]);
        let deployment = objects.get("Deployment", "node-health-controller");
        let pod = &deployment["spec"]["template"]["spec"];
        assert_eq!(pod["serviceAccountName"], "node-health-controller");
        assert_eq!(pod["hostNetwork"], true);
        let args = pod["containers"][0]["args"].as_array().unwrap();
        assert!(args.contains(&json!("--silent-after=2m")), "{args:?}");
        let port = |pod: &Value| pod["containers"][0]["ports"][0]["containerPort"].clone();
        assert_ne!(port(pod), port(objects.pod("node-health")));
        // A DaemonSet adopts or deletes the pods that match its selector.
        let agents = &objects.get("DaemonSet", "node-health")["spec"]["selector"]["matchLabels"];
        let labels = &deployment["spec"]["template"]["metadata"]["labels"];
        assert!(
            agents
                .as_object()
                .unwrap()
                .iter()
                .any(|(key, value)| labels[key] != *value)
        );
    }
    let without = Objects::render(&json!({"controller": {"enabled": false}}), &[]);
    let mut names = without
        .0
        .iter()
        .map(|it| it["metadata"]["name"].as_str().unwrap());
    assert_eq!(names.find(|name| name.contains("controller")), None);
}

#[test]
fn a_rule_for_each_condition_is_added_on_request() {
    let values = json!({"metrics": {"rules": {"enabled": true, "perCondition": true}}});
    let groups = ["alerts", "condition-alerts"].map(|name| {
        let file = read(&format!("chart/files/{name}.yaml"));
        serde_saphyr::from_str::<Value>(&file).unwrap()["groups"][0].take()
    });
    let objects = Objects::render(&values, &[]);
    let rules = objects.get("PrometheusRule", "node-health");
    assert_eq!(rules["spec"], json!({"groups": groups}));
}

#[test]
fn the_api_server_takes_the_chart_with_every_option_on() {
    let lab = Lab::new();
    let api = ApiServer::new(&lab);
    let mut objects = Objects::render(&everything(), &[]);
    let rules: Value = serde_saphyr::from_str(&read("chart/files/alerts.yaml")).unwrap();
    assert_eq!(objects.get("PrometheusRule", "node-health")["spec"], rules);
    let monitor = objects.get("PodMonitor", "node-health");
    let endpoint = &monitor["spec"]["podMetricsEndpoints"][0];
    let container = &objects.pod("node-health")["containers"][0];
    assert_eq!(endpoint["port"], container["ports"][0]["name"]);
    assert_eq!(
        [&endpoint["scheme"], &endpoint["interval"]],
        ["https", "1m"]
    );
    assert_eq!(container["livenessProbe"]["httpGet"]["host"], "::1");
    assert_eq!(container["args"][2], "--listen=[::]:9464");

    // Those two kinds are the Prometheus operator's.
    let operator = "monitoring.coreos.com/v1";
    objects.0.retain(|object| object["apiVersion"] != operator);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects.0});
    let file = lab.write("all.json", list.to_string());
    let create = api.kubectl(&["create", "--validate=strict", "-f", file.to_str().unwrap()]);
    assert_eq!(create.stderr, "");
    assert_eq!(create.ok().lines().count(), objects.0.len());
}

#[test]
fn each_pool_has_its_own_config_and_no_node_is_in_two() {
    let values = json!({
        "config": {"observeOnly": true, "links": {"include": ["eth0"], "exclude": ["eth9"]}},
        "poolLabel": "example.com/pool",
        "pools": {
            "cpu": {"values": ["c"]},
            "gpu": {"values": ["a", "b"], "config": {"observeOnly": false, "links": {"exclude": []}}},
        },
    });
    let objects = Objects::render(&values, &[]);
    let common: Config = serde_json::from_value(values["config"].clone()).unwrap();
    let gpu = serde_json::from_value(json!({"links": {"include": ["eth0"]}})).unwrap();
    for (name, config, operator, values) in [
        ("node-health", &common, "NotIn", json!(["c", "a", "b"])),
        ("node-health-cpu", &common, "In", json!(["c"])),
        ("node-health-gpu", &gpu, "In", json!(["a", "b"])),
    ] {
        assert_eq!(&objects.config(name), config, "{name}");
        let pod = objects.pod(name);
        assert_eq!(pod["volumes"][0]["configMap"]["name"], name);
        let affinity = &pod["affinity"]["nodeAffinity"];
        let required = &affinity["requiredDuringSchedulingIgnoredDuringExecution"];
        let term = json!({"key": "example.com/pool", "operator": operator, "values": values});
        assert_eq!(
            required["nodeSelectorTerms"],
            json!([{"matchExpressions": [term]}])
        );
    }
}

#[test]
fn a_pool_gets_its_xid_overrides_and_amds_folders_and_its_rules_condition_is_allowed() {
    let config = json!({
        "gpu": {"xid": {"63": {"severity": "critical"}}},
        "amd": {"socket": "/var/lib/amd/nic", "gpuSocket": "/var/lib/amd-gpu/gpu"},
        "rules": [{"id": "Evicted", "kernelLog": "evicted", "condition": "LustreProblem"}],
    });
    let objects = Objects::render(
        &json!({"pools": {"gpu": {"values": ["8"], "config": config}}}),
        &[],
    );
    assert_eq!(
        objects.config("node-health-gpu"),
        serde_json::from_value(config).unwrap()
    );
    let volumes = objects.pod("node-health-gpu")["volumes"].to_string();
    for path in ["/dev/kmsg", "/var/lib/amd", "/var/lib/amd-gpu"] {
        assert!(volumes.contains(&format!("{path:?}")), "{volumes}");
    }
    let policy = objects.get("ValidatingAdmissionPolicy", "node-health-nodes");
    assert!(policy.to_string().contains("LustreProblem"));
}

#[test]
fn a_pool_may_have_its_own_image() {
    let objects = Objects::render(
        &json!({
            "image": {"repository": "registry.example/nh", "tag": "1", "pullSecrets": [{"name": "a"}]},
            "hostBinary": {"enabled": true},
            "pools": {
                "canary": {"values": ["a"], "image": {"tag": "2"}},
                "own": {"values": ["b"], "image": {"repository": "own.example/nh", "pullSecrets": [{"name": "b"}]}},
                "plain": {"values": ["c"]},
            },
        }),
        &[],
    );
    let controller =
        &objects.get("Deployment", "node-health-controller")["spec"]["template"]["spec"];
    for (pod, image, secret) in [
        (
            objects.pod("node-health-canary"),
            "registry.example/nh:2",
            "a",
        ),
        (objects.pod("node-health-own"), "own.example/nh:1", "b"),
        (
            objects.pod("node-health-plain"),
            "registry.example/nh:1",
            "a",
        ),
        (objects.pod("node-health"), "registry.example/nh:1", "a"),
        (controller, "registry.example/nh:1", "a"),
    ] {
        assert_eq!(pod["containers"][0]["image"], image);
        assert_eq!(pod["imagePullSecrets"], json!([{"name": secret}]));
    }
    let install = &objects.pod("node-health-canary")["initContainers"][0];
    assert_eq!(install["image"], "registry.example/nh:2");
}

#[test]
fn openshift_is_detected_unless_a_value_decides() {
    let detected = "--api-versions=security.openshift.io/v1";
    // OpenShift applies no SCC in `default`, so it assigns no user id there.
    for (value, cluster, namespace, grants, user) in [
        (
            json!("auto"),
            "--api-versions=a/v1",
            "nh",
            false,
            json!(65534),
        ),
        (json!("auto"), detected, "nh", true, Value::Null),
        (Value::Null, detected, "nh", true, Value::Null),
        (json!(true), "--api-versions=a/v1", "nh", true, Value::Null),
        (json!(false), detected, "nh", false, json!(65534)),
        (json!("auto"), detected, "default", true, json!(65534)),
    ] {
        let objects = Objects::render(&json!({"openshift": value}), &[cluster, "-n", namespace]);
        for role in objects.all("ClusterRole") {
            assert_eq!(
                role.to_string().contains("securitycontextconstraints"),
                grants
            );
        }
        for object in objects.all("Deployment").chain(objects.all("Job")) {
            let container = &object["spec"]["template"]["spec"]["containers"][0];
            assert_eq!(container["securityContext"]["runAsUser"], user, "{value}");
        }
    }
}

#[test]
fn one_switch_makes_every_pool_only_observe() {
    let acting = json!({"values": ["a"], "config": {"observeOnly": false}});
    let objects = Objects::render(&json!({"observeOnly": true, "pools": {"gpu": acting}}), &[]);
    for name in ["node-health", "node-health-gpu"] {
        assert!(objects.config(name).observe_only, "{name}");
    }
}

#[test]
fn a_bad_value_is_refused_by_name() {
    let own_prefix = json!({"values": ["x"], "config": {"kubernetes": {"prefix": "a"}}});
    for (values, cause) in [
        (json!({"privilged": false}), "privilged"),
        (json!({"observeOnly": "yes"}), "observeOnly"),
        (json!({"config": {"observeonly": true}}), "observeonly"),
        (json!({"config": {"enabled": "false"}}), "enabled"),
        (
            json!({"config": {"links": {"expected": [{"minup": 1}]}}}),
            "minup",
        ),
        (
            json!({"config": {"detectors": {"LinkDwon": {}}}}),
            "LinkDwon",
        ),
        (
            json!({"config": {"detectors": {"LinkDown": {"hold": 5}}}}),
            "hold",
        ),
        (
            json!({"pools": {"a": {"values": ["x"], "config": {"rdma": {"expected": [{}]}}}}}),
            "name",
        ),
        (
            json!({"config": {"kubernetes": {"prefix": "a' || '"}}}),
            "prefix",
        ),
        (
            json!({"config": {"gpu": {"xid": {"xid-63": {}}}}}),
            "xid-63",
        ),
        (
            json!({"config": {"rules": [{"id": "A", "kernelLog": "a", "condition": "Ready"}]}}),
            "kubelet's own",
        ),
        (json!({"image": {"repository": "a/b:1"}}), "repository"),
        (json!({"image": {"tag": "sha256:00"}}), "tag"),
        (
            json!({"pools": {"a": {"values": ["x"], "image": {"tga": "2"}}}}),
            "tga",
        ),
        (json!({"metrics": {"port": 0}}), "port"),
        (json!({"controller": {"port": 9464}}), "must differ"),
        (
            json!({"controller": {"silentAfter": "24h1s"}}),
            "at most 24h",
        ),
        (
            json!({"metrics": {"address": "::1", "podMonitor": {"enabled": true}}}),
            "loopback",
        ),
        (json!({"metrics": {"clientCaSecret": "ca"}}), "tlsSecret"),
        (json!({"hostBinary": {"folder": "bin"}}), "folder"),
        (json!({"pools": {"a": {}}}), "values"),
        (json!({"pools": {"default": {"values": ["x"]}}}), "default"),
        (json!({"pools": {"a": own_prefix}}), "all pools share it"),
        (
            json!({"pools": {"a": {"values": ["x"]}, "b": {"values": ["x"]}}}),
            "already in a pool",
        ),
    ] {
        let output = template(&values, &[]);
        assert!(
            output.code != 0 && output.stderr.contains(cause),
            "{values}: {output:?}"
        );
    }
}

#[test]
fn the_schema_takes_every_key_of_the_agents_config_or_none() {
    for config in [json!(Config::default()), Value::Null] {
        let objects = Objects::render(&json!({"config": config}), &[]);
        assert_eq!(objects.config("node-health"), Config::default());
    }
}

#[test]
fn the_schema_takes_each_example_of_the_manual() {
    let pages = [
        "platforms",
        "links",
        "hardware",
        "configuration",
        "sandbox",
        "gpus",
        "rules",
    ];
    for page in pages.map(|name| read(&format!("../docs/{name}.md"))) {
        for block in page.split("```yaml").skip(1) {
            let config: Value = serde_saphyr::from_str(block.split("```").next().unwrap()).unwrap();
            template(&json!({"config": config}), &[]).ok();
        }
    }
}

#[test]
fn the_admission_policy_is_left_out_below_kubernetes_1_30() {
    for (version, policies) in [("1.29.9", 0), ("v1.30.0-eks-1234", 4)] {
        let objects = Objects::render(&json!({}), &["--kube-version", version]);
        for kind in [
            "ValidatingAdmissionPolicy",
            "ValidatingAdmissionPolicyBinding",
        ] {
            assert_eq!(objects.all(kind).count(), policies, "{version}");
        }
    }
}

#[test]
fn the_agent_may_read_pods_only_where_its_config_needs_their_labels() {
    for (path, reads_pods) in [
        (json!({"name": "a", "namespaces": ["a"]}), false),
        (json!({"name": "a", "podLabels": {"network": "b"}}), true),
    ] {
        let pool = json!({"values": ["a"], "config": {"sandbox": {"paths": [path]}}});
        let objects = Objects::render(&json!({"pools": {"a": pool}}), &[]);
        let labels = objects.config("node-health-a").sandbox.label_keys();
        let rules = objects.get("ClusterRole", "node-health")["rules"].to_string();
        assert_eq!(
            [!labels.is_empty(), rules.contains("pods")],
            [reads_pods; 2]
        );
    }
}

#[test]
fn systemd_takes_the_unit_and_it_has_the_capabilities_of_the_chart() {
    let unit = read("node-health.service");
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("node-health.service");
    let here = unit.replace("/usr/local/bin/node-health", binary().to_str().unwrap());
    fs::write(&file, here).unwrap();
    let output = command("systemd-analyze").arg("verify").arg(file).run();
    // An unknown key only draws a warning.
    assert!(
        output.code == 0 && !output.stderr.contains("node-health"),
        "{output:?}"
    );

    let objects = Objects::render(&json!({"privileged": false}), &[]);
    let context = &objects.pod("node-health")["containers"][0]["securityContext"];
    let key = "CapabilityBoundingSet=CAP_";
    let named = unit.lines().find_map(|line| line.strip_prefix(key));
    let named: Vec<_> = named.unwrap().split(" CAP_").collect();
    assert_eq!(context["capabilities"]["add"], json!(named));
}
