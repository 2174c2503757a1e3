//! A whole cluster: the control plane in a lab, and containerd and a kubelet in a guest.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    ApiServer, Guest, Health, Lab, Output, Process, Run,
    agent::binary,
    api_server::{ADMIN_TOKEN, Node, PORT},
    command,
    guest::{self, quote},
    oci::{self, Image},
    process::{show_if_panicking, tool},
    tools, wait,
};

/// The name of the guest's Node.
pub const NAME: &str = "guest";

/// Where the guest reaches the API server. No kube-proxy runs, so the cluster IP does not work.
pub const API_ADDRESS: &str = "192.0.2.1";

/// An image that sleeps, and has a shell. It is also the sandbox image.
pub const SLEEPER: &str = "localhost/sleeper:1";

/// How many pods the address pool has room for.
pub const POD_ADDRESSES: u8 = 2;

/// For anything that the emulated kubelet has a part in. Only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(600);

const GUEST_ADDRESS: &str = "192.0.2.2";

/// The guest has more memory than processor time, so its Go programs collect garbage less often.
const GO_SETTINGS: &str = "GOGC=400";

const CONTAINERD: &str = r#"
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/sleeper:1"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
conf_dir = "/etc/cni/net.d"
[timeouts]
"io.containerd.timeout.shim.cleanup" = "2m"
"io.containerd.timeout.shim.load" = "2m"
"io.containerd.timeout.shim.shutdown" = "2m"
"io.containerd.timeout.task.state" = "2m"
"#;

pub struct Cluster {
    pub api: ApiServer,
    pub guest: Guest,
    helm_home: PathBuf,
    _controllers: [Process; 2],
}

impl Cluster {
    /// Returns once the node is `Ready` and has the image of the binary under test.
    ///
    /// The guest's first NIC, `eth0`, leads to the control plane. `hardware` may add more.
    #[track_caller]
    pub fn new(
        lab: &Lab,
        kernel: &guest::Kernel,
        hardware: impl FnOnce(guest::Builder) -> guest::Builder,
    ) -> Self {
        let flags = ["--kubelet-preferred-address-types=InternalIP"];
        let api = ApiServer::for_guest(lab, &flags);
        let controllers = control_plane(&api);

        let mut builder = Guest::builder(kernel)
            .memory(1536)
            .time_limit(4 * DEADLINE)
            .tap("tap0")
            .modules(&["overlay", "veth", "bridge"])
            .with_agent()
            .programs(&["containerd", "containerd-shim-runc-v2", "ctr", "runc"])
            .programs(&["kubelet"])
            .copy(&images(lab), "/images")
            .file("/etc/containerd/config.toml", CONTAINERD)
            .file("/etc/cni/net.d/10-pods.conflist", network().to_string())
            .file("/etc/kubelet/config.json", kubelet().to_string())
            .file("/etc/kubelet/kubeconfig", api.kubeconfig_text(ADMIN_TOKEN))
            .file("/etc/passwd", "root:x:0:0::/:/bin/sh\n")
            .file("/etc/hosts", "127.0.0.1 localhost\n")
            .file("/etc/resolv.conf", "");
        for plugin in ["bridge", "host-local", "loopback"] {
            let from = tool(&format!("/usr/lib/cni/{plugin}"));
            builder = builder.program_at(&from, &format!("/opt/cni/bin/{plugin}"));
        }
        let cluster = Self {
            guest: hardware(builder).boot(),
            helm_home: lab.folder("helm"),
            _controllers: controllers,
            api,
        };
        cluster.start_node();
        cluster
    }

    #[track_caller]
    fn start_node(&self) {
        let start = format!(
            "hostname {NAME}
            ip address add {GUEST_ADDRESS}/24 dev eth0
            ip link set eth0 up
            {GO_SETTINGS} containerd >/var/log/containerd.log 2>&1 &
            until [ -S /run/containerd/containerd.sock ]; do sleep 1; done"
        );
        self.guest.sh(&start).ok();
        for image in ["sleeper", "agent"] {
            let import =
                format!("ctr --connect-timeout 4m -n k8s.io images import /images/{image}");
            self.guest.sh(&import).ok();
        }
        self.start_kubelet();
        self.wait_node("the node to take pods", |node| {
            node.condition("Ready")["status"] == "True" && node.0["spec"]["taints"].is_null()
        });
    }

    #[track_caller]
    pub fn start_kubelet(&self) {
        let start = format!(
            "{GO_SETTINGS} kubelet --config /etc/kubelet/config.json --kubeconfig /etc/kubelet/kubeconfig \
               --node-ip {GUEST_ADDRESS} >>/var/log/kubelet.log 2>&1 &
            echo $! >/rig/kubelet.pid"
        );
        self.guest.sh(&start).ok();
    }

    #[track_caller]
    pub fn stop_kubelet(&self) {
        let stop = "pid=$(cat /rig/kubelet.pid); kill $pid; while kill -0 $pid; do sleep 1; done";
        self.guest.sh(stop).ok();
    }

    /// helm as the administrator, in the namespace `node-health`, with no arguments yet.
    pub fn helm(&self) -> Command {
        let mut helm = command("helm");
        helm.current_dir(tools::checkout())
            .env("HELM_NAMESPACE", "node-health")
            .env("HOME", &self.helm_home)
            .env("XDG_CACHE_HOME", &self.helm_home)
            .env("KUBECONFIG", self.api.kubeconfig());
        helm
    }

    /// Runs a command that waits for the node, and so may take longer than others. It must succeed.
    #[track_caller]
    pub fn run_long(&self, command: &mut Command) {
        let mut process = Process::spawn(command, &self.helm_home.join("long.log"));
        let code = wait::ok_within(DEADLINE, "a command to end", || {
            process.exit_code().context("it still runs")
        });
        assert_eq!(code, 0, "{command:?}");
    }

    #[track_caller]
    pub fn wait_node(&self, what: &str, done: impl Fn(&Node) -> bool) -> Node {
        let path = format!("/api/v1/nodes/{NAME}");
        Node(self.wait_object(what, &path, |node| done(&Node(node.clone()))))
    }

    /// Waits until there is something at this path of the API, and it is `done`.
    #[track_caller]
    pub fn wait_object(&self, what: &str, path: &str, done: impl Fn(&Value) -> bool) -> Value {
        wait::ok_within(DEADLINE, what, || -> Result<Value> {
            let text = self.api.kubectl(&["get", "--raw", path]).result()?;
            let object = serde_json::from_str(&text)?;
            ensure!(done(&object), "{object}");
            Ok(object)
        })
    }
}

/// The chart's agent, asked from the node.
impl Health for Cluster {
    fn cli(&self, args: &[&str]) -> Output {
        let args: Vec<_> = args.iter().map(|arg| quote(arg)).collect();
        self.guest.sh(&format!("node-health {}", args.join(" ")))
    }

    fn log(&self) -> String {
        self.guest.sh("cat /var/log/pods/node-health_*/*/*").stdout
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for words in ["get events -A --sort-by=.lastTimestamp", "get pods -A"] {
            let mut kubectl = self.api.kubectl_command();
            kubectl.args(words.split(' ')).arg("--request-timeout=10s");
            show_if_panicking(words, || match kubectl.output() {
                Ok(output) => String::from_utf8_lossy(&output.stdout).into(),
                Err(error) => error.to_string(),
            });
        }
        for log in ["containerd.log", "kubelet.log", "pods/node-health_*/*/*"] {
            let tail = format!("tail -n 30 /var/log/{log}");
            self.guest.show_on_failure(log, &tail);
        }
    }
}

/// A strategic merge patch with this token. kubectl would also need permission to read the object.
#[track_caller]
pub fn patch_as(api: &ApiServer, token: &str, path: &str, patch: &Value) -> Output {
    let mut curl = command("curl");
    curl.args(["--silent", "--show-error", "--fail-with-body"])
        .args(["--noproxy", "*", "--oauth2-bearer", token, "--cacert"])
        .arg(api.ca())
        .args(["--request", "PATCH", "--data", &patch.to_string()])
        .args(["-H", "Content-Type: application/strategic-merge-patch+json"])
        .arg(format!("https://{API_ADDRESS}:{PORT}{path}"))
        .run()
}

fn control_plane(api: &ApiServer) -> [Process; 2] {
    let manager = [
        "--controllers=daemonset,deployment,replicaset,job,garbagecollector,nodelifecycle,serviceaccount,root-ca-cert-publisher",
        &format!("--root-ca-file={}", api.ca().display()),
        // On a busy host, the guest may miss its heartbeats.
        "--node-monitor-grace-period=1h",
        "--flex-volume-plugin-dir=/run/lab/flex",
    ];
    [
        api.start_component("kube-controller-manager", &manager),
        api.start_component("kube-scheduler", &[]),
    ]
}

/// A folder with the archives `agent` and `sleeper`.
fn images(lab: &Lab) -> PathBuf {
    let folder = lab.folder("images");
    let sleeper = Image {
        name: SLEEPER.into(),
        entrypoint: ["/usr/bin/sleep", "86400"].map(String::from).into(),
        command: Vec::new(),
        files: ["/usr/bin/sleep", "/usr/bin/sh"]
            .map(|path| (path.into(), tool("busybox")))
            .into(),
    };
    for (name, mut image) in [("sleeper", sleeper), ("agent", Image::agent(&binary()))] {
        let libraries: Vec<_> = image.files.values().flat_map(|f| libraries(f)).collect();
        // A dev build is dynamic, and so large that unpacking it in the guest would take minutes.
        let gzip = libraries.is_empty();
        let libraries = libraries.into_iter().map(|path| (path.clone(), path));
        image.files.extend(libraries);
        // The other architecture comes first, so the node's runtime must choose its own.
        let written = oci::write(&[for_aarch64(&image, lab), image], &folder.join(name), gzip);
        written.expect("writing an image");
    }
    folder
}

/// An image of the same name with a program that claims to be for aarch64, and could not run.
fn for_aarch64(image: &Image, lab: &Lab) -> Image {
    const MACHINE: usize = 0x12;
    let mut program = fs::read(tool("busybox")).expect("reading busybox");
    program[MACHINE] = 183;
    Image {
        name: image.name.clone(),
        ..Image::agent(&lab.write("aarch64", program))
    }
}

fn libraries(program: &Path) -> Vec<PathBuf> {
    let needs = command("ldd").arg(program).run().stdout;
    let paths = needs.split_whitespace();
    let paths = paths.filter(|word| word.starts_with('/'));
    paths.map(PathBuf::from).collect()
}

fn network() -> Value {
    let last = format!("10.244.0.{}", 1 + POD_ADDRESSES);
    let range = json!({"subnet": "10.244.0.0/24", "rangeStart": "10.244.0.2", "rangeEnd": last});
    let ipam = json!({"type": "host-local", "ranges": [[range]]});
    json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "ipam": ipam}]})
}

fn kubelet() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        // For `kubectl logs` and `exec`. Only the lab can reach the guest.
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        // The guest has no iptables, and its only disk is memory.
        "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
        "nodeStatusUpdateFrequency": "5s",
        "runtimeRequestTimeout": "10m",
    })
}
