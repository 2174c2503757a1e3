//! The log: what is watched, what each sensor can see, and each alert as one line of JSON.

use std::{
    io::{self, Write},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    time::Duration,
};

use node_health_core::{
    sensor::{SensorState, SensorStatus},
    status::Status,
    step::Transition,
};
use serde_json::{Value, json};
use tokio::sync::broadcast::{Receiver, error::RecvError};
use tracing::{info, level_filters::LevelFilter, warn};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::hub::{Handle, Notice};

/// Lines that may wait for a stalled reader of standard error. Past it they are counted.
const QUEUE: usize = 1024;

/// Links named in the line that says what is watched.
const MAX_NAMED: usize = 32;

/// A storm's changes of sensors and links are logged as one.
const PAUSE: Duration = Duration::from_millis(250);

static LINES: std::sync::OnceLock<SyncSender<Vec<u8>>> = std::sync::OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Standard error, by way of a thread, so that a full pipe stalls no verdict.
struct Stderr;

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

pub(crate) fn warning(topic: &str, old: Option<String>, new: Option<String>) {
    match new {
        Some(new) if old.as_ref() != Some(&new) => warn!("{new}"),
        None if old.is_some() => info!("the {topic} warning is over"),
        _ => {}
    }
}

pub async fn run(hub: Handle, notices: Receiver<Arc<Notice>>, socket: PathBuf) {
    tokio::join!(log_notices(notices), log_status(hub, socket));
}

async fn log_notices(mut notices: Receiver<Arc<Notice>>) {
    loop {
        let notice = match notices.recv().await {
            Ok(notice) => notice,
            Err(RecvError::Lagged(count)) => {
                warn!("{count} changes of alerts came too fast to be logged");
                continue;
            }
            Err(RecvError::Closed) => return,
        };
        match &notice.transition {
            Transition::Silence(Some(until)) => info!("silenced until {until:.0}"),
            Transition::Silence(None) => info!("the silence is over"),
            Transition::Overflow { bound, count } => {
                warn!("the bound on {bound} is reached; it has kept out {count} so far");
            }
            _ => {}
        }
        if let Some(line) = alert_line(&notice) {
            let _ = Stderr.write(format!("{line}\n").as_bytes());
        }
    }
}

/// The line for a change of an alert.
pub fn alert_line(notice: &Notice) -> Option<Value> {
    let (event, alert) = match &notice.transition {
        Transition::Raised(alert) => ("raised", alert),
        Transition::Regraded(alert) => ("regraded", alert),
        Transition::Cleared { alert, .. } => ("cleared", alert),
        Transition::Silence(_) | Transition::Overflow { .. } => return None,
    };
    Some(json!({
        "time": notice.at.wall,
        "event": event,
        "id": alert.id,
        "target": alert.target,
        "severity": alert.severity,
        "action": alert.action,
        "message": alert.message,
        "why": notice.why,
    }))
}

async fn log_status(hub: Handle, socket: PathBuf) {
    let mut snapshots = hub.snapshots().await;
    info!(
        "node-health {} answers on {}",
        env!("CARGO_PKG_VERSION"),
        socket.display()
    );
    let (mut sensors, mut watched) = (Vec::<SensorStatus>::new(), String::new());
    loop {
        let status = &snapshots.next().await.status;
        for SensorStatus {
            name,
            state,
            detail,
            lost,
        } in &status.sensors
        {
            let before = sensors.iter().find(|before| before.name == *name);
            if before.is_none_or(|before| (before.state, &before.detail) != (*state, detail)) {
                match state {
                    SensorState::Failed | SensorState::Degraded => {
                        warn!("sensor {name} is {state}: {detail}")
                    }
                    _ => info!("sensor {name} is {state}: {detail}"),
                }
            }
            if before.map_or(0, |before| before.lost) < *lost {
                warn!(
                    "sensor {name} has lost {lost} events in all, and reads the present state anew"
                );
            }
        }
        sensors.clone_from(&status.sensors);
        if std::mem::replace(&mut watched, describe(status)) != watched {
            info!("{watched}");
        }
        tokio::time::sleep(PAUSE).await;
    }
}

fn describe(status: &Status) -> String {
    let (links, others): (Vec<_>, Vec<_>) = status
        .devices
        .iter()
        .partition(|device| device.link.is_some());
    let names: Vec<_> = links
        .iter()
        .take(MAX_NAMED)
        .map(|device| device.interfaces.join("+"))
        .collect();
    let links = match links.len() {
        0 => "no link (links.include adds virtual ones)".into(),
        1..=MAX_NAMED => format!("the links {}", names.join(", ")),
        count => format!("{count} links ({}, ...)", names.join(", ")),
    };
    format!(
        "watching {links} and {} other devices, in mode {}",
        others.len(),
        status.mode
    )
}
