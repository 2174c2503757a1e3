//! gRPC through grpcurl, which is built on grpc-go as the real clients are.

use std::{path::Path, process::Command};

use serde_json::Value;

use crate::{Lines, Output, Run, command};

/// Replies show fields with default values too.
pub struct Grpc {
    target: String,
    flags: Vec<String>,
}

impl Grpc {
    pub fn unix(socket: &Path) -> Self {
        Self::tcp(&format!("unix://{}", socket.display()))
    }

    /// Without TLS.
    pub fn tcp(address: &str) -> Self {
        Self {
            target: address.into(),
            flags: vec!["-plaintext".into(), "-emit-defaults".into()],
        }
    }

    /// Takes the service from this file, and not from reflection.
    pub fn proto(self, file: &Path) -> Self {
        let folder = file.parent().unwrap_or(file).to_string_lossy();
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        self.flags(&["-import-path", &folder, "-proto", &name])
    }

    /// More of grpcurl's flags.
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|flag| flag.to_string()));
        self
    }

    /// Calls a method such as `nodehealth.v1.Health/Get` with an empty request. It must succeed.
    #[track_caller]
    pub fn get(&self, method: &str) -> Value {
        self.call(method, "{}").json()
    }

    /// Calls a method with a request in JSON.
    #[track_caller]
    pub fn call(&self, method: &str, request: &str) -> Output {
        self.command(&["-d", request]).arg(method).run()
    }

    /// Opens a stream with an empty request. Read it with [`Lines::json`] or [`Lines::wait_json`].
    pub fn watch(&self, method: &str) -> Lines {
        Lines::spawn(self.command(&["-d", "{}"]).arg(method))
    }

    /// The services that reflection lists.
    #[track_caller]
    pub fn services(&self) -> Vec<String> {
        let list = self.command(&[]).arg("list").run().ok();
        list.lines().map(String::from).collect()
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut grpcurl = command("grpcurl");
        // The default of 10 s is too short for a busy machine.
        grpcurl.args(["-connect-timeout", "60"]).args(&self.flags);
        grpcurl.args(flags).arg(&self.target);
        grpcurl
    }
}
