//! The rdma sensor: the state and the error counters of RDMA ports. Sysfs tells of no change.

mod ports;

use std::{convert::Infallible, path::Path, time::Duration};

use node_health_core::facts::{Fact, hardware::HardwareFact};
use tokio::time::{Instant, sleep};

use self::ports::Ports;
use super::{Port, Trouble, uevent::Uevents};

const STATE_POLL: Duration = Duration::from_secs(1);

/// Each counter is a query to the adapter's firmware.
const COUNTER_POLL: Duration = Duration::from_secs(30);

pub(super) async fn run(port: &Port) -> Result<Infallible, Trouble> {
    let mut uevents = Uevents::open(&["infiniband"]);
    let mut ports = Ports::new(Path::new("/sys"));
    let (mut sent, mut rescan, mut counters_due) = (None, true, Instant::now());
    loop {
        let count = rescan || Instant::now() >= counters_due;
        let read = move || {
            if rescan {
                ports.scan();
            }
            let states = ports.states();
            let counters = if count {
                ports.counters()
            } else {
                Default::default()
            };
            (states, counters, ports)
        };
        let (states, counters);
        (states, counters, ports) = port.blocking("reading the RDMA ports", read).await?;
        if count {
            counters_due = Instant::now() + COUNTER_POLL;
        }
        if sent.as_ref() != Some(&states) {
            sent = Some(states.clone());
            port.send(Fact::Hardware(HardwareFact::RdmaPorts(states)))
                .await;
        }
        for (of, values) in counters {
            port.send(Fact::Hardware(HardwareFact::RdmaCounters(of, values)))
                .await;
        }
        let (state, detail) = ports.condition();
        port.report(state, detail).await;
        rescan = tokio::select! {
            () = sleep(STATE_POLL), if !ports.is_empty() => false,
            () = uevents.changed() => true,
        };
    }
}
