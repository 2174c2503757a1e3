//! A real etcd and kube-apiserver, with RBAC, in a lab. No controller or scheduler runs.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{Guest, Lab, Output, Process, Run, command, guest, process::Signal, tools, wait};

/// Ports are fixed, since the lab's network is its own.
pub const PORT: u16 = 6443;
pub const ADMIN_TOKEN: &str = "admin-token";

/// The server will not advertise 127.0.0.1, and its certificate names only what it advertises.
const DEFAULT_ADDRESS: &str = "192.0.2.1";

const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: None, users: ['system:apiserver']}
  - {level: Request}
";

pub struct ApiServer {
    folder: PathBuf,
    address: String,
    flags: Vec<String>,
    server: Process,
    _etcd: Process,
}

impl ApiServer {
    /// Returns once it is ready.
    #[track_caller]
    pub fn new(lab: &Lab) -> Self {
        Self::with(lab, DEFAULT_ADDRESS, &[])
    }

    /// With more flags, and an address in the lab at which a guest reaches it.
    #[track_caller]
    pub fn with(lab: &Lab, address: &str, flags: &[&str]) -> Self {
        lab.ip(&format!("address replace {address}/32 dev lo"));
        let folder = lab.folder("api-server");
        let write = |name, text: &str| fs::write(folder.join(name), text).expect("writing a file");
        write("audit.yaml", AUDIT_POLICY);
        write(
            "tokens.csv",
            &format!("{ADMIN_TOKEN},admin,admin,system:masters\n"),
        );
        command("openssl")
            .args([
                "ecparam",
                "-name",
                "prime256v1",
                "-genkey",
                "-noout",
                "-out",
            ])
            .arg(folder.join("accounts.key"))
            .run()
            .ok();
        let etcd = Process::spawn(
            command("etcd")
                .current_dir(&folder)
                .args(["--data-dir", "etcd"]),
            &folder.join("etcd.log"),
        );
        let flags: Vec<_> = flags.iter().map(|flag| flag.to_string()).collect();
        let mut this = Self {
            server: spawn(&folder, address, &flags),
            _etcd: etcd,
            address: address.into(),
            flags,
            folder,
        };
        this.wait_until_ready();
        this
    }

    /// With a tap, `tap0`, through which a guest reaches it. See [`Self::connect`].
    #[track_caller]
    pub fn for_guest(lab: &Lab, flags: &[&str]) -> Self {
        lab.ip("tuntap add tap0 mode tap");
        lab.ip(&format!("address add {DEFAULT_ADDRESS}/24 dev tap0"));
        lab.ip("link set tap0 up");
        Self::with(lab, DEFAULT_ADDRESS, flags)
    }

    /// Boots a guest on that tap, with an administrator's `/kubeconfig`.
    #[track_caller]
    pub fn connect(&self, guest: guest::Builder) -> Guest {
        let guest = guest
            .tap("tap0")
            .file("/kubeconfig", self.kubeconfig_text(ADMIN_TOKEN));
        let guest = guest.boot();
        guest
            .sh("tap=$(basename /sys/bus/virtio/devices/*/net/*)
                ip address add 192.0.2.2/24 dev $tap; ip link set $tap up")
            .ok();
        guest
    }

    /// The certificates to trust.
    pub fn ca(&self) -> PathBuf {
        self.folder.join("certs/apiserver.crt")
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.join("admin.kubeconfig")
    }

    /// kubectl as the administrator, with our plugin and no arguments yet.
    pub fn kubectl_command(&self) -> Command {
        let plugin = env::var_os(tools::PLUGIN_VARIABLE);
        let plugin = plugin.map_or_else(|| tools::checkout().join("target/debug"), PathBuf::from);
        let mut kubectl = command("kubectl");
        kubectl
            .env(
                "PATH",
                format!(
                    "{}:{}",
                    plugin.display(),
                    env::var("PATH").unwrap_or_default()
                ),
            )
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.folder.join("cache"));
        kubectl
    }

    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> Output {
        self.kubectl_command().args(args).run()
    }

    /// `kubectl node-health` with these words.
    #[track_caller]
    pub fn plugin(&self, words: &str) -> Output {
        self.kubectl_command()
            .arg("node-health")
            .args(words.split_whitespace())
            .run()
    }

    /// A real kube-scheduler or kube-controller-manager.
    pub fn start_component(&self, name: &str, flags: &[&str]) -> Process {
        let mut program = command(name);
        program.arg("--kubeconfig").arg(self.kubeconfig());
        program.args(["--leader-elect=false", "--secure-port=0"]);
        Process::spawn(
            program.args(flags),
            &self.folder.join(format!("{name}.log")),
        )
    }

    /// Any path of the API, such as `/api/v1/events`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.kubectl(&["get", "--raw", path]).json()
    }

    /// Applies a manifest, in YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        let file = tempfile::NamedTempFile::new_in(&self.folder).expect("making a file");
        fs::write(&file, manifest).expect("writing the manifest");
        // The server validates it too, and fetching the schema is slow.
        let mut kubectl = self.kubectl_command();
        kubectl.args(["apply", "--validate=false", "-f"]);
        kubectl.arg(file.path()).run().ok();
    }

    /// A Node that is `Ready`, with no kubelet behind it.
    #[track_caller]
    pub fn create_node(&self, name: &str) {
        let ready = json!({"type": "Ready", "status": "True", "reason": "KubeletReady"});
        let node = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name},
            "status": {"conditions": [ready]},
        });
        self.apply(&node.to_string());
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> Node {
        Node(self.get(&format!("/api/v1/nodes/{name}")))
    }

    #[track_caller]
    pub fn wait_node(&self, name: &str, what: &str, done: impl Fn(&Node) -> bool) -> Node {
        wait::until(what, || self.node(name), done)
    }

    #[track_caller]
    pub fn wait_condition(&self, node: &str, kind: &str, status: &str) -> Node {
        self.wait_node(node, &format!("{kind} to be {status} on {node}"), |now| {
            now.condition(kind)["status"] == status
        })
    }

    /// The Events of every namespace.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        let events = self.get("/api/v1/events");
        events["items"].as_array().cloned().unwrap_or_default()
    }

    /// The credentials of a service account that a manifest has made.
    #[track_caller]
    pub fn account(&self, namespace: &str, name: &str) -> Account {
        self.account_with(namespace, name, &[])
    }

    /// As [`Self::account`], with a token that names this Node, as a pod's does. The Node must exist.
    #[track_caller]
    pub fn account_on(&self, node: &str, namespace: &str, name: &str) -> Account {
        let bound = ["--bound-object-kind=Node", "--bound-object-name", node];
        self.account_with(namespace, name, &bound)
    }

    #[track_caller]
    fn account_with(&self, namespace: &str, name: &str, flags: &[&str]) -> Account {
        let create = ["create", "token", name, "--namespace", namespace];
        let token = self.kubectl(&[&create, flags].concat()).ok();
        let file = tempfile::NamedTempFile::with_suffix_in(".kubeconfig", &self.folder);
        let (_, kubeconfig) = file.expect("making a file").keep().expect("keeping it");
        self.write_kubeconfig(&kubeconfig, &token);
        Account {
            user: format!("system:serviceaccount:{namespace}:{name}"),
            token,
            kubeconfig,
        }
    }

    /// The audit records of a user's requests, with their bodies, over all the server's runs.
    pub fn requests(&self, user: &str) -> Vec<Value> {
        let log = fs::read_to_string(self.folder.join("audit.log")).expect("reading the audit log");
        // The last line may be half written.
        log.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|record| record["user"]["username"] == user)
            .collect()
    }

    /// Those of [`Self::requests`] that tried to change something.
    pub fn writes(&self, user: &str) -> Vec<Value> {
        let mut requests = self.requests(user);
        requests
            .retain(|record| !matches!(record["verb"].as_str(), Some("get" | "list" | "watch")));
        requests
    }

    /// Kills the server, so connections are refused. etcd keeps the data.
    #[track_caller]
    pub fn stop(&mut self) {
        self.server.end(Signal::KILL);
    }

    /// Stops the server if it runs, and starts it again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.server = spawn(&self.folder, &self.address, &self.flags);
        self.wait_until_ready();
    }

    /// Freezes the server, so requests hang.
    pub fn pause(&mut self) {
        self.server.signal(Signal::STOP);
    }

    pub fn resume(&mut self) {
        self.server.signal(Signal::CONT);
    }

    /// A kubeconfig that needs no other file, so a guest can use it too.
    pub fn kubeconfig_text(&self, token: &str) -> String {
        let ca = command("base64").arg("-w0").arg(self.ca()).run().stdout;
        let server = format!("https://{}:{PORT}", self.address);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority-data": ca}}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        });
        config.to_string()
    }

    fn write_kubeconfig(&self, path: &Path, token: &str) {
        fs::write(path, self.kubeconfig_text(token)).expect("writing a kubeconfig");
    }

    #[track_caller]
    fn wait_until_ready(&mut self) {
        wait::ok_within(Duration::from_secs(240), "the API server", || {
            self.server.assert_running();
            // It makes its certificate before it listens.
            std::net::TcpStream::connect(("127.0.0.1", PORT))?;
            self.write_kubeconfig(&self.kubeconfig(), ADMIN_TOKEN);
            for path in [
                "/readyz",
                "/api/v1/namespaces/default",
                "/api/v1/namespaces/kube-system",
            ] {
                self.kubectl(&["get", "--raw", path]).result()?;
            }
            Ok(())
        });
    }
}

fn spawn(folder: &Path, address: &str, flags: &[String]) -> Process {
    let mut server = command("kube-apiserver");
    server
        .current_dir(folder)
        .arg(format!("--advertise-address={address}"))
        .arg(format!("--secure-port={PORT}"))
        .args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=Node,RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--allow-privileged",
            "--audit-policy-file=audit.yaml",
            "--audit-log-path=audit.log",
        ])
        .args(flags);
    Process::spawn(&mut server, &folder.join("kube-apiserver.log"))
}

pub struct Account {
    /// Its name in the audit log.
    pub user: String,
    pub token: String,
    pub kubeconfig: PathBuf,
}

/// The lookups give `Value::Null` for what is absent.
#[derive(Clone)]
pub struct Node(pub Value);

impl Node {
    pub fn condition(&self, kind: &str) -> &Value {
        let conditions = self.0["status"]["conditions"].as_array();
        let mut conditions = conditions.into_iter().flatten();
        let found = conditions.find(|condition| condition["type"] == kind);
        found.unwrap_or(&Value::Null)
    }

    pub fn label(&self, name: &str) -> &Value {
        &self.0["metadata"]["labels"][name]
    }

    pub fn annotation(&self, name: &str) -> &Value {
        &self.0["metadata"]["annotations"][name]
    }
}

impl std::fmt::Debug for Node {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut node = self.0.clone();
        node["metadata"]["managedFields"].take();
        write!(formatter, "{node:#}")
    }
}
