//! A real lldpd, which announces the far ends of a lab's cables as the ports of a switch.

use std::{fs, process::Command};

use rustix::mount::mount_bind;

use crate::{
    Lab, Process, command,
    process::{Signal, tool},
    tools,
};

pub struct Switch(Process);

impl Switch {
    /// `ports` pairs each interface to send on with the name to announce for it. It sends every second.
    #[track_caller]
    pub fn start(lab: &Lab, name: &str, ports: &[(&str, &str)]) -> Self {
        let folder = lab.folder("switch");
        let mut config =
            format!("configure system hostname {name}\nconfigure lldp tx-interval 1\n");
        for (interface, port) in ports {
            config += &format!("configure ports {interface} lldp portidsubtype local {port}\n");
        }
        fs::write(folder.join("lldpd.conf"), config).expect("writing lldpd's config");
        // It needs a user of its own, which this machine need not have. The mounts are the lab's.
        for (file, line) in [
            ("passwd", "_lldpd:x:65534:65534::/:/bin/false\n"),
            ("group", "_lldpd:x:65534:\n"),
        ] {
            let (original, copy) = (format!("/etc/{file}"), folder.join(file));
            let text = fs::read_to_string(&original).expect("reading the users") + line;
            fs::write(&copy, text).expect("adding lldpd's user");
            mount_bind(&copy, &original).expect("adding lldpd's user");
        }
        let interfaces: Vec<_> = ports.iter().map(|port| port.0).collect();
        let mut lldpd = with_libraries("lldpd");
        lldpd
            .args(["-d", "-I", &interfaces.join(","), "-L"])
            .arg(tool("lldpcli"));
        lldpd
            .arg("-O")
            .arg(folder.join("lldpd.conf"))
            .arg("-u")
            .arg(folder.join("socket"));
        Self(Process::spawn(&mut lldpd, &folder.join("lldpd.log")))
    }
}

/// SIGKILL would leave its unprivileged process behind.
impl Drop for Switch {
    fn drop(&mut self) {
        self.0.end(Signal::TERM);
    }
}

fn with_libraries(program: &str) -> Command {
    let mut command = command(program);
    command.env(
        "LD_LIBRARY_PATH",
        tools::cache().join("debian/usr/lib/x86_64-linux-gnu"),
    );
    command
}
