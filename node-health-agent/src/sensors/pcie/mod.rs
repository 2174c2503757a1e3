//! The pcie sensor: AER errors from the probe, or failing that from the kernel's counters.

mod counters;
mod tallies;

use std::{convert::Infallible, io::ErrorKind, path::Path, time::Duration};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
    programs::{ProgramError, RawTracePoint},
};
use node_health_common::hardware::{AerKey, AerRecord, AerTally};
use node_health_core::{
    facts::{
        Fact,
        hardware::{AerCounts, AerErrors, HardwareFact},
    },
    sensor::SensorState,
    time::BootTime,
};
use tokio::time::sleep;

pub use self::counters::coverage;
use self::tallies::Tallies;
use super::{
    Port, Trouble, probe,
    ring::{self, Ring},
    uevent::Uevents,
};
use crate::clock;

/// Of the counters, without the probe.
const POLL: Duration = Duration::from_secs(10);

/// The probe's map, in types that aya knows to be plain.
type Map = HashMap<MapData, [u8; size_of::<AerKey>()], [u8; size_of::<AerTally>()]>;

pub(super) async fn run(port: &Port) -> Result<Infallible, Trouble> {
    let coverage = wait_for_aer(port).await?;
    let attach = |ebpf: &mut Ebpf| {
        let program = probe::program::<RawTracePoint>(ebpf, "pcie")?;
        program.load()?;
        match program.attach("aer_event") {
            Err(ProgramError::SyscallError(call))
                if call.io_error.kind() == ErrorKind::NotFound =>
            {
                anyhow::bail!("the kernel has no aer_event tracepoint; it needs CONFIG_RAS")
            }
            attached => Ok(attached.map(drop)?),
        }
    };
    match probe::load(probe::object!("pcie"), |_| Ok(()), attach).await {
        Ok((ebpf, ())) => listen(port, ebpf, &format!("eBPF on aer_event; {coverage}")).await,
        Err(error) => {
            let detail = format!(
                "polling counters, which may show a fatal error only on its root port: {error:#}"
            );
            poll(port, &detail).await
        }
    }
}

/// Returns who handles AER, once someone does.
async fn wait_for_aer(port: &Port) -> Result<String, Trouble> {
    let mut uevents = Uevents::open(&["pci", "pci_express"]);
    loop {
        let look = || counters::coverage(Path::new("/sys"));
        match port.blocking("looking for AER", look).await? {
            Ok(coverage) => return Ok(coverage),
            Err(why) => port.report(SensorState::Unsupported, why).await,
        }
        uevents.changed().await;
    }
}

async fn listen(port: &Port, mut ebpf: Ebpf, detail: &str) -> Result<Infallible, Trouble> {
    let mut ring = Ring::open(&mut ebpf)?;
    let map: Map = probe::map(&mut ebpf, "TALLIES")?;
    let mut tallies = Tallies::default();
    send_totals(port).await?;
    port.report(SensorState::Active, detail).await;
    loop {
        tokio::select! {
            batch = ring.next(ring::plain::<AerRecord>) => {
                let batch = batch?;
                for record in batch.records {
                    if let Some(errors) = tallies.on_record(&record) {
                        port.send_at(BootTime(record.tally.sent), fact(errors)).await;
                    }
                }
                if batch.lost > 0 {
                    port.lost(batch.lost).await;
                    // The tallies are right whatever the ring dropped.
                    for entry in map.iter().collect::<Vec<_>>() {
                        let (key, tally) = entry?;
                        let (key, tally) = (bytemuck::cast(key), bytemuck::cast(tally));
                        if let Some(errors) = tallies.on_record(&AerRecord { key, tally }) {
                            port.send(fact(errors)).await;
                        }
                    }
                    send_totals(port).await?;
                }
            }
            () = clock::sleep_until(tallies.next_look()) => {
                let Some(key) = tallies.take_look() else { continue };
                let tally = bytemuck::cast(map.get(&bytemuck::cast(key), 0)?);
                if let Some(errors) = tallies.on_look(&AerRecord { key, tally }) {
                    port.send(fact(errors)).await;
                }
            }
        }
    }
}

async fn poll(port: &Port, detail: &str) -> Result<Infallible, Trouble> {
    let mut counts = send_totals(port).await?;
    port.report(SensorState::Degraded, detail).await;
    loop {
        sleep(POLL).await;
        let new;
        (counts, _, new) = count(port, counts).await?;
        for errors in new {
            port.send(fact(errors)).await;
        }
    }
}

/// Returns the counts brought up to date, the totals, and the errors that are new.
async fn count(
    port: &Port,
    mut counts: AerCounts,
) -> Result<(AerCounts, Vec<AerErrors>, Vec<AerErrors>), Trouble> {
    let read = move || {
        let sys = Path::new("/sys");
        let totals = counters::totals(sys);
        let new = counts.update(&totals, |address| counters::top_of(sys, address));
        (counts, totals, new)
    };
    port.blocking("reading the AER counters", read).await
}

async fn send_totals(port: &Port) -> Result<AerCounts, Trouble> {
    let (counts, totals, _) = count(port, AerCounts::default()).await?;
    port.send(Fact::Hardware(HardwareFact::AerTotals(totals)))
        .await;
    Ok(counts)
}

fn fact(errors: AerErrors) -> Fact {
    Fact::Hardware(HardwareFact::Aer(errors))
}
