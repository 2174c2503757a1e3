//! The steps in CONTRIBUTING.md, followed in a copy of the crates that they change.

use std::{fs, path::Path};

use node_health_tests::{Output, Run, command, tools};

/// The cargo that built this test. Under sudo, `PATH` and `HOME` may lead to no other.
fn cargo(workspace: &Path, words: &str) -> Output {
    let program = Path::new(env!("CARGO"));
    let mut cargo = command(program);
    cargo.args(words.split(' ')).arg("--offline");
    cargo.env("RUSTC", program.with_file_name("rustc"));
    cargo.envs(option_env!("CARGO_HOME").map(|home| ("CARGO_HOME", home)));
    cargo.env("CARGO_TARGET_DIR", workspace.join("target"));
    cargo.env("CARGO_INCREMENTAL", "0").current_dir(workspace);
    // A test may keep one core busy, since guests run beside it.
    cargo.env("CARGO_BUILD_JOBS", "1");
    // A build may take longer than `Run::run` waits.
    let output = cargo.output().unwrap();
    Output {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

#[track_caller]
fn assert_unregistered(workspace: &Path, list: &str) {
    let output = cargo(workspace, "test -p node-health-core --lib");
    let advice = format!("Add it to {list}");
    assert!(
        output.code != 0 && output.stderr.contains(&advice),
        "{output:?}"
    );
}

#[test]
fn the_example_detector_passes_its_test_and_does_not_build_without_its_line() {
    let guide = fs::read_to_string(tools::checkout().join("CONTRIBUTING.md")).unwrap();
    let blocks = guide.split("```rust\n").skip(1);
    let blocks: Vec<_> = blocks.filter_map(|rest| rest.split("```").next()).collect();
    let [detector, line] = blocks[..] else {
        panic!("CONTRIBUTING.md has an example that is not compiled here");
    };

    let scratch = tempfile::tempdir().unwrap();
    let workspace = scratch.path();
    let mut copy = command("cp");
    copy.args(["-r", "Cargo.lock", "node-health-api", "node-health-core"]);
    copy.arg(workspace)
        .current_dir(tools::checkout())
        .run()
        .ok();
    let manifest = fs::read_to_string(tools::checkout().join("Cargo.toml")).unwrap();
    let shared = &manifest[manifest.find("[workspace.package]").unwrap()..];
    let members = "[workspace]\nresolver = '3'\nmembers = ['node-health-core']\n";
    fs::write(workspace.join("Cargo.toml"), [members, shared].concat()).unwrap();

    let path = "node-health-core/src/signals/link/detectors/link_mtu.rs";
    assert!(guide.contains(path));
    fs::write(workspace.join(path), detector).unwrap();
    assert_unregistered(workspace, "src/signals/link/detectors/mod.rs");

    let list = workspace.join(path).with_file_name("mod.rs");
    let text = fs::read_to_string(&list).unwrap();
    let (before, after) = text.rsplit_once('}').unwrap();
    fs::write(list, [before, line, "}", after].concat()).unwrap();
    let test = cargo(workspace, "test -p node-health-core --lib link_mtu");
    assert!(test.ok().contains("ok. 1 passed"));

    fs::create_dir(workspace.join("node-health-core/src/signals/unlisted")).unwrap();
    assert_unregistered(workspace, "src/signals/mod.rs");
}

#[test]
fn the_clients_need_nothing_of_linux_or_of_the_agent() {
    // The plugin's crates use `libc` only for what every Unix has, such as random bytes.
    for (package, also) in [
        ("node-health-api --features=grpc", &["libc", "kube"][..]),
        ("kubectl-node-health", &[]),
    ] {
        let words = format!("tree --locked -p {package} --edges=normal --prefix=none");
        let tree = cargo(tools::checkout(), &words).ok();
        assert!(tree.contains("\nserde "), "{tree}");
        for name in ["aya", "rustix", "netlink", "node-health-co"]
            .iter()
            .chain(also)
        {
            assert!(!tree.contains(&format!("\n{name}")), "{name} in {tree}");
        }
    }
}
