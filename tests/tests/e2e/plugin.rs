//! `kubectl node-health`, through real kubectl, with a real API server and real agents under the manifest's policy.

use std::{fs, thread};

use node_health_tests::{
    ApiServer, Controller, Lab, Lines, Output, Run, command,
    process::tool,
    wait,
    worker::{Network, Worker},
};
use serde_json::{Value, json};

const CONFIG: &str = "{links: {include: [eth2]}, detectors: {SandboxFailing: {after: 1s}}}";

/// Of the plugin of `Network::ExpiredToken`. An alert quotes only the phrase of its signature.
const WORDS: &str = "getting ClusterInformation: connection is unauthorized";

struct Fleet {
    workers: [Worker; 3],
    api: ApiServer,
    lab: Lab,
}

type Step = fn(&Fleet);

/// An API server is slow to start, so this is one test, and each step builds on the last.
#[test]
fn an_operator_runs_a_fleet_through_kubectl() {
    let lab = Lab::new();
    let api = ApiServer::new(&lab);
    // As the chart renders it for a rule with a condition of its own.
    let manifest = include_str!("../../../deploy/node-health.yaml");
    api.apply(&manifest.replace("'GPUProblem',", "'GPUProblem', 'LustreProblem',"));
    let token = |node: &str| api.account_on(node, "node-health", "node-health").token;
    let workers = [1, 2, 3].map(|number| Worker::start(&api, number, CONFIG, token));
    for (worker, (switch, rack)) in
        workers
            .iter()
            .zip([("leaf-7", "a"), ("leaf-7", "a"), ("leaf-8", "b")])
    {
        worker.connect("eth2", switch, worker.name.replace("node-", "Ethernet1"));
        api.kubectl(&["label", "node", &worker.name, &format!("rack={rack}")])
            .ok();
    }
    let fleet = Fleet { workers, api, lab };
    let steps: [Step; 9] = [
        two_commands_find_the_switch_and_write_the_ticket,
        explain_and_history_are_the_agents_own_and_no_one_else_can_read_them,
        silence_and_clear_report_what_each_agent_did,
        two_people_can_ask_at_once,
        a_missing_permission_is_named,
        it_follows_kubectls_habits,
        kubectl_completes_its_commands,
        a_rules_condition_counts_and_an_agent_that_only_observes_still_answers,
        a_silent_agent_is_a_group_and_holds_up_no_other,
    ];
    steps.iter().for_each(|step| step(&fleet));
}

#[track_caller]
fn assert_fails(output: Output, texts: &[&str]) -> Output {
    assert!(
        output.code != 0 && texts.iter().all(|it| output.stderr.contains(it)),
        "{output:?}"
    );
    output
}

fn groups(status: &Value) -> Value {
    let groups = status["groups"].as_array().unwrap().iter();
    groups
        .map(|it| json!([it["alert"], it["switch"], it["nodes"]]))
        .collect()
}

/// Waits until no request or reply is left on any Node.
fn wait_until_tidy(api: &ApiServer) {
    let keys = || {
        api.kubectl(&["get", "nodes", "-o", "jsonpath={..annotations}"])
            .ok()
    };
    wait::until("the annotations to go", keys, |it| {
        !it.contains("node-health/re")
    });
}

fn two_commands_find_the_switch_and_write_the_ticket(Fleet { workers, api, .. }: &Fleet) {
    let mut watch = Lines::spawn(api.kubectl_command().args([
        "node-health",
        "status",
        "--watch",
        "-o",
        "json",
    ]));
    assert_eq!(groups(&watch.json()), json!([]));
    workers.iter().for_each(|worker| worker.pull("eth2"));
    let expected = json!([
        ["LinkDown", "leaf-7", ["node-1", "node-2"]],
        ["LinkDown", "leaf-8", ["node-3"]]
    ]);
    assert_eq!(
        watch.wait_json("the dead links", |it| groups(it) == expected)["nodes"],
        3
    );

    let screen = api.plugin("status").ok();
    let lines: Vec<Vec<_>> = screen
        .lines()
        .map(|it| it.split_whitespace().collect())
        .collect();
    assert_eq!(lines[0].join(" "), "3 nodes: 3 unhealthy");
    assert_eq!(
        lines[3][..5],
        ["LinkDown", "leaf-7", "2", "critical", "repair"]
    );
    assert!(
        lines[3].ends_with(&["Ethernet11", "Ethernet12", "node-1", "node-2"]),
        "{screen}"
    );

    let ticket = api.plugin("ticket node-1 node/node-2").ok();
    for text in [
        "Node:           node-2",
        "Switch:         leaf-7 port Ethernet12",
        "Earlier:        none on record",
        "MAC: ",
        "Since: ",
    ] {
        assert!(ticket.contains(text), "{text} is not in:\n{ticket}");
    }
    assert_eq!(
        ticket
            .matches("Fault:          LinkDown on eth2 (critical; action: repair)")
            .count(),
        2
    );
}

fn explain_and_history_are_the_agents_own_and_no_one_else_can_read_them(
    Fleet { workers, api, .. }: &Fleet,
) {
    workers[0].start_pods(Network::ExpiredToken);
    // The words of a plugin are kept only once its pods have failed a few times.
    let explain = || api.plugin("explain node-1").ok();
    wait::until("the plugin's words", explain, |it| it.contains(WORDS));
    let log = json!(api.requests("system:serviceaccount:node-health:node-health")).to_string();
    assert!(log.contains("node-health/reply") && !log.contains(WORDS));
    workers[0].start_pods(Network::Working);
    wait::until(
        "the pods",
        || workers[0].status(),
        |now| now.alert_ids() == ["LinkDown"],
    );

    // The first line has the age.
    let case = |text: String| text.lines().skip(1).collect::<Vec<_>>().join("\n");
    assert_eq!(
        case(api.plugin("explain node-2 LinkDown").ok()),
        case(workers[1].cli(&["explain", "LinkDown"]).ok())
    );
    assert_eq!(
        api.plugin("history node-1 -o json").json(),
        workers[0].cli(&["history", "-o", "json"]).json()
    );
    assert!(api.plugin("history node-2").ok().contains("so far"));
    assert_fails(
        api.plugin("explain node-2 Nonsense"),
        &["no alert has the id or target \"Nonsense\""],
    );
    assert_fails(api.plugin("history node-9"), &["\"node-9\" not found"]);
    wait_until_tidy(api);
}

fn silence_and_clear_report_what_each_agent_did(Fleet { workers, api, .. }: &Fleet) {
    let silenced = || {
        workers
            .each_ref()
            .map(|it| it.status().0["silencedUntil"].is_string())
    };
    workers[0].cli(&["silence", "--for", "9h"]).ok();
    let report = api.plugin("silence --for 2h -l rack=a").ok();
    let until = api
        .node("node-1")
        .annotation("node-health/silence-until")
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(
        report,
        ["node-1", "node-2"]
            .map(|it| format!("{it}: new alerts stay warnings until {until}"))
            .join("\n")
    );
    assert_eq!(silenced(), [true, true, false]);
    assert!(
        api.plugin("silence --for 0s node-1 node-2")
            .ok()
            .ends_with("node-2: the node is not silenced")
    );
    assert_eq!(silenced(), [false; 3]);

    workers[0]
        .cli(&["alert", "raise", "Smoke", "--target", "one"])
        .ok();
    workers[0]
        .cli(&["alert", "raise", "Smoke", "--target", "two"])
        .ok();
    let report = api.plugin("clear Smoke --target one -l rack=a").ok();
    assert_eq!(
        report,
        "node-1: cleared Smoke\nnode-2: no such alert stands"
    );
    assert_eq!(workers[0].status().alert("Smoke")["target"], "two");
    workers[0]
        .cli(&["alert", "raise", "Smoke", "--target", "one"])
        .ok();
    assert!(
        api.plugin("ticket node-1")
            .ok()
            .contains("Earlier:        once: 20")
    );
    api.plugin("clear Smoke node-1").ok();
    assert!(
        api.plugin("clear LinkDown node-2")
            .ok()
            .contains("but the fault is still present")
    );

    assert_fails(api.plugin("clear linkdown node-1"), &["no such alert"]);
    assert_fails(
        api.plugin("clear LinkDown --target eth9 -l rack=a"),
        &["none of the nodes"],
    );
    assert_fails(api.plugin("clear LinkDown"), &["NODE", "--selector"]);
    assert_fails(
        api.plugin("silence --for 1h -l rack=c"),
        &["no node has the labels rack=c"],
    );
    assert_fails(
        api.plugin("silence --for 10M node-1"),
        &["write minutes as m"],
    );
}

fn two_people_can_ask_at_once(Fleet { api, .. }: &Fleet) {
    // A request that nobody could answer is only removed.
    api.kubectl(&["annotate", "node", "node-3", "node-health/request.0={"])
        .ok();
    let mut commands = [["history", "node-3"], ["ticket", "node-3"]].map(|words| {
        let mut kubectl = api.kubectl_command();
        kubectl.arg("node-health").args(words);
        kubectl
    });
    let [history, ticket] = thread::scope(|scope| {
        commands
            .each_mut()
            .map(|it| scope.spawn(|| it.run().ok()))
            .map(|it| it.join().unwrap())
    });
    assert!(history.contains("LASTED") && ticket.contains("leaf-8 port Ethernet13"));
    wait_until_tidy(api);
}

fn a_missing_permission_is_named(Fleet { api, .. }: &Fleet) {
    assert_fails(
        api.plugin("status --as nobody"),
        &["permission to list nodes"],
    );
    let grant = |verb: &str| {
        api.kubectl(&[
            "create",
            "clusterrole",
            verb,
            "--resource=nodes",
            "--verb",
            verb,
        ])
        .ok();
        api.kubectl(&[
            "create",
            "clusterrolebinding",
            verb,
            "--user=nobody",
            "--clusterrole",
            verb,
        ])
        .ok();
        wait::ok("the role", || {
            api.kubectl(&["auth", "can-i", verb, "nodes", "--as=nobody"])
                .result()
        });
    };
    grant("list");
    api.plugin("status --as nobody").ok();
    assert_fails(
        api.plugin("status -w --as nobody"),
        &["permission to watch nodes"],
    );
    assert_fails(
        api.plugin("explain node-1 --as nobody"),
        &["permission to watch nodes"],
    );
    grant("watch");
    assert_fails(
        api.plugin("explain node-1 --as nobody"),
        &["permission to patch nodes"],
    );
    grant("patch");
    api.plugin("explain node-1 --as nobody").ok();
}

fn it_follows_kubectls_habits(Fleet { api, lab, .. }: &Fleet) {
    assert_eq!(api.plugin("status -l rack=b -o=json").json()["nodes"], 1);
    assert_eq!(
        api.plugin("status --selector rack=c -n any").ok(),
        "No nodes were found."
    );
    let stranger = lab
        .write("stranger", api.kubeconfig_text("wrong"))
        .display()
        .to_string();
    assert_fails(
        api.plugin(&format!("status --kubeconfig {stranger}")),
        &["credentials"],
    );
    assert_fails(api.plugin("status --context other"), &["other"]);
    assert_fails(api.plugin("status --kubeconfig /none"), &["/none"]);
    // As an editor on Windows saves it.
    let saved = api
        .kubectl(&["config", "view", "--raw"])
        .ok()
        .replace('\n', "\r\n");
    let saved = lab
        .write("saved", format!("\u{feff}{saved}"))
        .display()
        .to_string();
    assert_eq!(
        api.plugin(&format!(
            "--kubeconfig={saved} --context lab status -o json"
        ))
        .json()["nodes"],
        3
    );

    let on_terminal = |variable: &str| {
        let mut script = command("script");
        let kubectl = api.kubectl_command();
        script
            .envs(
                kubectl
                    .get_envs()
                    .filter_map(|(name, value)| Some((name, value?))),
            )
            .env("TERM", "xterm");
        let line = format!(
            "env -u NO_COLOR {variable} {} node-health status",
            tool("kubectl").display()
        );
        script
            .args(["--quiet", "--return", "--command", &line, "/dev/null"])
            .run()
            .ok()
    };
    let has_colour = [
        on_terminal(""),
        on_terminal("NO_COLOR=1"),
        api.plugin("status").ok(),
    ]
    .map(|it| it.contains('\x1b'));
    assert_eq!(has_colour, [true, false, false]);
}

fn kubectl_completes_its_commands(Fleet { api, .. }: &Fleet) {
    let complete = |words: &str| {
        let words: Vec<_> = ["__complete", "node-health"]
            .into_iter()
            .chain(words.split(' '))
            .collect();
        let lines = api.kubectl(&words).ok();
        lines
            .lines()
            .map(|it| it.split('\t').next().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(complete("s"), "status silence :4");
    assert_eq!(complete("status --wa"), "--watch :4");
    assert_eq!(complete("status -o "), "text wide json :4");
    assert_eq!(complete("explain "), "node-1 node-2 node-3 :4");
    assert_eq!(
        complete("clear LinkDown --target eth2 node-1 node-3"),
        "node-3 :4"
    );
    assert_eq!(complete("explain --as stranger "), ":4");
    assert!(
        api.plugin("completion bash")
            .ok()
            .contains("--request-timeout")
    );
}

fn a_rules_condition_counts_and_an_agent_that_only_observes_still_answers(
    Fleet { workers, api, .. }: &Fleet,
) {
    // The lab has no kernel log, so this condition is `Unknown`.
    let rule = "rules: [{id: Evicted, kernelLog: evicted, condition: LustreProblem}]";
    workers[1].with(|it| it.agent.set_config(rule));
    wait::until(
        "the rule's condition",
        || api.plugin("status -o json").json(),
        |it| it["unknown"]["LustreProblem"] == json!(["node-2"]),
    );

    workers[1].with(|it| it.agent.set_config("{observeOnly: true}"));
    wait::until(
        "its marks to go",
        || api.plugin("status -o json").json(),
        |it| it["unwatched"] == json!(["node-2"]),
    );
    assert!(api.plugin("history node-2").ok().contains("LinkDown"));
    wait_until_tidy(api);
}

fn a_silent_agent_is_a_group_and_holds_up_no_other(Fleet { workers, api, lab }: &Fleet) {
    workers[2].with(|it| it.agent.kill());
    let output = assert_fails(
        api.plugin("ticket node-1 node-3 --request-timeout 8s"),
        &[
            "node-3: no agent has answered",
            "on leaf-8 port Ethernet13",
            "1 of 2 nodes failed",
        ],
    );
    assert!(output.stdout.contains("leaf-7 port Ethernet11"));
    assert_fails(
        api.plugin("silence --for 1h node-3 --request-timeout 3s"),
        &["The silence is on the Node"],
    );
    wait_until_tidy(api);

    let _controller = Controller::start(
        lab,
        &api.kubeconfig(),
        9000,
        &["--namespace=node-health", "--silent-after=8s"],
    );
    let silent = json!(["AgentSilent", null, ["node-3"]]);
    wait::until(
        "the group",
        || groups(&api.plugin("status -o json").json()),
        |it| it.as_array().unwrap().contains(&silent),
    );

    // The request of a plugin that was killed must not clear a fault that the agent finds later.
    let request = json!({"version": 1, "key": "", "at": jiff::Timestamp::now(), "question": {"clear": {"id": "LinkDown"}}});
    api.kubectl(&[
        "annotate",
        "node",
        "node-3",
        &format!("node-health/request.1={request}"),
    ])
    .ok();
    workers[2].with(|it| it.agent.restart());
    wait_until_tidy(api);
    let status = workers[2].status();
    assert!(
        status.alert("LinkDown").is_object() && status.0["silencedUntil"].is_string(),
        "{status:?}"
    );
}

#[test]
fn the_krew_manifest_names_the_plugins_files_and_version() {
    let checkout = node_health_tests::tools::checkout();
    let manifest: Value = serde_saphyr::from_str(
        &fs::read_to_string(checkout.join("deploy/krew/node-health.yaml")).unwrap(),
    )
    .unwrap();
    assert_eq!(
        manifest["spec"]["version"],
        concat!("v", env!("CARGO_PKG_VERSION"))
    );
    let platforms = manifest["spec"]["platforms"].as_array().unwrap();
    assert!(
        !platforms.is_empty()
            && platforms
                .iter()
                .all(|it| it["bin"] == "kubectl-node_health")
    );
}
