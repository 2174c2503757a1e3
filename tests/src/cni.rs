//! Runs real CNI plugins in a lab, the way a container runtime does.

use std::{
    fs::{self, File},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU64, Ordering},
};

use serde_json::{Value, json};

use crate::{Lab, Output, Run, command};

/// Where Debian's `containernetworking-plugins` puts them.
pub const PLUGINS: &str = "/usr/lib/cni";

/// The plugins that a [`Cni`] starts with.
pub const INSTALLED: [&str; 5] = ["bridge", "host-local", "loopback", "portmap", "ptp"];

/// A runtime's CNI setup: a folder of plugins, and the lab as the node.
pub struct Cni<'a> {
    lab: &'a Lab,
    folder: PathBuf,
    serial: AtomicU64,
}

/// One try at a pod's network: a new container id and network namespace.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub container: String,
    namespace: String,
    name: String,
}

impl Sandbox {
    fn netns(&self) -> String {
        format!("/run/netns/{}", self.container)
    }
}

impl<'a> Cni<'a> {
    #[track_caller]
    pub fn new(lab: &'a Lab) -> Self {
        let folder = lab.folder("cni");
        fs::create_dir(folder.join("bin")).expect("making the plugins' folder");
        for name in INSTALLED {
            let real = Path::new(PLUGINS).join(name);
            assert!(
                real.is_file(),
                "there is no {}: `cargo xtask setup` installs it",
                real.display()
            );
            symlink(real, folder.join("bin").join(name)).expect("linking a plugin");
        }
        Self {
            lab,
            folder,
            serial: AtomicU64::new(1),
        }
    }

    /// `CNI_PATH`.
    pub fn bin(&self) -> PathBuf {
        self.folder.join("bin")
    }

    /// Adds a plugin that is a shell script, for faults that the real ones cannot be made to have.
    pub fn install(&self, name: &str, script: &str) {
        // A copy by another process: a file that we held open for writing might fail to run.
        let draft = self.folder.join("draft");
        fs::write(&draft, format!("#!/bin/sh\n{script}\n")).expect("writing a plugin");
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).expect("opening it");
        command("cp")
            .arg(draft)
            .arg(self.bin().join(name))
            .run()
            .ok();
    }

    /// The config of a bridge with `host-local` addresses. A /30 has room for one pod.
    pub fn bridge(&self, name: &str, subnet: &str) -> Value {
        json!({
            "cniVersion": "1.0.0",
            "name": name,
            "type": "bridge",
            "bridge": name,
            "ipam": {"type": "host-local", "subnet": subnet, "dataDir": self.folder.join("ipam")},
        })
    }

    /// `host-local` waits while another holds this network's lock, so its plugin really hangs.
    pub fn lock_addresses(&self, network: &str) -> File {
        let folder = self.folder.join("ipam").join(network);
        fs::create_dir_all(&folder).expect("making the pool's folder");
        let lock = File::create(folder.join("lock")).expect("making the lock");
        lock.lock().expect("taking the lock");
        lock
    }

    /// `pod` is `namespace/name`. Its UID follows from that.
    #[track_caller]
    pub fn sandbox(&self, pod: &str) -> Sandbox {
        let (namespace, name) = pod.split_once('/').expect("a pod is namespace/name");
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let scattered = serial.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let container = format!("{scattered:016x}").repeat(4);
        self.lab.ip(&format!("netns add {container}"));
        Sandbox {
            container,
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// The variables of one plugin run.
    pub fn env(&self, verb: &str, sandbox: &Sandbox, interface: &str) -> [(&str, String); 6] {
        let Sandbox {
            container,
            namespace,
            name,
        } = sandbox;
        let args = format!(
            "K8S_POD_NAME={name};IgnoreUnknown=1;K8S_POD_UID=uid-{namespace}-{name};\
             K8S_POD_INFRA_CONTAINER_ID={container};K8S_POD_NAMESPACE={namespace}"
        );
        [
            ("CNI_COMMAND", verb.into()),
            ("CNI_CONTAINERID", container.clone()),
            ("CNI_NETNS", sandbox.netns()),
            ("CNI_IFNAME", interface.into()),
            ("CNI_PATH", self.bin().display().to_string()),
            ("CNI_ARGS", args),
        ]
    }

    /// One run of the plugin that the config's `type` names, not yet started.
    #[track_caller]
    pub fn plugin(
        &self,
        verb: &str,
        config: &Value,
        sandbox: &Sandbox,
        interface: &str,
    ) -> Command {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let stdin = self.folder.join(format!("stdin-{serial}"));
        fs::write(&stdin, config.to_string()).expect("writing the config");
        let name = config["type"].as_str().expect("a config has a type");
        let mut plugin = command(self.bin().join(name));
        plugin
            .envs(self.env(verb, sandbox, interface))
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .stdin(File::open(&stdin).expect("opening the config"));
        fs::remove_file(stdin).expect("removing the config");
        plugin
    }

    /// One try, as containerd makes it: loopback, then the chain on `eth0`, and DELs if that fails.
    /// The error is the output of the plugin that failed.
    #[track_caller]
    pub fn start_pod(&self, pod: &str, chain: &[Value]) -> Result<Sandbox, Output> {
        let sandbox = self.sandbox(pod);
        self.plugin("ADD", &loopback(), &sandbox, "lo").run().ok();
        let mut result = Value::Null;
        for config in chain {
            let mut config = config.clone();
            if !result.is_null() {
                config["prevResult"] = result;
            }
            let output = self.plugin("ADD", &config, &sandbox, "eth0").run();
            if output.code != 0 {
                self.stop_pod(&sandbox, chain);
                return Err(output);
            }
            result = output.json();
        }
        Ok(sandbox)
    }

    #[track_caller]
    pub fn stop_pod(&self, sandbox: &Sandbox, chain: &[Value]) {
        for config in chain.iter().rev() {
            self.plugin("DEL", config, sandbox, "eth0").run();
        }
        self.plugin("DEL", &loopback(), sandbox, "lo").run();
        self.lab.ip(&format!("netns delete {}", sandbox.container));
    }
}

fn loopback() -> Value {
    json!({"cniVersion": "1.0.0", "name": "lo", "type": "loopback"})
}
