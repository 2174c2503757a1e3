use super::*;

const PLAIN: &str = "\
observeOnly: true
links:
  include: ['0000:af:00.1', eth*]
sandbox:
  window: 10m
";

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    format!("{:#}", parse(bytes.as_ref()).unwrap_err())
}

#[test]
fn a_config_means_the_same_however_it_is_saved_or_spelled() {
    let plain = parse(PLAIN.as_bytes()).unwrap();
    assert!(plain.observe_only && plain.links.include.len() == 2);
    let json = "{\n\t\"observeOnly\":true,\n\t\"links\":{\"include\":[\"af:00.1\",\"eth*\"]}\n}";
    for text in [
        format!("\u{feff}{PLAIN}"),
        format!("---\n# Our nodes\n{PLAIN}...\n"),
        format!("{PLAIN}amd:\ndevicePlugin: {{resources: null}}\n"),
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "  \n\n"),
        PLAIN.trim_end().into(),
        PLAIN.replace("true", "True"),
        PLAIN.replace("true", "yes"),
        PLAIN.replace("'0000:af:00.1'", "0000:AF:00.1"),
        PLAIN.replace("0000:af", "af"),
        PLAIN.replace("10m", "600s"),
        PLAIN.replace("10m", "10 min"),
        PLAIN.replace("  include", "  exclude: ~\n  include"),
        json.into(),
        format!("\u{feff}{}", json.replace('\n', "\r\n")),
    ] {
        assert_eq!(parse(text.as_bytes()).unwrap(), plain, "{text}");
    }
}

#[test]
fn a_file_that_says_nothing_means_the_defaults() {
    for text in [
        "",
        "\u{feff}",
        "\r\n",
        "# Nothing yet\n",
        "---\n",
        "{}",
        "null",
        "links:\n",
    ] {
        assert_eq!(
            parse(text.as_bytes()).unwrap(),
            Config::default(),
            "{text:?}"
        );
    }
}

#[test]
fn a_config_that_could_be_misread_is_refused_with_the_cause() {
    for (text, cause) in [
        ("observeonly: true", "unknown field `observeonly`"),
        ("observeOnly: true\nobserveOnly: false", "duplicate"),
        (r#"{"enabled": true, "enabled": false}"#, "duplicate"),
        ("enabled: true\n---\nenabled: false", "document"),
        ("- enabled: false", "a map of keys"),
        ("enabled: maybe", "enabled: invalid type"),
        ("sandbox: {window: 600}", "sandbox.window"),
        ("sandbox: {window: 10M}", "write minutes as m"),
        (
            "detectors: {LinkDown: {hold: soon}}",
            "detectors.LinkDown: hold must be",
        ),
        (
            "detectors: {LinkDown: {hold: 1.5}}",
            "detectors.LinkDown: hold must be",
        ),
        ("links: {include: eth0}", "links.include"),
        ("links: {redundant: [eth0, eth1]}", "write a list here"),
        ("tenant: {listen: 'localhost:1'}", "write IP:PORT"),
        ("pcie: {expected: [{width: x16}]}", "a plain whole number"),
        ("links: {include: [eth0, null]}", "links.include[1]"),
        ("links: {include: ['eth0, eth1']}", "not one interface name"),
        ("links: {include: ['0000:af:00']}", "not a PCI address"),
        ("links: {include: [“eth0”]}", "curly quotes"),
        (
            "links: {include: [eth0\u{200b}]}",
            r#""eth0\u{200b}" holds an invisible"#,
        ),
        ("links:\n\tinclude: [eth0]", "line 2"),
        ("enabled:\u{a0}true\nlinks: {}", "line 1 has a no-break"),
    ] {
        let error = refusal(text);
        assert!(error.contains(cause), "{text}: {error}");
    }
    let utf16: Vec<_> = PLAIN.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(refusal(utf16).contains("save it as UTF-8"));
    assert!(refusal(b"# caf\xe9").contains("save it as UTF-8"));
}

#[test]
fn a_small_file_cannot_expand_or_nest_without_bound() {
    let mut bomb = String::from("a0: &a0 [x, x, x, x, x, x, x, x]\n");
    for level in 1..12 {
        let below = format!("*a{}, ", level - 1).repeat(8);
        bomb += &format!("a{level}: &a{level} [{below}]\n");
    }
    for text in [bomb, "[".repeat(100_000), "- ".repeat(100_000)] {
        assert!(refusal(text).contains("not valid YAML or JSON"));
    }
}
