//! What kubectl runs to complete a command of the plugin. The plugin knows the answers.

use std::{env, io, process::Command};

fn main() -> io::Result<()> {
    let mut plugin = Command::new("kubectl-node_health");
    plugin.arg("__complete").args(env::args_os().skip(1));
    plugin.status().map(drop)
}
