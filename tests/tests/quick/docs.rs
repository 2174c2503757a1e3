//! The docs keep up with the product.

use std::{
    fs,
    path::{Path, PathBuf},
};

use node_health_core::signals::{Config, catalog};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).expect("reading a page")
}

fn pages() -> Vec<PathBuf> {
    let files = ["", "docs"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(root().join(folder)).expect("listing the docs"));
    files
        .flatten()
        .map(|file| file.path())
        .filter(|path| path.extension().is_some_and(|end| end == "md"))
        .collect()
}

#[test]
fn every_alert_has_an_entry_in_the_runbook() {
    let runbook = read("docs/runbook.md");
    for kind in catalog::kinds() {
        assert!(
            runbook.contains(&format!("\n## {}\n", kind.id)),
            "add {} to docs/runbook.md",
            kind.id
        );
    }
}

#[test]
fn every_threshold_is_named_in_the_docs() {
    let pages: Vec<_> = pages().iter().map(read).collect();
    for threshold in catalog::kinds().flat_map(|kind| kind.thresholds) {
        let names_it = |page: &String| {
            page.contains(threshold.alert) && page.contains(&format!("{}`", threshold.name))
        };
        assert!(pages.iter().any(names_it), "{threshold:?}");
    }
}

#[test]
fn the_documented_defaults_are_the_defaults_and_each_example_is_valid() {
    let examples = |page: &str| -> Vec<Config> {
        let text = read(page);
        let blocks = text
            .split("```yaml\n")
            .skip(1)
            .filter_map(|rest| rest.split("```").next());
        blocks
            .map(|yaml| {
                serde_saphyr::from_str(yaml).unwrap_or_else(|error| panic!("{page}: {error}"))
            })
            .collect()
    };
    assert_eq!(examples("docs/configuration.md")[0], Config::default());
    for page in [
        "configuration",
        "links",
        "hardware",
        "sandbox",
        "gpus",
        "rules",
        "node-problem-detector",
        "grpc",
        "tenant",
    ] {
        examples(&format!("docs/{page}.md"))
            .iter()
            .for_each(|config| config.validate().unwrap());
    }
}

#[test]
fn every_link_between_pages_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-");
        kept.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    };
    for page in pages() {
        let text = read(&page);
        let targets = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, section) = target.split_once('#').unwrap_or((target, ""));
            let path = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let has_section = || {
                read(&path)
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(
                path.exists() && (section.is_empty() || has_section()),
                "{}: {target}",
                page.display()
            );
        }
    }
}
