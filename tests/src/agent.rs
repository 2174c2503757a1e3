//! The real agent, in a lab.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
    process::Command,
};

use crate::{
    Grpc, Health, Lab, Lines, Output, Process, Run, command,
    process::{self, Signal},
    tools, wait,
};

/// The binary under test: `$NODE_HEALTH_BIN`, or else the checkout's dev build.
pub fn binary() -> PathBuf {
    let path = env::var_os("NODE_HEALTH_BIN").map_or_else(
        || tools::checkout().join("target/debug/node-health"),
        PathBuf::from,
    );
    assert!(
        path.is_file(),
        "there is no {}: run `cargo build`, or set NODE_HEALTH_BIN",
        path.display()
    );
    path::absolute(path).expect("the working folder exists")
}

/// `node-health` with these arguments and no others.
pub fn node_health(args: &[&str]) -> Command {
    let mut command = command(binary());
    command.args(args);
    command
}

/// How to start an agent. Its socket, state and config lie in a folder of its own.
pub struct Builder {
    folder: PathBuf,
    args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    wrapper: Vec<String>,
}

impl Builder {
    /// The text of the config file.
    pub fn config(self, text: &str) -> Self {
        self.write_config(text);
        self
    }

    /// More arguments for `run`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let args = args.into_iter().map(|arg| arg.as_ref().to_owned());
        self.args.extend(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Reports to this Node.
    pub fn kubernetes(self, node: &str, kubeconfig: &Path) -> Self {
        self.args(["--node-name", node, "--kubeconfig"])
            .args([kubeconfig])
    }

    /// A program that sets something up and then becomes the agent, such as `setpriv` or `prlimit`.
    pub fn wrapper(mut self, words: &[&str]) -> Self {
        self.wrapper = words.iter().map(|word| word.to_string()).collect();
        self
    }

    /// The whole `run` command, for an agent that should refuse to start.
    pub fn command(&self) -> Command {
        let mut run = match self.wrapper.split_first() {
            None => command(binary()),
            Some((program, args)) => {
                // Another user may have no way into the checkout.
                let copy = self.folder.join("node-health");
                if !copy.exists() {
                    command("cp").arg(binary()).arg(&copy).run().ok();
                }
                let mut wrapper = command(program);
                wrapper.args(args).arg(copy);
                wrapper
            }
        };
        run.arg("run");
        for (flag, name) in [
            ("--socket", SOCKET),
            ("--state-dir", STATE),
            ("--config", CONFIG),
        ] {
            // A test may bring its own.
            if !self.args.iter().any(|arg| arg == flag) {
                run.arg(flag).arg(self.folder.join(name));
            }
        }
        run.args(&self.args).envs(self.env.iter().cloned());
        run
    }

    /// Returns once the agent answers.
    #[track_caller]
    pub fn start(self) -> Agent {
        let mut agent = Agent {
            process: self.spawn(),
            setup: self,
        };
        agent.wait_until_it_answers();
        agent
    }

    fn spawn(&self) -> Process {
        Process::spawn(&mut self.command(), &self.folder.join("agent.log"))
    }

    fn path(&self, flag: &str, name: &str) -> PathBuf {
        let given = self.args.iter().skip_while(|arg| *arg != flag).nth(1);
        given.map_or_else(|| self.folder.join(name), PathBuf::from)
    }

    fn write_config(&self, text: &str) {
        let (draft, config) = (self.folder.join("draft"), self.path("--config", CONFIG));
        fs::write(&draft, text).expect("writing the config");
        fs::rename(draft, config).expect("moving the config into place");
    }
}

const SOCKET: &str = "health.sock";
const STATE: &str = "state";
const CONFIG: &str = "config.yaml";

/// A running `node-health run`. [`Health`] has the ways to ask it.
pub struct Agent {
    setup: Builder,
    process: Process,
}

impl Agent {
    pub fn builder(lab: &Lab) -> Builder {
        let folder = lab.folder("agent");
        // A wrapper may start it as another user.
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).expect("opening the folder");
        let builder = Builder {
            folder,
            args: Vec::new(),
            env: Vec::new(),
            wrapper: Vec::new(),
        };
        builder.config("{}")
    }

    /// An agent with this config and nothing else.
    #[track_caller]
    pub fn with_config(lab: &Lab, config: &str) -> Self {
        Self::builder(lab).config(config).start()
    }

    pub fn socket(&self) -> PathBuf {
        self.setup.path("--socket", SOCKET)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.setup.path("--state-dir", STATE)
    }

    pub fn config_path(&self) -> PathBuf {
        self.setup.path("--config", CONFIG)
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// The number on this line of its `/proc/<pid>/status`. Sizes are in KiB.
    #[track_caller]
    pub fn usage(&self, name: &str) -> u64 {
        process::usage(self.pid(), name).expect("reading the agent's usage")
    }

    /// Replaces the config file in one step. It does not wait for the reload.
    pub fn set_config(&self, text: &str) {
        self.setup.write_config(text);
    }

    /// A command that goes on printing, such as `events`, on this agent's socket.
    pub fn stream(&self, args: &[&str]) -> Lines {
        Lines::spawn(node_health(args).arg("--socket").arg(self.socket()))
    }

    pub fn grpc(&self) -> Grpc {
        Grpc::unix(&self.socket())
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    /// Ends it with SIGTERM, and returns its exit code.
    #[track_caller]
    pub fn stop(&mut self) -> i32 {
        self.process.end(Signal::TERM)
    }

    #[track_caller]
    pub fn kill(&mut self) {
        self.process.end(Signal::KILL);
    }

    /// Stops it if it runs, and starts it again on the same state.
    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.process = self.setup.spawn();
        self.wait_until_it_answers();
    }

    #[track_caller]
    fn wait_until_it_answers(&mut self) {
        wait::ok("the agent to answer", || {
            self.process.assert_running();
            self.try_status()
        });
    }
}

impl Health for Agent {
    fn cli(&self, args: &[&str]) -> Output {
        node_health(args).arg("--socket").arg(self.socket()).run()
    }

    fn log(&self) -> String {
        self.process.log()
    }
}
