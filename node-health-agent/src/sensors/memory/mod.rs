//! The memory sensor: machine checks from a probe, and EDAC's counters whenever that says to read them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use node_health_api::text;
use node_health_common::kernel::{ErrorKey, MachineCheckKey};
use node_health_core::signals::memory::{DimmCounts, MachineCheck, MemoryFact, ReadDimms, SENSOR};
use smol_str::SmolStr;
use tokio::time::sleep;

use super::{
    SensorTask, Stopped,
    support::{Poller, SensorHandle, errors::ErrorProbe},
};
use crate::sysfs;

pub const TASK: SensorTask = SensorTask {
    sensor: SENSOR,
    hooks: &[
        "tracepoints mc_event, mce_record and memory_failure_event",
        EDAC,
    ],
    checks: Vec::new,
    run: |handle| Box::pin(run(handle)),
};

const TRACEPOINTS: &[&str] = &["mc_event", "mce_record", "memory_failure_event"];
const EDAC: &str = "/sys/devices/system/edac/mc";

const POLL: Duration = Duration::from_secs(60);

/// EDAC tells of an error just before it counts it.
const COUNTING: Duration = Duration::from_millis(20);

async fn run(handle: &SensorHandle) -> Stopped {
    let mut probe = ErrorProbe::attach(TRACEPOINTS, &[]).await;
    let mut requests = handle.hub.requests.subscribe::<ReadDimms>();
    let source = PathBuf::from(EDAC);
    let mut poller = Poller::new("reading EDAC's counters", source, |edac| read(edac));
    let mut sent = None;
    loop {
        let dimms = poller.read(handle).await?;
        let (state, detail) = probe.state(match dimms.is_empty() {
            true => "no EDAC driver names the DIMMs",
            false => "reading EDAC's counters",
        });
        if sent.replace(dimms.clone()) != sent {
            handle.send(MemoryFact::Dimms(dimms)).await;
        }
        handle.report(state, detail).await;
        tokio::select! {
            changed = poller.changed(POLL) => changed?,
            () = requests.changed() => {}
            batch = probe.next() => {
                let batch = batch?;
                for fact in batch.records.iter().filter_map(|(key, count)| decode(key, *count)) {
                    handle.send(fact).await;
                }
                handle.lost(batch.lost).await;
            }
        }
        sleep(COUNTING).await;
    }
}

fn decode(key: &ErrorKey, count: u64) -> Option<MemoryFact> {
    let MachineCheckKey {
        status, bank_type, ..
    } = bytemuck::pod_read_unaligned(&key.name);
    let [bank, socket, ..] = key.detail.to_le_bytes();
    let check = MachineCheck {
        bank,
        socket: Some(socket),
        status,
        bank_type: bank_type as u32,
    };
    match key.source {
        ErrorKey::MACHINE_CHECK => Some(MemoryFact::MachineCheck { check, count }),
        ErrorKey::MEMORY_FAILURE => Some(MemoryFact::PageLost),
        _ => None,
    }
}

/// Ranks that have one label are summed.
fn read(edac: &Path) -> BTreeMap<SmolStr, DimmCounts> {
    let mut totals = BTreeMap::<SmolStr, DimmCounts>::new();
    let mut add = |label: &str, folder: &Path, files: [&str; 2]| {
        let [corrected, uncorrected] = files.map(|it| sysfs::read::<u64>(folder.join(it)));
        let total = totals.entry(text::clean(label, 96).into()).or_default();
        total.corrected += corrected.unwrap_or(0);
        total.uncorrected += uncorrected.unwrap_or(0);
    };
    let controllers = sysfs::list(edac).into_iter().flatten();
    for controller in controllers.filter(|it| it.starts_with("mc")) {
        let folder = edac.join(&controller);
        add(&controller, &folder, ["ce_noinfo_count", "ue_noinfo_count"]);
        let names = sysfs::list(&folder).into_iter().flatten();
        for name in names.filter(|it| it.starts_with("dimm") || it.starts_with("rank")) {
            let dimm = folder.join(&name);
            let label = sysfs::read::<String>(dimm.join("dimm_label")).filter(|it| !it.is_empty());
            let label = label.unwrap_or_else(|| format!("{controller}/{name}"));
            add(&label, &dimm, ["dimm_ce_count", "dimm_ue_count"]);
        }
    }
    totals
}
