//! Which nodes are told `shared`, and which `local`.

use super::*;

#[test]
fn three_nodes_that_begin_to_fail_alike_within_a_window_are_shared_while_they_do() {
    let mut cluster = Cluster::new(5, WITH_PODS);
    cluster.fail([0, 1], "api-server");
    cluster.fail([4], "hang");
    cluster.wait(Span::mins(10));
    assert_eq!(cluster.shown(), "-----");
    cluster.fail([2], "api-server");
    cluster.shows_soon("sss--");

    // An idle node gets its first pod late in the outage.
    cluster.wedge(0..3, json!("shared"));
    cluster.wait(Span::mins(90));
    cluster.fail([3], "api-server");
    cluster.wait(Span::secs(6));
    assert_eq!(cluster.shown(), "ssss-");
    assert_eq!(
        cluster.nodes[&name(0)].fleet.as_ref().unwrap().paths[0].nodes,
        4
    );

    [0, 3]
        .into_iter()
        .for_each(|node| cluster.publish(node, 600, &[]));
    cluster.shows_soon("-----");
    assert!(cluster.nodes.values().all(|it| it.fleet.is_none()));
}

#[test]
fn old_warnings_do_not_hide_a_later_fault_of_one_node_but_a_later_outage_is_shared() {
    let mut cluster = Cluster::new(6, WITH_PODS);
    cluster.fail(0..3, "unrecognized");
    cluster.wait(Span::mins(60));
    cluster.wedge([0], json!("shared"));
    cluster.fail([3], "unrecognized");
    cluster.wedge([3], Value::Null);
    cluster.shows_soon("sss---");
    cluster.fail([4, 5], "unrecognized");
    cluster.shows_soon("ssssss");
}

#[test]
fn the_wedges_that_an_outage_has_left_are_not_local() {
    let mut cluster = Cluster::new(6, WITH_PODS);
    let wedge = [cluster.alert("SandboxWedged", "calico/eth0", "hang")];
    (0..4).for_each(|node| cluster.publish(node, 600, &wedge));
    cluster.start_pods([4, 5]);
    cluster.shows_soon("------");
}

#[test]
fn local_ends_when_a_third_node_fails_alike_unless_it_has_made_a_wedge() {
    let mut cluster = Cluster::new(5, WITH_PODS);
    cluster.fail([0, 1], "hang");
    cluster.start_pods([3, 4]);
    cluster.shows_soon("ll---");
    cluster.wait(Span::mins(11));
    cluster.wedge([0], Value::Null);
    cluster.fail([2], "hang");
    cluster.shows_soon("l----");
}

#[test]
fn pods_that_started_before_an_outage_of_another_signature_show_nothing() {
    let mut cluster = Cluster::new(6, WITH_PODS);
    cluster.fail([0], "hang");
    cluster.start_pods([1, 2]);
    cluster.shows_soon("l-----");
    cluster.fail(1..4, "api-server");
    cluster.shows_soon("-sss--");
    cluster.start_pods([4, 5]);
    cluster.shows_soon("lsss--");
    // A replica that has not seen those pods does not undo the word.
    cluster.start_replica(WITH_PODS);
    cluster.writes.clear();
    cluster.wait(Span::mins(1));
    assert_eq!(cluster.writes, []);
}

#[test]
fn an_observe_only_agent_counts_only_while_its_pod_is_ready() {
    let mut cluster = Cluster::new(3, WITH_PODS);
    cluster.fail([0, 1], "hang");
    let alerts = [cluster.alert("SandboxFailing", "calico/eth0", "hang")];
    let text = json!({"version": 1, "windowSeconds": 600, "observeOnly": true, "alerts": alerts});
    cluster.change(&name(2), |it| {
        (it.summary, it.healthy) = (
            Some(Summary::parse(&text.to_string()).map(Failures::of)),
            vec![],
        )
    });
    cluster.shows_soon("sss");
    cluster.set_ready(2, false);
    cluster.shows_soon("---");
}

#[test]
fn failures_that_began_far_apart_are_not_shared() {
    let mut cluster = Cluster::new(4, WITH_PODS);
    for node in 0..4 {
        cluster.fail([node], "address-pool-empty");
        cluster.wait(Span::secs(301));
    }
    assert_eq!(cluster.writes, []);
}

#[test]
fn an_outage_does_not_excuse_a_node_that_was_wedged_before_it() {
    let mut cluster = Cluster::new(4, WITH_PODS);
    let alerts =
        ["SandboxFailing", "SandboxWedged"].map(|id| cluster.alert(id, "calico/eth0", "hang"));
    cluster.publish(0, 600, &alerts);
    cluster.wait(Span::mins(30));
    cluster.fail(1..4, "hang");
    cluster.shows_soon("-sss");
}

#[test]
fn local_takes_two_other_nodes_that_have_started_a_pod_since() {
    let mut cluster = Cluster::new(4, WITH_PODS);
    cluster.start_pods(1..4);
    cluster.wait(Span::secs(1));
    assert_eq!(cluster.counts.in_doubt, 0);
    cluster.fail([0], "api-server");
    cluster.start_pods([0, 1, 1]);
    let from_a_wrong_clock = cluster.now.at(cluster.now.boot + Span::mins(60)).wall;
    cluster.tell(|| Input::PodStarted(name(3), from_a_wrong_clock));
    cluster.shows_soon("----");
    assert_eq!(cluster.counts.in_doubt, 1);
    cluster.start_pods([2]);
    cluster.shows_soon("l---");
    assert_eq!(cluster.counts.in_doubt, 0);

    cluster.restart();
    cluster.wait(Span::mins(120));
    assert_eq!(cluster.shown(), "l---");
    // A later failure needs its own proof.
    cluster.fail([0], "api-server");
    cluster.shows_soon("----");
}

#[test]
fn local_gives_way_when_others_follow() {
    let mut cluster = Cluster::new(4, WITH_PODS);
    cluster.fail([0], "hang");
    cluster.start_pods(1..4);
    cluster.shows_soon("l---");
    cluster.fail([1, 2], "hang");
    cluster.shows_soon("sss-");
}

#[test]
fn a_secondary_network_is_never_local_and_does_not_speak_for_the_pod_network() {
    let mut cluster = Cluster::new(5, WITH_PODS);
    let alert = [cluster.alert("SandboxFailing", "sriov/net1", "unrecognized")];
    cluster.publish(0, 600, &alert);
    cluster.start_pods(0..5);
    cluster.shows_soon("-----");
    (1..3).for_each(|node| cluster.publish(node, 600, &alert));
    cluster.fail([3], "unrecognized");
    cluster.shows_soon("sss--");
}

#[test]
fn no_summary_of_one_node_changes_what_another_is_told() {
    let mut cluster = Cluster::new(4, WITH_PODS);
    cluster.fail([0], "hang");
    cluster.start_pods([2, 3]);
    cluster.shows_soon("l---");
    let many: Vec<_> = (0..25)
        .map(|n| cluster.alert("SandboxFailing", &format!("{n}/eth0"), "hang"))
        .collect();
    let mut ancient = many[0].clone();
    ancient["since"] = json!("0001-01-01T00:00:00Z");
    for alerts in [many, vec![ancient]] {
        cluster.publish(1, u32::MAX, &alerts);
        cluster.wait(Span::secs(10));
        assert!(cluster.shown().starts_with('l'));
    }
    for text in ["x".repeat(200_000), "{".into(), r#"{"version":2}"#.into()] {
        cluster.change(&name(1), |it| {
            it.summary = Some(Summary::parse(&text).map(Failures::of))
        });
        cluster.shows_soon("l---");
        assert_eq!(cluster.counts.unreadable.values().sum::<usize>(), 1);
    }
}

#[test]
fn a_node_that_is_off_or_whose_agent_is_silent_no_longer_counts() {
    let mut cluster = Cluster::new(3, WITH_PODS);
    cluster.fail(0..3, "hang");
    cluster.shows_soon("sss");
    cluster.change(&name(2), |it| it.is_unreachable = true);
    cluster.shows_soon("---");
    cluster.change(&name(2), |it| it.is_unreachable = false);
    cluster.shows_soon("sss");
    cluster.set_ready(2, false);
    cluster.wait(Span::mins(2));
    cluster.wait(Span::secs(1));
    cluster.shows_soon("--?");
}
