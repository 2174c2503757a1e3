//! Debian's CNI plugins, through the real probe.

use std::{
    fs,
    process::{Command, Stdio},
};

use node_health_tests::{
    Agent, Guest, GuestAgent, Health, Kernel, Lab, Process, Run,
    cni::{Cni, PLUGINS},
    command,
    process::Signal,
    wait,
};
use serde_json::{Value, json};

fn start(lab: &Lab) -> Agent {
    let agent = Agent::with_config(lab, "{}");
    agent.wait_sensor("sandbox", "active");
    agent
}

/// Every plugin process that has ended, as `events` has it.
fn ended(agent: &impl Health) -> Vec<Value> {
    let args = "events -o json --kind sandbox --since 1h --no-follow";
    let lines = agent.cli(&args.split(' ').collect::<Vec<_>>()).ok();
    let event = |line| serde_json::from_str(line).expect("a line of JSON");
    lines.lines().map(event).collect()
}

fn fact(event: &Value) -> &Value {
    &event["fact"]["sandbox"]["ended"]
}

/// Such as `ADD host-local* eth0 exit=0`, with a star for a delegate.
fn outline(event: &Value) -> String {
    let (run, end) = (&fact(event)["run"], &fact(event)["end"]);
    let star = if run["delegate"] == true { "*" } else { "" };
    let (verb, plugin, interface) = (&run["verb"], &run["plugin"], &run["interface"]);
    let line = format!("{verb} {plugin}{star} {interface} {end}");
    line.replace(['"', '{', '}'], "").replace(':', "=")
}

/// Waits for the last of these, and then there must have been no others.
#[track_caller]
fn expect(agent: &impl Health, outlines: &[&str]) -> Vec<Value> {
    let events = wait::until(
        "the runs to be reported",
        || ended(agent),
        |events| events.len() >= outlines.len(),
    );
    assert_eq!(events.iter().map(outline).collect::<Vec<_>>(), outlines);
    events
}

fn captures_text(agent: &Agent) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", agent.pid())).expect("it runs");
    let info = |entry: fs::DirEntry| fs::read_to_string(entry.path()).ok();
    let mut infos = descriptors.flatten().filter_map(info);
    infos.any(|info| info.contains("sys_enter"))
}

/// A plugin that only exits, for tests of who counts as one.
fn bare(cni: &Cni<'_>, name: &str) -> Command {
    cni.install(name, "exit 0");
    let sandbox = cni.sandbox("shop/web");
    cni.plugin("ADD", &json!({"type": name}), &sandbox, "eth0")
}

#[test]
fn each_run_of_a_chain_is_one_line_with_its_pod_and_no_syscall_is_traced() {
    let lab = Lab::new();
    let (agent, cni) = (start(&lab), Cni::new(&lab));
    let portmap = json!({"cniVersion": "1.0.0", "name": "net0", "type": "portmap"});
    let chain = [cni.bridge("net0", "10.9.0.0/24"), portmap];
    let sandbox = cni.start_pod("shop/web", &chain).unwrap();
    cni.stop_pod(&sandbox, &chain[..1]);

    let events = expect(
        &agent,
        &[
            "ADD loopback lo exit=0",
            "ADD host-local* eth0 exit=0",
            "ADD bridge eth0 exit=0",
            "ADD portmap eth0 exit=0",
            "DEL host-local* eth0 exit=0",
            "DEL bridge eth0 exit=0",
            "DEL loopback lo exit=0",
        ],
    );
    let pod = json!({"namespace": "shop", "name": "web", "uid": "uid-shop-web"});
    for event in &events {
        assert_eq!(fact(event)["run"]["pod"], pod);
        assert_eq!(fact(event)["run"]["container"], sandbox.container);
        assert_ne!(fact(event)["took"], "0s");
    }
    let text = agent.cli(&["events", "--pod", "web", "--since", "1h", "--no-follow"]);
    let text = text.ok();
    let short = &sandbox.container[..13];
    let bridge = format!("ADD bridge eth0 container {short}: ok in ");
    assert_eq!(text.lines().count(), events.len());
    let line = text.lines().nth(2).unwrap();
    assert!(
        line.contains("shop/web") && line.contains(&bridge),
        "{text}"
    );
    assert!(!captures_text(&agent));
}

#[test]
fn text_is_captured_for_the_retry_of_a_failure_and_then_no_longer() {
    let lab = Lab::new();
    let (agent, cni) = (start(&lab), Cni::new(&lab));
    let network = cni.bridge("net0", "10.9.0.0/30");
    let add = |pod| cni.plugin("ADD", &network, &cni.sandbox(pod), "eth0").run();
    add("shop/first").ok();
    add("shop/web");
    wait::until("capture", || captures_text(&agent), |on| *on);
    add("shop/web");
    wait::until("capture to end", || captures_text(&agent), |on| !on);

    let texts: Vec<_> = (ended(&agent).iter())
        .filter(|event| outline(event) == "ADD bridge eth0 exit=1")
        .map(|event| fact(event)["text"].clone())
        .collect();
    let full = "failed to allocate for range 0: no IP addresses available in range set: \
                10.9.0.1-10.9.0.2";
    assert_eq!(texts, [Value::Null, json!(full)]);
}

#[test]
fn a_long_error_keeps_its_cause_and_a_crash_its_stderr() {
    let config = json!({"token": "hunter2", "routes": vec!["10.0.0.0/8"; 2000]});
    let long = json!({"code": 999, "msg": format!("\x1b[2Jbad {config}: range is full")});
    let lab = Lab::new();
    let (agent, cni) = (start(&lab), Cni::new(&lab));
    let file = lab.write("error.json", long.to_string());
    // One write, as a real plugin makes. The shell's own output comes in pieces.
    let write = "local $/; syswrite STDOUT, <>; exit 1";
    let wordy = format!("exec perl -e '{write}' {}", file.display());
    for (name, script, text) in [
        ("wordy", &*wordy, "?[2Jbad ...: range is full"),
        ("crash", "echo panic: nil >&2; kill -ABRT $$", "panic: nil"),
    ] {
        cni.install(name, &format!("ulimit -c 0; {script}"));
        let (plugin, pod) = (json!({"type": name}), format!("shop/{name}"));
        let add = || cni.plugin("ADD", &plugin, &cni.sandbox(&pod), "eth0").run();
        add();
        wait::until("capture", || captures_text(&agent), |on| *on);
        add();
        wait::until("capture to end", || captures_text(&agent), |on| !on);
        assert_eq!(fact(ended(&agent).last().unwrap())["text"], text);
    }
}

#[test]
fn a_plugin_that_hangs_is_a_wedge_before_it_ends_and_its_kill_is_reported() {
    let lab = Lab::new();
    let agent = Agent::with_config(&lab, "sandbox: {window: 1s}");
    agent.wait_sensor("sandbox", "active");
    let cni = Cni::new(&lab);
    let network = cni.bridge("net0", "10.9.0.0/24");
    let lock = cni.lock_addresses("net0");
    let [mut first, _second] = ["shop/a", "shop/b"].map(|pod| {
        let mut plugin = cni.plugin("ADD", &network, &cni.sandbox(pod), "eth0");
        Process::spawn(&mut plugin, &lab.path("plugins.log"))
    });
    let status = agent.wait_alert("SandboxWedged");
    let alert = status.alert_on("SandboxWedged", "bridge/eth0");
    assert_eq!([&alert["signature"], &alert["action"]], ["hang", "none"]);
    assert!(ended(&agent).is_empty());

    first.end(Signal::KILL);
    expect(&agent, &["ADD bridge eth0 signal=9"]);
    drop(lock);
    agent.wait_no_alert("SandboxWedged");
}

#[test]
fn a_second_interface_is_a_run_but_its_ipam_and_a_leftover_helper_are_not() {
    let lab = Lab::new();
    let (agent, cni) = (start(&lab), Cni::new(&lab));
    let [first, second] = [("net0", "10.9.0.0/24"), ("net1", "10.9.1.0/24")]
        .map(|(name, subnet)| lab.write(name, cni.bridge(name, subnet).to_string()));
    lab.sh("mkfifo go").ok();
    cni.install("telemetry", "exit 0");
    // The helper starts only after the plugin has ended, when it could pass for the next in a chain.
    let script = format!(
        "$CNI_PATH/bridge < {} > /dev/null
         CNI_IFNAME=net1 $CNI_PATH/bridge < {}
         /bin/true
         (read go < {}; exec $CNI_PATH/telemetry) > /dev/null 2>&1 &",
        first.display(),
        second.display(),
        lab.path("go").display(),
    );
    cni.install("meta", &script);
    cni.start_pod("shop/web", &[json!({"type": "meta"})])
        .unwrap();
    lab.sh("echo > go").ok();
    expect(
        &agent,
        &[
            "ADD loopback lo exit=0",
            "ADD host-local* eth0 exit=0",
            "ADD bridge* eth0 exit=0",
            "ADD host-local* net1 exit=0",
            "ADD bridge net1 exit=0",
            "ADD meta eth0 exit=0",
            "ADD telemetry* eth0 exit=0",
        ],
    );
}

#[test]
fn only_root_in_the_nodes_namespaces_is_a_plugin_with_or_without_host_pid() {
    let own_pids = ["unshare", "--pid", "--kill-child", "--mount-proc"];
    let lab = Lab::new();
    let agents = [start(&lab), Agent::builder(&lab).wrapper(&own_pids).start()];
    agents[1].wait_sensor("sandbox", "active");
    let cni = Cni::new(&lab);
    let mut real = bare(&cni, "real");
    let variables = cni.env("ADD", &cni.sandbox("shop/web"), "eth0");
    for wrapper in [
        "setpriv --reuid=1000",
        "setpriv --reuid=1000 unshare --map-root-user",
        "unshare --net",
        "unshare --pid --fork",
    ] {
        let words: Vec<_> = wrapper.split(' ').collect();
        let mut other = command(words[0]);
        other.args(&words[1..]).arg("env");
        other.args(variables.iter().map(|(name, is)| format!("{name}={is}")));
        other.arg("/bin/true").run().ok();
    }
    command("true").env("CNI_COMMAND", "ADD").run().ok();
    let mut lookalike = command("true");
    let renamed = variables.iter().map(|(name, is)| (format!("{name}_"), is));
    lookalike.envs(renamed).run().ok();
    real.run().ok();
    for agent in &agents {
        expect(agent, &["ADD real eth0 exit=0"]);
    }
}

#[test]
fn variables_are_found_behind_32_kib_of_any_shape_and_giving_up_is_counted() {
    let lab = Lab::new();
    let (agent, cni) = (start(&lab), Cni::new(&lab));
    // The environment is passed in sorted order, so all of these come before `CNI_`.
    let short = (0..32 * 1024 / 5).map(|n| {
        let letter = |n: u32| char::from_digit(n % 36, 36).unwrap();
        let name = format!("{}{}{}", n / 1296, letter(n / 36), letter(n));
        (name, String::new())
    });
    bare(&cni, "short").envs(short).run().ok();
    // Around the size of one read, with a false variable where the next read begins.
    let decoys = (490..530).map(|n| (format!("A{n}"), "x".repeat(n) + "CNI_COMMAND=DEL"));
    let mut plugin = bare(&cni, "long");
    plugin.envs(decoys.clone());
    plugin.envs(decoys.map(|(name, value)| (name.replace('A', "Z"), value)));
    plugin.env("B", "x".repeat(100_000)).run().ok();
    expect(&agent, &["ADD short eth0 exit=0", "ADD long eth0 exit=0"]);
    assert!(agent.status()["overflows"]["environment scan"].is_null());

    let huge = (0..6).map(|n| (format!("A{n}"), "x".repeat(100_000)));
    bare(&cni, "huge").envs(huge).run().ok();
    agent.wait_for("the scan to give up", |status| {
        status["overflows"]["environment scan"] == 1
    });
}

#[test]
fn a_short_environment_is_searched_at_every_alignment_and_up_to_its_end() {
    let lab = Lab::new();
    let (agent, cni) = (start(&lab), Cni::new(&lab));
    let plugin = bare(&cni, "short");
    // All `CNI_` variables get one alignment, or another's name could match in place of the command's.
    let mut variables = Vec::new();
    for (name, value) in plugin.get_envs() {
        let variable = format!("{}={}", name.display(), value.unwrap_or_default().display());
        if variable.starts_with("CNI_") && !variable.starts_with("CNI_COMMAND") {
            let filler = "x".repeat(8 - (variable.len() + 5) % 8);
            let filler = format!("F{:x}={filler}", variables.len());
            variables.extend([variable, filler]);
        }
    }
    variables.push("CNI_COMMAND=ADD".into());
    let size: usize = variables.iter().map(|it| it.len() + 1).sum();
    let around_4_kib = (4090..4100).map(|total| total - size - "A=\0".len());
    for length in (0..8).chain(around_4_kib) {
        let mut env = command("env");
        env.args(["-i", &format!("A={}", "x".repeat(length))]);
        env.args(&variables).arg(plugin.get_program()).run().ok();
    }
    expect(&agent, &["ADD short eth0 exit=0"; 18]);
}

#[test]
fn runs_that_overflow_the_ring_are_counted_and_later_ones_are_seen() {
    let lab = Lab::new();
    let (mut agent, cni) = (start(&lab), Cni::new(&lab));
    let variables = cni.env("CHECK", &cni.sandbox("shop/web"), "eth0");
    agent.signal(Signal::STOP);
    for _ in 0..300 {
        let mut check = command("true");
        check
            .envs(variables.clone())
            .env("CNI_ARGS", "x".repeat(2000));
        check.run().ok();
    }
    agent.signal(Signal::CONT);
    agent.wait_for("the loss to be counted", |status| {
        status.sensor("sandbox")["lost"].as_u64() > Some(0)
    });
    bare(&cni, "later").run().ok();
    let last = || ended(&agent).last().map(outline);
    wait::until("the next run", last, |last| {
        last.as_deref() == Some("ADD later eth0 exit=0")
    });
}

#[test]
fn a_real_plugin_and_its_error_are_seen_on_each_guest_kernel_with_no_tracefs() {
    let _lab = Lab::new();
    let plugin = std::path::Path::new(PLUGINS).join("host-local");
    for kernel in Kernel::all() {
        let guest = Guest::builder(&kernel).with_agent();
        let guest = guest.program_at(&plugin, "/cni/host-local").boot();
        guest.sh("umount /sys/kernel/tracing").ok();
        let agent = GuestAgent::start(&guest, "sandbox: {window: 1s, minPods: 1}");
        agent.wait_sensor("sandbox", "active");
        let ipam = json!({"type": "host-local", "subnet": "10.9.0.0/30"});
        let config = json!({"cniVersion": "1.0.0", "name": "net0", "ipam": ipam});
        guest.write("/cni/config", config.to_string());
        let mut serial = 0;
        let mut add = || {
            serial += 1;
            guest.sh(&format!(
                "CNI_COMMAND=ADD CNI_CONTAINERID=c{serial} CNI_NETNS=/none CNI_IFNAME=eth0 \
                 CNI_PATH=/cni CNI_ARGS='IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web' \
                 /cni/host-local < /cni/config"
            ))
        };
        add().ok();
        expect(&agent, &["ADD host-local eth0 exit=0"]);
        let retry = || {
            add();
            agent.status().alert("SandboxWedged")["signature"].clone()
        };
        wait::until("the wedge", retry, |name| name == "address-pool-empty");
    }
}

#[test]
fn a_full_table_of_processes_is_told_as_a_loss_though_no_run_starts_or_ends() {
    let lab = Lab::new();
    let agent = start(&lab);
    // A mere fork sends no record. All of them end when their input does.
    let script = "exec 3<&0; for n in $(seq 4100); do read line <&3 & done; wait";
    let mut plugin = command("sh");
    plugin.args(["-c", script]).stdin(Stdio::piped());
    let variables = [
        ("COMMAND", "CHECK"),
        ("CONTAINERID", "c1"),
        ("IFNAME", "eth0"),
        ("PATH", "/bin"),
    ];
    plugin.envs(variables.map(|(name, value)| (format!("CNI_{name}"), value)));
    let mut plugin = plugin.spawn().unwrap();
    agent.wait_for("the loss", |now| now.sensor("sandbox")["lost"] != 0);
    plugin.wait().unwrap();
}
