//! Reads the config file, and follows its changes.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use node_health_core::{config::Config, facts::Fact, text};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::hub::Handle;

/// As much as a ConfigMap can hold.
pub const MAX_BYTES: u64 = 1024 * 1024;

/// An editor or a shell empties the file before it writes; this much quiet means that it is done.
const QUIET: Duration = Duration::from_millis(100);

/// An emptied file is a valid config, but more likely the start of a slow write.
const EMPTY_QUIET: Duration = Duration::from_secs(1);

/// How often to look while the file cannot be watched.
const POLL: Duration = Duration::from_secs(2);

pub fn load(path: &Path) -> anyhow::Result<Config> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(MAX_BYTES + 1)
            .read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "it is over the limit of 1 MiB"
        );
        parse(&bytes)
    };
    read().with_context(|| format!("cannot use the config {}", path.display()))
}

pub fn parse(bytes: &[u8]) -> anyhow::Result<Config> {
    let Ok(text) = str::from_utf8(bytes) else {
        bail!("it is not UTF-8 text; save it as UTF-8")
    };
    ensure!(
        !text.contains('\0'),
        "it is not UTF-8 text; save it as UTF-8"
    );
    let text = text.trim_start_matches('\u{feff}');
    let mut tree: Value = match serde_json::from_str::<serde::de::IgnoredAny>(text) {
        // JSON may be indented with tabs, which YAML forbids.
        Ok(_) => yaml(&text.replace('\t', " "))?,
        Err(_) => yaml(text)?,
    };
    if tree.is_null() {
        return Ok(Config::default());
    }
    ensure!(
        tree.is_object(),
        "it must be a map of keys, such as `observeOnly: true`"
    );
    drop_nulls(&mut tree);
    let config: Config = serde_path_to_error::deserialize(tree).map_err(|error| {
        anyhow!(text::clean(
            &format!("{}: {}", error.path(), error.inner()),
            1024
        ))
    })?;
    config.validate()?;
    Ok(config)
}

fn yaml(text: &str) -> anyhow::Result<Value> {
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let error = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        anyhow!("it is not valid YAML or JSON: {}", text::clean(&error, 512))
    })
}

/// A key with no value, as templates often leave, means its default.
fn drop_nulls(tree: &mut Value) {
    match tree {
        Value::Object(map) => {
            map.retain(|_, value| !value.is_null());
            map.values_mut().for_each(drop_nulls);
        }
        Value::Array(list) => list.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Hands the hub each new valid config. After a bad one, the last good config stays.
pub async fn follow(path: PathBuf, hub: Handle) {
    loop {
        // Watched afresh each time, since a ConfigMap's update replaces the folder behind the link.
        let watch = watch(&path);
        reload(&path, &hub).await;
        match watch {
            Ok(mut events) => {
                let name = |path: &Path| path.file_name().map(ToOwned::to_owned);
                let ours = [
                    name(&path),
                    fs::canonicalize(&path).ok().and_then(|real| name(&real)),
                ];
                // Other files in the folder, such as a log, are of no interest; links and folders are.
                while let Some(Ok(event)) = events.next().await {
                    let folder = path.parent().unwrap_or(Path::new(""));
                    let swapped = |name| folder.join(name).is_dir();
                    if ours.contains(&event.name) || event.name.is_none_or(swapped) {
                        break;
                    }
                }
                let empty = fs::metadata(&path).is_ok_and(|file| file.len() == 0);
                let quiet = async {
                    sleep(QUIET).await;
                    while events.next().now_or_never().is_some() {
                        while events.next().now_or_never().is_some() {}
                        sleep(QUIET).await;
                    }
                };
                let _ = timeout(EMPTY_QUIET, quiet).await;
                if empty && fs::metadata(&path).is_ok_and(|file| file.len() == 0) {
                    sleep(EMPTY_QUIET).await;
                }
            }
            Err(error) => {
                tracing::debug!("polling the config, which cannot be watched: {error}");
                sleep(POLL).await;
            }
        }
    }
}

fn watch(path: &Path) -> std::io::Result<EventStream<[u8; 1024]>> {
    let inotify = Inotify::init()?;
    let changes = WatchMask::CLOSE_WRITE | WatchMask::DELETE_SELF | WatchMask::MOVE_SELF;
    let folder = std::path::absolute(path)?
        .parent()
        .map(Path::to_owned)
        .unwrap_or_default();
    inotify
        .watches()
        .add(folder, changes | WatchMask::MOVED_TO | WatchMask::CREATE)?;
    // The file itself too: it may be a link to another folder, or a mount of its own.
    inotify
        .watches()
        .add(path, changes | WatchMask::MODIFY | WatchMask::ATTRIB)?;
    inotify.into_event_stream([0; 1024])
}

async fn reload(path: &Path, hub: &Handle) {
    match load(path) {
        Ok(config) => {
            hub.warn("config", None).await;
            if config != **hub.config().borrow() {
                tracing::info!("reloaded the config {}", path.display());
                hub.tell(Fact::Config(Arc::new(config))).await;
            }
        }
        Err(error) => {
            hub.warn(
                "config",
                Some(format!("{error:#}; the last good config stays")),
            )
            .await
        }
    }
}
