//! Completes a command line for kubectl: a candidate on each line, and then one of Cobra's directives.

use std::{
    io::{self, Write},
    iter,
    time::Duration,
};

use anyhow::Result;
use clap::{Arg, Command, CommandFactory, FromArgMatches};
use kube::ResourceExt;
use tokio::time::timeout;

use crate::{Cli, cluster::ClusterArgs};

const WITH_FILES: &str = ":0";
const NO_FILES: &str = ":4";

/// Someone is waiting at the prompt.
const LIST_LIMIT: Duration = Duration::from_secs(5);

/// The last of `words` is the one to complete, and may be empty.
pub async fn run(words: &[String]) -> Result<()> {
    let (partial, before) = words
        .split_last()
        .map_or(("", words), |(last, rest)| (last.as_str(), rest));
    let mut cli = Cli::command();
    cli.build();
    let (mut command, mut flag, mut positionals) = (&cli, None::<&Arg>, 0);
    for word in before {
        if flag.take().is_some() {
            continue;
        } else if word.starts_with('-') {
            flag = flag_named(command, word).filter(|it| it.get_action().takes_values());
        } else if let Some(below) = command.find_subcommand(word) {
            command = below;
        } else {
            positionals += 1;
        }
    }
    let many = || {
        command
            .get_positionals()
            .last()
            .filter(|it| it.get_id() == "nodes")
    };
    let argument = flag
        .or_else(|| command.get_positionals().nth(positionals))
        .or_else(many);
    let candidates = match argument.map(|it| (it, it.get_id().as_str())) {
        _ if flag.is_none() && partial.starts_with('-') => {
            let flags = command.get_arguments().filter(|it| !it.is_hide_set());
            flags
                .filter_map(|it| Some(format!("--{}\t{}", it.get_long()?, it.get_help()?)))
                .collect()
        }
        Some((_, "kubeconfig")) => return Ok(writeln!(io::stdout(), "{WITH_FILES}")?),
        Some((_, "node" | "nodes")) => node_names(before).await.unwrap_or_default(),
        Some((argument, _)) => argument
            .get_possible_values()
            .iter()
            .map(|it| it.get_name().into())
            .collect(),
        None => command
            .get_subcommands()
            .filter_map(|it| Some(format!("{}\t{}", it.get_name(), it.get_about()?)))
            .collect(),
    };
    for candidate in candidates.iter().filter(|it| it.starts_with(partial)) {
        writeln!(io::stdout(), "{candidate}")?;
    }
    Ok(writeln!(io::stdout(), "{NO_FILES}")?)
}

fn flag_named<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|it| {
        it.get_long()
            .is_some_and(|long| word == format!("--{long}"))
            || it
                .get_short()
                .is_some_and(|short| word == format!("-{short}"))
    })
}

/// From the cluster that the flags so far choose.
async fn node_names(words: &[String]) -> Option<Vec<String>> {
    let words = iter::once("").chain(words.iter().map(String::as_str));
    let matches = Cli::command()
        .ignore_errors(true)
        .try_get_matches_from(words)
        .ok()?;
    let cluster = ClusterArgs::from_arg_matches(&matches)
        .ok()?
        .connect()
        .await
        .ok()?;
    timeout(LIST_LIMIT, cluster.list(None, |it| it.name_any()))
        .await
        .ok()?
        .ok()
}
