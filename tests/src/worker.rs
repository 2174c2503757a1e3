//! One node of several: a lab of its own on a thread of its own, with a real agent and CNI plugins.

use std::{
    path::PathBuf,
    slice,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    Agent, ApiServer, Cable, Health, Lab, Output, Run, Status, Switch, cni::Cni, command, wait,
};

/// A kubelet waits 10 to 15 s.
const RETRY: Duration = Duration::from_secs(1);

/// The pods that a broken network keeps waiting. They are of one namespace, the harder case.
const PODS: [&str; 2] = ["shop/cart", "shop/search"];

/// What Calico's IPAM prints when the token on its node has expired.
const UNAUTHORIZED: &str = r#"echo '{"code": 999, "msg": "error getting ClusterInformation: connection is unauthorized: Unauthorized"}'; exit 1"#;

/// The node's pod network. Each is the real `bridge` plugin, so the path is `bridge/eth0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Working,
    /// Its IPAM plugin is not installed. A node that judges alone takes that for its own fault.
    MissingPlugin,
    /// The API server refuses its IPAM plugin. A node that judges alone only warns.
    ExpiredToken,
}

/// What a [`Worker`]'s thread holds.
pub struct Machine<'a> {
    pub agent: Agent,
    pub lab: &'a Lab,
    cni: Cni<'a>,
    cables: Vec<(Cable, Switch)>,
    network: Network,
    /// When the waiting pods try next, if any wait.
    next_try: Option<Instant>,
}

type Job = Box<dyn FnOnce(&mut Machine<'_>) + Send>;

pub struct Worker {
    pub name: String,
    jobs: Option<mpsc::Sender<Job>>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// Makes the Node `node-<number>`, and starts its agent. `token` gives the agent's credentials
    /// for that Node. Call it on the API server's thread.
    #[track_caller]
    pub fn start(
        api: &ApiServer,
        number: u8,
        config: &str,
        token: impl FnOnce(&str) -> String,
    ) -> Self {
        let name = format!("node-{number}");
        api.create_node(&name);
        let (node, config) = (name.clone(), config.to_owned());
        let kubeconfig = api.kubeconfig_text(&token(&name));
        let server = rustix::thread::gettid().as_raw_nonzero().get();
        let (jobs, queue) = mpsc::channel();
        let thread = thread::spawn(move || {
            let lab = Lab::new();
            connect(&lab, number, server);
            let kubeconfig = lab.write("kubeconfig", kubeconfig);
            Machine::new(&lab, &node, &config, kubeconfig).serve(&queue);
        });
        Self {
            name,
            jobs: Some(jobs),
            thread: Some(thread),
        }
    }

    /// Runs `job` on the node's thread, which alone can reach its files and sockets.
    #[track_caller]
    pub fn with<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Machine<'_>) -> T + Send + 'static,
    ) -> T {
        let (sender, answer) = mpsc::channel();
        let job: Job = Box::new(move |machine| drop(sender.send(job(machine))));
        let sent = self.jobs.as_ref().and_then(|jobs| jobs.send(job).ok());
        let answer = sent.and_then(|()| answer.recv().ok());
        answer.unwrap_or_else(|| panic!("the thread of {} has failed", self.name))
    }

    /// Changes the network, and starts two pods. They try again until they get one.
    #[track_caller]
    pub fn start_pods(&self, network: Network) {
        self.with(move |machine| {
            (machine.network, machine.next_try) = (network, Some(Instant::now()));
        });
    }

    /// Adds an interface, which the agent's config must include, and waits until it has heard its switch.
    #[track_caller]
    pub fn connect(&self, name: &'static str, switch: &'static str, port: String) {
        self.with(move |machine| {
            let cable = machine.lab.cable(name);
            let lldpd = Switch::start(machine.lab, switch, &[(&cable.far, &port)]);
            machine.cables.push((cable, lldpd));
            let is_heard = |now: &Status| {
                now.device(name)["neighbor"] == json!({"system": switch, "port": port})
            };
            wait::until("the switch", || machine.agent.status(), is_heard);
        });
    }

    /// Pulls the cable of an interface that [`Self::connect`] has added.
    pub fn pull(&self, name: &'static str) {
        self.with(move |machine| {
            machine
                .cables
                .iter()
                .filter(|it| it.0.name == name)
                .for_each(|it| it.0.pull())
        });
    }

    #[track_caller]
    pub fn cli(&self, args: &'static [&'static str]) -> Output {
        self.with(|machine| machine.agent.cli(args))
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.with(|machine| machine.agent.status())
    }

    /// Waits until the window has passed, and the fleet's word has softened the wedge.
    #[track_caller]
    pub fn wait_shared(&self) -> Status {
        let is_shared = |now: &Status| now.alert("SandboxWedged")["softened"] == "shared";
        wait::until("a softened wedge", || self.status(), is_shared)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Dropping the sender ends the thread.
        if let Some(jobs) = self.jobs.take()
            && thread::panicking()
        {
            // So that its agent prints its log.
            let _ = jobs.send(Box::new(|_| panic!("the test has failed")));
        }
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A cable to the lab of the thread `server`, and a default route over it.
fn connect(lab: &Lab, number: u8, server: i32) {
    let [far, near] = [1, 2].map(|host| format!("198.51.100.{}", number * 4 + host));
    lab.ip(&format!(
        "link add uplink type veth peer name node{number} netns {server}"
    ));
    for words in [
        format!("address add {far}/30 dev node{number}"),
        format!("link set node{number} up"),
    ] {
        let mut ip = command("nsenter");
        ip.args(["--net", "--target", &server.to_string(), "ip"]);
        ip.args(words.split(' ')).run().ok();
    }
    lab.ip(&format!("address add {near}/30 dev uplink"));
    lab.ip("link set uplink up");
    lab.ip(&format!("route add default via {far}"));
}

impl<'a> Machine<'a> {
    fn new(lab: &'a Lab, node: &str, config: &str, kubeconfig: PathBuf) -> Self {
        let cni = Cni::new(lab);
        cni.install("token-ipam", UNAUTHORIZED);
        let agent = Agent::builder(lab).config(config);
        let agent = agent.kubernetes(node, &kubeconfig).start();
        agent.wait_sensor("sandbox", "active");
        Self {
            agent,
            lab,
            cni,
            cables: Vec::new(),
            network: Network::Working,
            next_try: None,
        }
    }

    fn serve(mut self, queue: &mpsc::Receiver<Job>) {
        loop {
            if self.next_try.is_some_and(|at| at <= Instant::now()) {
                self.try_pods();
            }
            let until = |at: Instant| at.saturating_duration_since(Instant::now());
            match queue.recv_timeout(self.next_try.map_or(RETRY, until)) {
                Ok(job) => job(&mut self),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn try_pods(&mut self) {
        let config = self.network_config();
        let started = PODS.map(|pod| self.cni.start_pod(pod, slice::from_ref(&config)).is_ok());
        assert_eq!(started, [self.network == Network::Working; 2]);
        self.next_try = started.contains(&false).then(|| Instant::now() + RETRY);
    }

    fn network_config(&self) -> Value {
        let mut config = self.cni.bridge("cni0", "10.88.0.0/24");
        config["ipam"]["type"] = json!(match self.network {
            Network::Working => "host-local",
            Network::MissingPlugin => "site-ipam",
            Network::ExpiredToken => "token-ipam",
        });
        config
    }
}
