//! The pcie sensor: AER errors from the probe, or failing that from the kernel's counters.

mod counters;
mod tallies;

use std::{collections::BTreeMap, path::Path, time::Duration};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use node_health_api::{PciAddress, SensorState};
use node_health_common::hardware::{AerKey, AerRecord, AerTally};
use node_health_core::{
    model::BootTime,
    signals::pcie::{AerCounts, AerErrors, PcieFact, SENSOR},
};

use self::tallies::Tallies;
use super::{
    SensorTask, Stopped,
    support::{
        Poller, SensorError, SensorHandle, Uevents, probe,
        ring::{self, Ring},
    },
};
use crate::{check::Check, clock};

pub const TASK: SensorTask = SensorTask {
    sensor: SENSOR,
    hooks: &["tracepoint aer_event"],
    checks,
    run: |handle| Box::pin(run(handle)),
};

/// How often the counters are read when the probe cannot load.
const POLL: Duration = Duration::from_secs(10);

/// The probe's map of tallies. It holds byte arrays, since our structs do not implement `aya::Pod`.
type Map = HashMap<MapData, [u8; size_of::<AerKey>()], [u8; size_of::<AerTally>()]>;

async fn run(handle: &SensorHandle) -> Stopped {
    let coverage = wait_for_aer(handle).await?;
    let attach = |ebpf: &mut Ebpf| {
        anyhow::ensure!(
            probe::try_attach(ebpf, "pcie", "aer_event")?,
            "the kernel has no aer_event tracepoint; it needs CONFIG_RAS"
        );
        Ok(())
    };
    match probe::load(probe::object!("pcie"), |_| Ok(()), attach).await {
        Ok((ebpf, ())) => listen(handle, ebpf, &format!("eBPF on aer_event; {coverage}")).await,
        Err(error) => {
            let detail = format!(
                "polling counters, which may show a fatal error only on its root port: {error:#}"
            );
            poll(handle, &detail).await
        }
    }
}

/// Waits until the kernel or the firmware handles AER, and returns which.
async fn wait_for_aer(handle: &SensorHandle) -> Result<String, SensorError> {
    let mut uevents = Uevents::open(&["pci", "pci_express"]);
    loop {
        let check = || counters::coverage(Path::new("/sys"));
        match handle.blocking("looking for AER", check).await? {
            Ok(coverage) => return Ok(coverage),
            Err(why) => handle.report(SensorState::Unsupported, why).await,
        }
        uevents.changed().await;
    }
}

async fn listen(handle: &SensorHandle, mut ebpf: Ebpf, detail: &str) -> Stopped {
    let mut ring = Ring::open(&mut ebpf)?;
    let map: Map = probe::map(&mut ebpf, "TALLIES")?;
    let mut tallies = Tallies::default();
    let mut poller = poller();
    send_totals(handle, &mut poller).await?;
    handle.report(SensorState::Active, detail).await;
    loop {
        tokio::select! {
            batch = ring.next(ring::plain::<AerRecord>) => {
                let batch = batch?;
                for record in batch.records {
                    if let Some(errors) = tallies.on_record(&record) {
                        handle.send_at(BootTime(record.tally.sent), PcieFact::Aer(errors)).await;
                    }
                }
                if batch.lost > 0 {
                    handle.lost(batch.lost).await;
                    // The map's tallies include the errors whose records the ring dropped.
                    for entry in map.iter().collect::<Vec<_>>() {
                        let (key, tally) = entry?;
                        let (key, tally) = (bytemuck::cast(key), bytemuck::cast(tally));
                        if let Some(errors) = tallies.on_record(&AerRecord { key, tally }) {
                            handle.send(PcieFact::Aer(errors)).await;
                        }
                    }
                    send_totals(handle, &mut poller).await?;
                }
            }
            () = clock::sleep_until(tallies.next_reread()) => {
                let Some(key) = tallies.take_reread() else { continue };
                let tally = bytemuck::cast(map.get(&bytemuck::cast(key), 0)?);
                if let Some(errors) = tallies.on_reread(&AerRecord { key, tally }) {
                    handle.send(PcieFact::Aer(errors)).await;
                }
            }
        }
    }
}

async fn poll(handle: &SensorHandle, detail: &str) -> Stopped {
    let (mut poller, mut counts) = (poller(), AerCounts::default());
    let (totals, tops) = send_totals(handle, &mut poller).await?;
    // The first reading is only the baseline.
    counts.update(&totals, |address| tops[&address]);
    handle.report(SensorState::Degraded, detail).await;
    loop {
        poller.changed(POLL).await?;
        let (totals, tops) = poller.read(handle).await?;
        for errors in counts.update(&totals, |address| tops[&address]) {
            handle.send(PcieFact::Aer(errors)).await;
        }
    }
}

/// The kernel's totals, and the topmost function above each of their devices.
type Totals = (Vec<AerErrors>, BTreeMap<PciAddress, Option<PciAddress>>);

type AerPoller = Poller<&'static Path, Totals>;

fn poller() -> AerPoller {
    Poller::new("reading the AER counters", Path::new("/sys"), |sys| {
        let totals = counters::totals(sys);
        let top = |sum: &AerErrors| (sum.address, counters::top_of(sys, sum.address));
        let tops = totals.iter().map(top).collect();
        (totals, tops)
    })
}

async fn send_totals(handle: &SensorHandle, poller: &mut AerPoller) -> Result<Totals, SensorError> {
    let reading = poller.read(handle).await?;
    handle.send(PcieFact::AerTotals(reading.0.clone())).await;
    Ok(reading)
}

fn checks() -> Vec<Check> {
    let fix =
        "on bare metal, enable AER in the firmware and the kernel, or boot with pcie_ports=native";
    vec![match counters::coverage(Path::new("/sys")) {
        Ok(owner) => Check::ok("aer", owner),
        Err(why) => Check::warning("aer", why, fix),
    }]
}
