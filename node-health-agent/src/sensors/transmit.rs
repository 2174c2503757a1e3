//! The transmit sensor: the kernel's transmit watchdog, from the probe or else from its counters.
//!
//! A stuck queue times out again every few seconds, so a restart has nothing to catch up on.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    os::unix::net::UnixDatagram,
    path::Path,
    time::Duration,
};

use aya::{Ebpf, programs::RawTracePoint};
use node_health_common::hardware::TransmitRecord;
use node_health_core::{
    facts::{
        Fact,
        hardware::{HardwareFact, TransmitTimeout},
    },
    sensor::SensorState,
    text,
    time::BootTime,
};
use rustix::net::netdevice::index_to_name;
use tokio::time::sleep;

use super::{
    Port, Trouble,
    probe::{self, Globals},
    ring::{self, Ring},
    sysfs,
};

/// Of the counters, without the probe.
const POLL: Duration = Duration::from_secs(10);

/// By interface index and queue: the interface's name, and the queue's timeouts so far.
type Counters = BTreeMap<(u32, u32), (String, u32)>;

pub(super) async fn run(port: &Port) -> Result<Infallible, Trouble> {
    let prepare = |globals: &mut Globals| {
        globals.set_offsets(&[
            ("DEV_INDEX", "net_device.ifindex"),
            ("DEV_NAME", "net_device.name"),
            ("DEV_NET", "net_device.nd_net.net"),
            ("DEV_DEVICE", "net_device.dev"),
            ("NET_INODE", "net.ns.inum"),
            ("DEVICE_PARENT", "device.parent"),
            ("DEVICE_NAME", "device.kobj.name"),
        ])
    };
    let attach = |ebpf: &mut Ebpf| {
        let program = probe::program::<RawTracePoint>(ebpf, "transmit")?;
        program.load()?;
        program.attach("net_dev_xmit_timeout")?;
        probe::own_namespace("net")
    };
    match probe::load(probe::object!("transmit"), prepare, attach).await {
        Ok((ebpf, namespace)) => listen(port, ebpf, namespace).await,
        Err(error) => {
            poll(
                port,
                &format!("polling counters, which miss NICs in pods: {error:#}"),
            )
            .await
        }
    }
}

async fn listen(port: &Port, mut ebpf: Ebpf, namespace: u32) -> Result<Infallible, Trouble> {
    let mut ring = Ring::open(&mut ebpf)?;
    port.report(SensorState::Active, "eBPF on net_dev_xmit_timeout")
        .await;
    loop {
        let batch = ring.next(ring::plain::<TransmitRecord>).await?;
        for record in batch.records {
            port.send_at(BootTime(record.time), fact(decode(&record, namespace)))
                .await;
        }
        if batch.lost > 0 {
            port.lost(batch.lost).await;
        }
    }
}

fn decode(record: &TransmitRecord, namespace: u32) -> TransmitTimeout {
    TransmitTimeout {
        name: text::from_kernel(&record.name).into(),
        index: (record.namespace == namespace).then_some(record.index),
        pci: record
            .parents
            .iter()
            .find_map(|name| text::from_kernel(name).parse().ok()),
        queue: record.queue,
        count: 1,
    }
}

async fn poll(port: &Port, detail: &str) -> Result<Infallible, Trouble> {
    let mut interest = port.requests().link.subscribe();
    let mut before = Counters::new();
    loop {
        let indexes = interest.borrow_and_update().indexes_here();
        let idle = indexes.is_empty();
        let now = port
            .blocking("reading the queues' counters", move || read(&indexes))
            .await??;
        for timeout in rises(&before, &now) {
            port.send(fact(timeout)).await;
        }
        before = now;
        port.report(SensorState::Degraded, detail).await;
        tokio::select! {
            () = sleep(POLL), if !idle => {}
            changed = interest.changed() => changed?,
        }
    }
}

fn read(indexes: &BTreeSet<u32>) -> std::io::Result<Counters> {
    // Any socket will do to ask for a name.
    let socket = UnixDatagram::unbound()?;
    let mut counters = Counters::new();
    for &index in indexes {
        let Ok(name) = index_to_name(&socket, index) else {
            continue;
        };
        let queues = Path::new("/sys/class/net").join(&name).join("queues");
        let name = text::from_kernel(name.as_bytes());
        for queue in 0.. {
            let Some(count) = sysfs::read(queues.join(format!("tx-{queue}/tx_timeout"))) else {
                break;
            };
            counters.insert((index, queue), (name.clone(), count));
        }
    }
    Ok(counters)
}

/// A queue's first reading is only a baseline.
fn rises(before: &Counters, now: &Counters) -> Vec<TransmitTimeout> {
    let risen = now.iter().filter_map(|(key, (name, total))| {
        let count = total.checked_sub(before.get(key)?.1)?;
        (count > 0).then(|| TransmitTimeout {
            name: name.into(),
            index: Some(key.0),
            pci: None,
            queue: key.1,
            count,
        })
    });
    risen.collect()
}

fn fact(timeout: TransmitTimeout) -> Fact {
    Fact::Hardware(HardwareFact::TransmitTimeout(timeout))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sensors::fixture::mutations;

    const IN_POD: TransmitRecord = TransmitRecord {
        time: 1,
        namespace: 77,
        index: 2,
        queue: 3,
        reserved: 0,
        name: *b"net1\0\0\0\0\0\0\0\0\0\0\0\0",
        parents: [
            *b"virtio1\0\0\0\0\0\0\0\0\0\0\0\0\0",
            *b"0000:02:00.0\0\0\0\0\0\0\0\0",
        ],
    };

    #[test]
    fn a_nic_in_a_pod_is_known_by_its_address_and_never_by_its_index_there() {
        let timeout = decode(&IN_POD, 1);
        assert_eq!((timeout.index, timeout.pci), (None, "02:00.0".parse().ok()));
        assert_eq!(decode(&IN_POD, 77).index, Some(2));
    }

    #[test]
    fn damaged_records_yield_clean_names() {
        for bytes in mutations(bytemuck::bytes_of(&IN_POD)) {
            if let Some(record) = ring::plain(&bytes) {
                assert!(!decode(&record, 1).name.contains(char::is_control));
            }
        }
    }

    #[test]
    fn old_timeouts_and_a_reset_counter_are_no_hang() {
        let reading = |count| Counters::from([((2, 0), ("eth0".into(), count))]);
        assert_eq!(rises(&Counters::new(), &reading(900)), []);
        assert_eq!(rises(&reading(900), &reading(1)), []);
        assert_eq!(rises(&reading(1), &reading(3))[0].count, 2);
    }
}
