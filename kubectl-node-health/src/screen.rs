//! The fleet's status as text. It fits one screen, however many nodes there are.

use std::io::{self, Write};

use node_health_api::terminal::{BAD, DOUBTFUL, GOOD, Table, age, or_dash, paint, verdict};

use crate::fleet::{Fleet, Group, State};

const MAX_ROWS: usize = 20;
const MAX_SWITCHES: usize = 5;

/// The characters that a list of names may take in a row.
const NAMES_WIDTH: usize = 32;
const DETAILS_WIDTH: usize = 24;

/// With `wide`, nothing is left out.
pub fn print(out: &mut impl Write, fleet: &Fleet, wide: bool) -> io::Result<()> {
    let bound = |limit: usize| if wide { usize::MAX } else { limit };
    writeln!(out, "{}", headline(fleet))?;

    let mut table = Table::new([
        "ALERT", "SWITCH", "NODES", "SEVERITY", "ACTION", "FOR", "WHERE", "NAMES",
    ]);
    let causes: Vec<_> = fleet.groups.chunk_by(|a, b| a.alert == b.alert).collect();
    // Every cause gets a row before any gets a second.
    let rows_each = bound((MAX_ROWS / causes.len().max(1)).clamp(1, MAX_SWITCHES));
    let mut shown = 0;
    for group in causes
        .iter()
        .take(bound(MAX_ROWS))
        .flat_map(|it| it.iter().take(rows_each))
    {
        let Group {
            alert,
            switch,
            nodes,
            severity,
            action,
            since,
            details,
        } = group;
        table.row([
            alert,
            switch.as_deref().unwrap_or("-"),
            &nodes.len().to_string(),
            &verdict(severity),
            action.as_str(),
            &age(*since),
            or_dash(&list(details.iter(), bound(DETAILS_WIDTH))),
            &list(nodes.iter(), bound(NAMES_WIDTH)),
        ]);
        shown += 1;
    }
    table.print(out)?;

    let mut notes = Vec::new();
    if shown < fleet.groups.len() {
        notes.push(format!(
            "{} smaller groups are not shown; `-o wide` has all.",
            fleet.groups.len() - shown
        ));
    }
    let unknown = fleet
        .unknown
        .iter()
        .map(|(name, nodes)| (format!("{name} is Unknown"), nodes));
    let others = [
        ("No agent reports", &fleet.unwatched),
        ("The agent only observes", &fleet.observe_only),
    ];
    for (what, nodes) in unknown.chain(others.map(|(what, nodes)| (what.into(), nodes))) {
        if !nodes.is_empty() {
            notes.push(format!(
                "{what} on {}",
                list(nodes.iter(), bound(NAMES_WIDTH))
            ));
        }
    }
    if !notes.is_empty() {
        writeln!(out, "\n{}", notes.join("\n"))?;
    }
    Ok(())
}

fn headline(fleet: &Fleet) -> String {
    let part = |(state, count): (&State, &usize)| {
        let (style, words) = match state {
            State::Unhealthy => (BAD, "unhealthy"),
            State::Silent => (DOUBTFUL, "silent"),
            State::Degraded => (DOUBTFUL, "with warnings"),
            State::PartlyUnknown => (DOUBTFUL, "partly unknown"),
            State::Unwatched => (DOUBTFUL, "unwatched"),
            State::Healthy => (GOOD, "healthy"),
        };
        paint(style, format!("{count} {words}"))
    };
    let parts = fleet.states.iter().map(part).collect::<Vec<_>>().join(", ");
    match fleet.nodes {
        0 => "No nodes were found.".into(),
        1 => format!("1 node: {parts}"),
        count => format!("{count} nodes: {parts}"),
    }
}

/// The first name and as many more as fit in `width`, and how many are left.
fn list<'a>(names: impl ExactSizeIterator<Item = &'a String>, width: usize) -> String {
    let (count, mut used) = (names.len(), 0);
    let fits = |(index, name): &(usize, &String)| {
        used += name.len() + 1;
        *index == 0 || used <= width
    };
    let shown: Vec<_> = names
        .enumerate()
        .take_while(fits)
        .map(|(_, name)| name.as_str())
        .collect();
    match count - shown.len() {
        0 => shown.join(" "),
        more => format!("{} +{more}", shown.join(" ")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::fleet::tests::{alert, fleet, node};

    #[test]
    fn five_thousand_broken_nodes_fit_one_screen_with_every_cause() {
        let broken = |number: usize| {
            let alerts = [
                alert(
                    "LinkDown",
                    "critical",
                    Some(&format!("leaf-{}", number % 300)),
                ),
                alert(&format!("Cause{}", number % 12), "warning", None),
            ];
            node(&format!("gpu-node-{number:04}"), json!(alerts), json!([]))
        };
        let fleet = fleet(&(0..5000).map(broken).collect::<Vec<_>>());
        let [narrow, wide] = [false, true].map(|wide| {
            let mut text = Vec::new();
            super::print(&mut text, &fleet, wide).unwrap();
            String::from_utf8(text).unwrap()
        });
        assert!(
            narrow.lines().count() <= 25 && narrow.lines().skip(3).all(|it| it.len() <= 120),
            "{narrow}"
        );
        assert!(
            (0..12).all(|it| narrow.contains(&format!("Cause{it} "))),
            "{narrow}"
        );
        assert!(
            narrow.contains("299 smaller groups")
                && narrow.contains("gpu-node-0000 gpu-node-0300 +15")
        );
        assert_eq!(wide.matches("gpu-node-").count(), 10_000);
    }
}
