//! The state folder: what must outlive the agent, written atomically and off the hot path.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, BufWriter, ErrorKind, Read},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use node_health_core::engine::Engine;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::{sleep, timeout};

use crate::{hub::Handle, recorder::Cases};

pub const DEFAULT_FOLDER: &str = "/var/lib/node-health";

/// Of both files. A release reads every version up to its own.
const VERSION: u32 = 1;
const STATE: &str = "state.json";
const EVIDENCE: &str = "evidence.json";

/// Several times what the engine's own bounds allow.
const MAX_BYTES: u64 = 64 * 1024 * 1024;

/// Unusable files kept for each name. With more, we stop saving rather than overwrite one.
const MAX_KEPT_ASIDE: u32 = 16;

/// Lets the outputs go first, and bounds the writes that a storm can cause.
const DELAY: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(5);
const SLOW_DISK: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    state: T,
}

pub struct Store {
    folder: PathBuf,
    _lock: Option<File>,
    /// Why nothing may be written: an unusable file is in the way.
    blocked: Option<String>,
    /// What happened to each file that could not be used.
    pub complaints: Vec<String>,
}

impl Store {
    /// Fails only if another agent has the folder: detection matters more than saving.
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let lock = create_folder(folder).and_then(|()| File::open(folder)).ok();
        if let Some(Err(TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
            bail!(
                "another agent keeps its state in {}; stop it, or choose another --state-dir",
                folder.display()
            );
        }
        Ok(Self {
            folder: folder.to_owned(),
            _lock: lock,
            blocked: None,
            complaints: Vec::new(),
        })
    }

    pub fn load(&mut self) -> (Engine, Cases) {
        (self.load_file(STATE), self.load_file(EVIDENCE))
    }

    fn load_file<T: DeserializeOwned + Default>(&mut self, name: &str) -> T {
        let path = self.folder.join(name);
        read(&path).unwrap_or_else(|error| {
            let fate = match keep_aside(&path) {
                Ok(aside) => format!("it is kept as {}", aside.display()),
                Err(error) => {
                    let fate = format!("{} cannot be moved aside: {error:#}", path.display());
                    self.blocked.insert(fate).clone()
                }
            };
            let path = path.display();
            self.complaints
                .push(format!("started without {path}: {error:#}; {fate}"));
            T::default()
        })
    }

    fn save(&self, engine: &Engine, cases: Option<&Cases>) -> anyhow::Result<()> {
        if let Some(blocked) = &self.blocked {
            bail!("{blocked}; remove it and restart the agent");
        }
        let save = || {
            create_folder(&self.folder)?;
            // The evidence first, so that no stored alert is without it.
            let evidence = cases.map_or(Ok(()), |cases| write(&self.folder, EVIDENCE, cases));
            write(&self.folder, STATE, engine).and(evidence)
        };
        save().with_context(|| {
            let folder = self.folder.display();
            format!("cannot save state in {folder} (give --state-dir a writable folder with room)")
        })
    }

    /// Saves after each change. When `stop` comes it saves once more, and returns.
    pub async fn keep(self, hub: Handle, stop: impl Future<Output = ()>) {
        let store = Arc::new(self);
        let (mut unsaved, saved) = hub.saving();
        let mut stop = std::pin::pin!(stop);
        let mut failed = false;
        loop {
            let stopping = tokio::select! {
                () = &mut stop => true,
                _ = unsaved.changed() => false,
                () = sleep(RETRY), if failed => false,
            };
            sleep(DELAY).await;
            let count = *unsaved.borrow_and_update();
            let (engine, cases) = hub
                .visit(move |hub| (hub.engine.clone(), hub.recorder.unsaved(failed)))
                .await;
            let store = Arc::clone(&store);
            let mut write =
                tokio::task::spawn_blocking(move || store.save(&engine, cases.as_ref()));
            let result = match timeout(SLOW_DISK, &mut write).await {
                Ok(result) => result,
                Err(_) => {
                    let slow = format!("the disk has not taken the state file in {SLOW_DISK:?}");
                    saved.send_modify(|saved| *saved = (u64::MAX, Err(slow.clone())));
                    hub.warn("state", Some(slow)).await;
                    failed = true;
                    write.await
                }
            };
            let result = result
                .map_err(Into::into)
                .flatten()
                .map_err(|error| format!("{error:#}"));
            if failed || result.is_err() {
                hub.warn("state", result.clone().err()).await;
            }
            failed = result.is_err();
            saved.send_modify(|saved| *saved = (count, result));
            if stopping {
                return;
            }
        }
    }
}

fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn read<T: DeserializeOwned + Default>(path: &Path) -> anyhow::Result<T> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(T::default());
        }
        file => file?.take(MAX_BYTES).read_to_end(&mut bytes)?,
    };
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let Versioned { version } = serde_json::from_slice(&bytes).context("it is damaged")?;
    ensure!(
        version <= VERSION,
        "it is of version {version}, from a newer node-health"
    );
    Ok(serde_json::from_slice::<Stored<T>>(&bytes)
        .context("it is damaged")?
        .state)
}

fn keep_aside(path: &Path) -> anyhow::Result<PathBuf> {
    let mut names =
        (1..=MAX_KEPT_ASIDE).map(|number| path.with_added_extension(format!("kept-{number}")));
    let aside = names
        .find(|name| !name.exists())
        .context("too many are kept already")?;
    fs::rename(path, &aside)?;
    Ok(aside)
}

fn write(folder: &Path, name: &str, state: &impl Serialize) -> io::Result<()> {
    let draft = folder.join(format!("{name}.new"));
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    let mut out = BufWriter::new(file);
    serde_json::to_writer(
        &mut out,
        &Stored {
            version: VERSION,
            state,
        },
    )?;
    out.into_inner()?.sync_all()?;
    fs::rename(draft, folder.join(name))?;
    File::open(folder)?.sync_all()
}
