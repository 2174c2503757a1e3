//! Takes the log's lines to standard error.

use std::{
    io::{self, Write},
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// Lines that may wait for a stalled reader of standard error. Past it they are counted.
const QUEUE: usize = 1024;

static LINES: OnceLock<SyncSender<Vec<u8>>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Standard error, by way of a thread, so that a full pipe stalls no verdict.
pub(super) struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if LINES
            .get()
            .is_none_or(|lines| lines.try_send(line.to_vec()).is_err())
        {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn init(level: LevelFilter) -> io::Result<()> {
    let (sender, lines) = mpsc::sync_channel::<Vec<u8>>(QUEUE);
    LINES.get_or_init(|| sender);
    std::thread::Builder::new()
        .name("log".into())
        .spawn(move || {
            for line in lines {
                let _ = io::stderr().write_all(&line);
                if let dropped @ 1.. = DROPPED.swap(0, Ordering::Relaxed) {
                    let _ = writeln!(
                        io::stderr(),
                        "{dropped} log lines were dropped: the log is not being read"
                    );
                }
            }
        })?;
    // The libraries' own reports repeat ours, or are about their internals.
    let libraries = [
        "aya",
        "aya_obj",
        "h2",
        "hyper",
        "hyper_rustls",
        "hyper_util",
        "kube",
        "rustls",
        "tonic",
        "tower",
    ];
    let theirs = if level == LevelFilter::TRACE {
        LevelFilter::DEBUG
    } else {
        LevelFilter::OFF
    };
    let targets = Targets::new()
        .with_default(level)
        .with_targets(libraries.map(|name| (name, theirs)));
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(|| Stderr);
    tracing_subscriber::registry()
        .with(targets)
        .with(lines)
        .init();
    Ok(())
}
