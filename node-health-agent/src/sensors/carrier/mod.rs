//! The carrier sensor: reports each gain or loss of carrier (an edge) on a watched link at once.
//!
//! It needs fentry. The link sensor counts every loss without it, so this one is never `failed`.

use std::{collections::BTreeMap, convert::Infallible, path::Path, time::Duration};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
    programs::FEntry,
};
use node_health_api::SensorState;
use node_health_common::hardware::CarrierRecord;
use node_health_core::{
    model::BootTime,
    signals::link::{CARRIER_SENSOR, LinkAddress, LinkFact, LinkInterest},
};

use super::{
    SensorTask, Stopped,
    support::{
        SensorError, SensorHandle, btf,
        probe::{self, Globals},
        ring::{self, Ring},
    },
};
use crate::sysfs;

pub const TASK: SensorTask = SensorTask {
    sensor: CARRIER_SENSOR,
    hooks: &["fentry linkwatch_fire_event"],
    checks: Vec::new,
    run: |handle| Box::pin(run(handle)),
};

const HOOK: &str = "linkwatch_fire_event";

/// Each attempt reads the kernel's BTF, which takes some MiB and much more CPU than an idle agent.
const RETRY_IF_REFUSED: Duration = Duration::from_hours(1);

async fn run(handle: &SensorHandle) -> Stopped {
    let Err(error) = listen(handle).await;
    let why =
        format!("no fentry, so a plain NIC's edges are counted but told up to 1 s late: {error:#}");
    if !handle.works() && Path::new(btf::PATH).exists() {
        handle.report(SensorState::Unsupported, &why).await;
        tokio::time::sleep(RETRY_IF_REFUSED).await;
    }
    Err(SensorError::Unsupported(why))
}

async fn listen(handle: &SensorHandle) -> anyhow::Result<Infallible> {
    let prepare = |globals: &mut Globals| {
        globals.set("NAMESPACE", probe::own_namespace("net")?);
        globals.set_offsets(&[
            ("DEV_INDEX", "net_device.ifindex"),
            ("DEV_NAME", "net_device.name"),
            ("DEV_NET", "net_device.nd_net.net"),
            ("DEV_STATE", "net_device.state"),
            ("DEV_MTU", "net_device.mtu"),
            ("DEV_LOSSES", "net_device.carrier_down_count"),
            ("NET_INODE", "net.ns.inum"),
            ("TASK_FLAGS", "task_struct.flags"),
        ])
    };
    let attach = |ebpf: &mut Ebpf| {
        let program = probe::program::<FEntry>(ebpf, "carrier")?;
        let id = btf::Btf::of_kernel()?.function(HOOK)?;
        program.load(HOOK, &btf::with_only_function(HOOK, id)?)?;
        Ok(program.attach().map(drop)?)
    };
    let (mut ebpf, ()) = probe::load(probe::object!("carrier"), prepare, attach).await?;
    let mut ring = Ring::open(&mut ebpf)?;
    let mut map: HashMap<MapData, u32, u8> = probe::map(&mut ebpf, "WATCHED")?;
    let mut interest = handle.hub.requests.subscribe::<LinkInterest>();
    let mut edges = Edges::default();
    loop {
        tokio::select! {
            () = interest.changed() => {
                let indexes = interest.latest().indexes_here();
                for (index, _) in edges.0.extract_if(.., |index, _| !indexes.contains(index)) {
                    map.remove(&index)?;
                }
                for index in indexes {
                    map.insert(index, 1, 0)?;
                    edges.0.entry(index).or_default();
                }
                handle.report(SensorState::Active, "eBPF fentry on linkwatch_fire_event").await;
            }
            batch = ring.next(ring::plain::<CarrierRecord>) => {
                let batch = batch?;
                for record in batch.records {
                    if let Some(edge) = edges.update(&record) {
                        handle.send_at(BootTime(record.time), edge).await;
                    }
                }
                // The link sensor's next message has the present state and the full count.
                handle.lost(batch.lost).await;
            }
        }
    }
}

/// By watched interface index: the carrier and the count of losses at its last edge.
#[derive(Default)]
struct Edges(BTreeMap<u32, Option<(bool, u32)>>);

impl Edges {
    /// `None` if the link is not watched, or its carrier has not changed.
    fn update(&mut self, record: &CarrierRecord) -> Option<LinkFact> {
        let carrier = record.flags & CarrierRecord::CARRIER != 0;
        let now = (carrier, record.carrier_losses);
        // The kernel calls the same function when a link turns dormant, or starts a self-test.
        let is_edge = self.0.get_mut(&record.index)?.replace(now) != Some(now);
        is_edge.then(|| LinkFact::Edge {
            address: LinkAddress::here(record.index),
            name: sysfs::name(&record.name).into(),
            carrier,
            carrier_losses: record.carrier_losses,
            mtu: record.mtu,
            commanded: record.flags & CarrierRecord::COMMANDED != 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sensors::support::fixture::mutations;

    const LOSS: CarrierRecord = CarrierRecord {
        time: 1,
        index: 2,
        flags: 0,
        carrier_losses: 5,
        mtu: 1500,
        name: *b"eth0\0\0\0\0\0\0\0\0\0\0\0\0",
    };

    #[test]
    fn a_call_that_changes_no_carrier_is_no_edge() {
        let mut edges = Edges([(2, None)].into());
        assert!(edges.update(&LOSS).is_some());
        assert!(edges.update(&LOSS).is_none());
        let flags = CarrierRecord::CARRIER;
        assert!(edges.update(&CarrierRecord { flags, ..LOSS }).is_some());
    }

    #[test]
    fn damaged_records_yield_clean_names_and_only_watched_links() {
        let mut edges = Edges([(2, None)].into());
        for bytes in mutations(bytemuck::bytes_of(&LOSS)) {
            let edge = ring::plain(&bytes).and_then(|record| edges.update(&record));
            if let Some(LinkFact::Edge { address, name, .. }) = edge {
                assert!(address.index == 2 && !name.contains(char::is_control));
            }
        }
        assert_eq!(edges.0.len(), 1);
    }
}
