//! Puts the agent together.
//!
//! The `hot` runtime's thread runs the sensors, the hub and the agent's Unix sockets, so that an
//! event reaches their clients without a thread switch. The `slow` runtime's thread runs all TCP
//! and TLS, the kubelet device plugin, and the log.

use std::{io, path::PathBuf, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result};
use node_health_core::{
    engine::Engine,
    signals::{Config, Fact},
};
use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use crate::{
    config,
    hub::{Handle, Hub},
    identity,
    kubernetes::{self, Cluster},
    memory,
    outputs::{
        amd, device_plugin, grpc,
        http::{self, HttpOptions},
        log,
        socket::Socket,
        tenant,
    },
    recorder::Recorder,
    sensors,
    store::Store,
    survival,
};

/// By this long after the first status, the sensors run and the first write to the Node is done.
const STARTUP_TIME: Duration = Duration::from_secs(2);

/// For a save that the disk blocks, for following hung tasks, and for two reads.
const SPARE_THREADS: usize = 4;

/// How long the last save may hold up the exit.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(3);

pub struct Options {
    pub config: Option<PathBuf>,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub http: HttpOptions,
    pub cluster: Option<Cluster>,
}

/// Runs until SIGTERM or SIGINT. Whatever can fail the start is checked before the sensors run.
pub fn run(options: Options) -> Result<()> {
    end_on_panic();
    memory::tune_allocator();
    let file = options.config.as_deref().map(config::load_at_start);
    let config = file.unwrap_or(Ok(Some(Config::default())))?;
    let socket = Socket::bind(&options.socket).context("cannot serve (see --socket)")?;
    let mut store = Store::open(&options.state_dir)?;
    let (engine, cases) = store.load();
    // A file that was emptied while the agent was stopped must not end `observeOnly` or a fault.
    let config = config.map_or_else(|| Arc::clone(engine.config()), Arc::new);

    let (hot, slow) = (runtime()?, runtime()?);
    let obsolete = engine.obsolete_conditions();
    let hub = hot.block_on(start_hub(engine, Recorder::new(cases), config))?;
    slow.block_on(async {
        if let Some(cluster) = &options.cluster {
            let client = kubernetes::connect(cluster.kubeconfig.as_deref()).await?;
            let id = identity::agent_id(&options.state_dir);
            kubernetes::start(client, cluster.node_name.clone(), id, &hub, obsolete);
        }
        tokio::spawn(log::run(hub.clone(), hub.notices(), options.socket.clone()));
        tokio::spawn(release_after_start(hub.clone()));
        tokio::spawn(survival::keep_spare_threads(1));
        tokio::spawn(device_plugin::run(hub.clone()));
        http::start(options.http, &hub).await?;
        tenant::start(&hub).await
    })?;
    if let Some(path) = options.config {
        // On a thread of its own, since the file's mount may hang.
        let (runtime, follow) = (slow.handle().clone(), config::follow(path, hub.clone()));
        spawn_thread("config", move || runtime.block_on(follow))?;
    }
    spawn_thread("outputs", move || slow.block_on(std::future::pending()))?;

    survival::avoid_oom_killer();
    let result = hot.block_on(async {
        let stop_signal = stop_signal()?;
        if !store.complaints.is_empty() {
            let warning = store.complaints.join("; ");
            hub.warn("stateFile", Some(warning)).await;
        }
        let (stop, stopped) = oneshot::channel::<()>();
        let saving = tokio::spawn(store.keep(hub.clone(), async { drop(stopped.await) }));
        tokio::spawn(prepare_for_faults(hub.clone()));
        tokio::spawn(amd::run(hub.clone()));
        start_sensors(&hub, options.cluster.as_ref());
        tokio::select! {
            result = grpc::serve(socket, hub.clone()) => result?,
            () = stop_signal => {}
        }
        // By the last save, the next run knows its downtime, and that the node did not crash.
        hub.send(Fact::Stopping).await;
        drop(stop);
        let _ = tokio::time::timeout(SHUTDOWN_LIMIT, saving).await;
        Ok(())
    });
    // A thread that is stuck in sysfs must not hold up the exit.
    hot.shutdown_background();
    result
}

fn spawn_thread(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = thread::Builder::new().name(name.into());
    thread.spawn(run).map(drop)
}

/// Catches SIGTERM and SIGINT from now on. The future completes at the first of them.
pub(crate) fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Starts the sensors and the hub on the present runtime, with no state file, socket or Node.
pub async fn start_alone(config: Config, cluster: Option<&Cluster>) -> Result<Handle> {
    end_on_panic();
    let hub = start_hub(Engine::default(), Recorder::default(), Arc::new(config)).await?;
    start_sensors(&hub, cluster);
    Ok(hub)
}

fn start_sensors(hub: &Handle, cluster: Option<&Cluster>) {
    tokio::spawn(kubernetes::pods::run(cluster.cloned(), hub.clone()));
    sensors::start(hub);
}

/// Returns to the kernel the memory that only the start needed, such as for BTF and TLS handshakes.
async fn release_after_start(hub: Handle) {
    hub.snapshots().await;
    tokio::time::sleep(STARTUP_TIME).await;
    memory::release_free();
}

/// Once the sensors hold the threads that they poll on, and have freed the kernel's BTF.
async fn prepare_for_faults(hub: Handle) {
    hub.snapshots().await;
    survival::keep_spare_threads(SPARE_THREADS).await;
    tokio::task::spawn_blocking(survival::lock_program);
}

/// Starts the hub on the present runtime.
pub async fn start_hub(engine: Engine, recorder: Recorder, config: Arc<Config>) -> Result<Handle> {
    let (boot_id, machine_id) = (identity::boot_id()?, identity::machine_id());
    let (hub, run) = Hub::start(engine, recorder, Arc::clone(&config));
    hub.send(Fact::Started {
        boot_id,
        machine_id,
        config,
    })
    .await;
    tokio::spawn(run);
    Ok(hub)
}

pub fn runtime() -> Result<Runtime> {
    Builder::new_current_thread()
        .enable_all()
        // Poll for I/O often, so that kernel events do not wait behind dozens of busy clients.
        .event_interval(8)
        // A thread that has ended cannot be had again once the node is out of PIDs.
        .thread_keep_alive(Duration::from_hours(24 * 365))
        .build()
        .context("cannot start the runtime")
}

/// Makes any panic abort the process. Tokio would keep the other tasks running, and a half-dead
/// agent could go on reporting "healthy".
pub(crate) fn end_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // The report blocks if standard error is a full pipe. SIGALRM then ends the process.
        // SAFETY: `alarm` only sets a timer, and touches no memory.
        unsafe { libc::alarm(1) };
        report(panic);
        std::process::abort();
    }));
}
