//! Every name that users' scripts, dashboards and configs may hold, against `names.txt`.

use std::{collections::BTreeSet, env, fs, path::Path, process::Command, sync::Arc};

use clap::CommandFactory;
use http_body_util::BodyExt;
use node_health_agent::{
    agent,
    cli::Cli,
    hub::{Hub, Notice},
    kubernetes::marks::{CLEAR, Marks},
    outputs::{grpc, log, metrics, socket::Socket},
    recorder::{Recorder, recording::Line},
};
use node_health_api::{
    Action, ConditionStatus, DeviceKind, Health, Mode, NodeState, Phase, SensorState, Severity,
    Softened, Status, conditions,
    fleet::{self, Fleet, Word},
    request::SILENCE_UNTIL,
    summary::{self, Summary},
};
use node_health_core::{
    engine::{Engine, tenant},
    signals::{
        Config, Fact, Observation, catalog,
        kmsg::{KmsgFact, LogLine},
        sandbox::SandboxFact,
    },
};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::{fixtures, here, lines};

/// Their keys are data.
const MAPS: [&str; 6] = [
    "detectors",
    "podLabels",
    "warnings",
    "overflows",
    "labels",
    "xid",
];

#[derive(Default)]
struct Names(BTreeSet<String>);

impl Names {
    fn add(&mut self, kind: &str, names: impl IntoIterator<Item = impl std::fmt::Display>) {
        self.0
            .extend(names.into_iter().map(|name| format!("{kind} {name}")));
    }

    fn fields(&mut self, kind: &str, path: &str, value: &Value) {
        for (key, value) in value.as_object().into_iter().flatten() {
            let path = format!("{path}.{key}");
            if !MAPS.contains(&key.as_str()) {
                self.fields(kind, &path, value);
            }
            self.add(kind, [path]);
        }
        for item in value.as_array().into_iter().flatten() {
            self.fields(kind, &format!("{path}[]"), item);
        }
    }

    fn flags(&mut self, path: &str, command: &clap::Command) {
        self.add("command", [path]);
        let kind = format!("flag {path}");
        for flag in command.get_arguments() {
            self.add(&kind, flag.get_long().map(|long| format!("--{long}")));
            self.add(&kind, flag.get_short().map(|short| format!("-{short}")));
            self.add(
                &kind,
                flag.get_env().map(|name| format!("${}", name.display())),
            );
        }
        for below in command.get_subcommands() {
            self.flags(&format!("{path} {}", below.get_name()), below);
        }
    }

    /// With each field's type and number, on which the wire depends.
    fn protos(&mut self) {
        for entry in fs::read_dir(here("../node-health-api/proto")).unwrap() {
            let text = fs::read_to_string(entry.unwrap().path()).unwrap();
            let (mut package, mut scope) = ("", "");
            for line in text
                .lines()
                .map(|line| line.split("//").next().unwrap().trim())
            {
                match line.split_whitespace().collect::<Vec<_>>()[..] {
                    ["package", name] => package = name.trim_end_matches(';'),
                    ["service" | "message" | "enum", name, ..] => scope = name,
                    [] | ["}"] | ["syntax" | "import" | "option", ..] => {}
                    _ if package.ends_with(".internal") => {}
                    _ => self.add(&format!("proto {package}.{scope}"), [line]),
                }
            }
        }
    }

    fn words(&mut self) {
        for kind in catalog::kinds() {
            self.add("alert", [kind.id]);
            let key = |name| format!(".detectors.{}.{name}", kind.id);
            self.add("config", kind.thresholds.iter().map(|own| key(own.name)));
        }
        self.add("config", [".detectors.*.severity", ".detectors.*.action"]);
        self.add("condition", conditions::ALL.iter().map(|kind| kind.name));
        self.add("sensor", catalog::sensors().map(|sensor| sensor.name));
        self.add("word action", Action::ALL);
        self.add("word device-kind", DeviceKind::ALL);
        self.add("word health", Health::ALL);
        self.add("word link", Phase::ALL);
        self.add("word mode", Mode::ALL);
        self.add("word sensor-state", SensorState::ALL);
        self.add("word severity", Severity::ALL);
        self.add("word softened", Softened::ALL);
        self.add("word state", NodeState::ALL);
        let prefix = Config::default().kubernetes.prefix();
        self.add(
            "annotation",
            [CLEAR, SILENCE_UNTIL, summary::ANNOTATION, fleet::ANNOTATION]
                .map(|name| format!("{prefix}{name}")),
        );
    }

    /// Each is read and written again, so a field that the code no longer knows is lost.
    fn fleet(&mut self) {
        let at = "2026-01-01T00:00:00Z";
        let alert = json!({"id": "A", "target": "t", "severity": "warning", "action": "none",
            "since": at, "signature": "s", "softened": "shared", "causedBy": "B", "neighbor": {"system": "s", "port": "p"}});
        let summary = json!({"version": 1, "windowSeconds": 1, "observeOnly": true, "alerts": [alert], "omitted": 1, "withdrawn": ["01:00.0"]});
        self.fields(
            "json summary",
            "",
            &json!(Summary::parse(&summary.to_string()).unwrap()),
        );
        let path =
            json!({"target": "t", "signature": "s", "since": at, "word": "shared", "nodes": 3});
        let fleet =
            json!({"version": 1, "at": at, "until": at, "paths": [path], "heartbeatMillis": 1});
        self.fields(
            "json fleet",
            "",
            &json!(Fleet::parse(&fleet.to_string()).unwrap()),
        );
        self.add("word fleet", Word::ALL);
        self.add("reason", [fleet::AGENT_SILENT]);
    }

    /// What the recordings of earlier releases cannot show.
    fn newer_than_the_fixtures(&mut self) {
        let metric = json!({"address": "a", "name": "a", "above": 1});
        let rules = json!([{"id": "A", "kernelLog": "Xid"}, {"id": "B", "metric": metric}]);
        let config = json!({
            "kubernetes": {"summary": true},
            "rdma": {"expected": [{"name": "a"}]},
            "amd": {"gpuSocket": "/a"},
            "gpu": {"rebootForReset": true, "xid": {"63": {}}},
            "rules": rules,
        });
        let started = Fact::Started {
            boot_id: "one".into(),
            machine_id: None,
            config: serde_json::from_value(config).unwrap(),
        };
        let line = LogLine {
            text: "NVRM: Xid (PCI:0000:12:00): 48, a".into(),
            ..LogLine::default()
        };
        let line = KmsgFact::Line(Arc::new(
            line.under(&serde_json::from_value(rules).unwrap()),
        ));
        let mut engine = Engine::default();
        for fact in [started, line.into()] {
            let at = engine.now();
            engine.step(&Observation { at, fact });
        }
        self.verdicts(&engine);

        let mut status = json!(engine.status());
        for list in ["alerts", "devices"] {
            status[list][0]["neighbor"] = json!({"system": "s", "port": "p"});
        }
        self.fields(
            "json status",
            "",
            &json!(serde_json::from_value::<Status>(status).unwrap()),
        );
    }

    fn verdicts(&mut self, engine: &Engine) {
        let status = engine.status();
        self.fields("config", "", &json!(engine.config()));
        self.fields("json status", "", &json!(status));
        self.fields("json tenant", "", &json!(tenant::view(&status)));
        // The others are the ids of alerts.
        let calm = status
            .conditions
            .iter()
            .filter(|own| own.status != ConditionStatus::True);
        self.add("reason", calm.map(|own| &own.reason));
        let prefix = engine.config().kubernetes.prefix();
        let marks = Marks::new(&status, &status.alerts, &prefix, true, engine.now().wall);
        self.add(
            "label",
            marks
                .labels
                .iter()
                .map(|(key, value)| format!("{key}={value}")),
        );
        self.add("annotation", marks.annotations.keys());
    }

    fn metrics(&mut self, page: &str) {
        for line in page.lines() {
            self.add("metric", line.strip_prefix("# TYPE "));
            if let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
                let keys = labels
                    .split("\",")
                    .filter_map(|label| label.split('=').next());
                self.add(&format!("metric {name} label"), keys);
            }
        }
    }

    /// Plays a recording to a hub, and asks that as users would.
    async fn outputs(&mut self, folder: &Path) {
        let mut lines = lines(&fs::read(folder.join("recording.jsonl")).unwrap()).into_iter();
        let Some(Line::Header(header)) = lines.next() else {
            panic!("{} has no header", folder.display())
        };
        let mut engine = header.state;
        let (hub, run) = Hub::start(
            engine.clone(),
            Recorder::default(),
            Arc::clone(engine.config()),
        );
        // All is queued before the hub runs, or this machine's clock would ring the recorded timers.
        for line in lines {
            if let Line::Observation(observation) = line {
                for transition in engine.step(&observation).transitions {
                    let (at, why) = (engine.now(), None);
                    let notice = Notice {
                        at,
                        transition,
                        why,
                    };
                    self.fields("json log", "", &json!(log::alert_line(&notice)));
                }
                self.verdicts(&engine);
                hub.observe(Arc::unwrap_or_clone(observation)).await;
            }
        }
        tokio::spawn(run);
        // No recording has these.
        hub.warn("config", Some("it is bad".into())).await;
        hub.send(Fact::Sandbox(SandboxFact::ScanGaveUp)).await;
        let request = http::Request::get("/metrics").body(String::new()).unwrap();
        let page = metrics::router(&hub).oneshot(request).await.unwrap();
        let page = page.collect().await.unwrap().to_bytes();
        self.metrics(str::from_utf8(&page).unwrap());

        let scratch = tempfile::tempdir().unwrap();
        let socket = scratch.path().join("socket");
        tokio::spawn(grpc::serve(Socket::bind(&socket).unwrap(), hub));
        let ask =
            async |words: &str| printed(&format!("{words} --socket {}", socket.display())).await;
        for event in ask("events -o json --since 100years --no-follow").await {
            // The fields of `fact` are a recording's, which the fixtures guard.
            let keys = event.as_object().unwrap().keys();
            self.add("json events", keys.map(|key| format!(".{key}")));
        }
        self.fields("json status", "", &ask("status -o json").await[0]);
        self.fields("json history", "", &ask("history -o json").await[0]);
        self.fields("json nico", "", &ask("status -o nico").await[0]);
    }

    /// With the sensors off and a check that fails, it is the same on any machine.
    async fn doctor(&mut self) {
        let scratch = tempfile::tempdir().unwrap();
        fs::write(scratch.path().join("off"), "enabled: false").unwrap();
        let folder = scratch.path().display();
        let words = format!(
            "doctor -o json --config {folder}/off --node-name n --kubeconfig {folder}/none"
        );
        self.fields("json doctor", "", &printed(&words).await[0]);
    }
}

/// The JSON values that a command prints.
async fn printed(words: &str) -> Vec<Value> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_node-health"));
    command.args(words.split(' '));
    let output = tokio::task::spawn_blocking(move || command.output().unwrap());
    let output = output.await.unwrap().stdout;
    let values = serde_json::Deserializer::from_slice(&output).into_iter();
    values.map(Result::unwrap).collect()
}

#[test]
fn no_public_name_comes_or_goes_unnoticed() {
    let mut names = Names::default();
    names.flags("node-health", &Cli::command());
    names.flags("kubectl node-health", &kubectl_node_health::Cli::command());
    names.protos();
    names.words();
    names.fleet();
    names.newer_than_the_fixtures();
    agent::runtime().unwrap().block_on(names.doctor());
    for folder in fixtures() {
        agent::runtime().unwrap().block_on(names.outputs(&folder));
    }

    let path = here("tests/promises/names.txt");
    let promised: BTreeSet<_> = fs::read_to_string(&path)
        .unwrap()
        .lines()
        .map(String::from)
        .collect();
    let gone: Vec<_> = promised.difference(&names.0).collect();
    assert!(
        gone.is_empty(),
        "users rely on these names, which are gone: {gone:#?}"
    );
    if env::var_os("ADD_NAMES").is_some() {
        let text: String = names.0.iter().map(|name| format!("{name}\n")).collect();
        return fs::write(path, text).unwrap();
    }
    let new: Vec<_> = names.0.difference(&promised).collect();
    assert!(
        new.is_empty(),
        "these names are new: {new:#?}\nTo promise them for ever, run `ADD_NAMES=1 cargo test --test promises`"
    );
}
