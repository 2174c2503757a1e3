//! The sensors. Each stands alone: one that cannot work says why, and is tried again.

pub mod btf;
mod carrier;
mod devlink;
#[cfg(test)]
mod fixture;
pub mod link;
pub mod netlink;
mod pcie;
mod port;
pub mod probe;
mod rdma;
pub mod requirements;
mod ring;
mod sandbox;
pub mod sysfs;
mod topology;
mod transmit;
mod uevent;

use std::{convert::Infallible, time::Duration};

use node_health_core::sensor::{Sensor, SensorState};
use tokio::time::{Instant, sleep};

pub use self::port::{Port, Requests, Trouble};
use crate::{
    hub::{Handle, with_config},
    kubernetes::Cluster,
};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_mins(5);

/// Starts each sensor, on the present runtime, for as long as config has it enabled.
pub fn start(hub: &Handle, cluster: Option<&Cluster>) {
    for &sensor in Sensor::ALL {
        let (hub, cluster) = (hub.clone(), cluster.cloned());
        tokio::spawn(async move {
            let task = |enabled| {
                let port = Port::new(sensor, hub.clone(), cluster.clone());
                async move {
                    if enabled {
                        supervise(&port).await;
                    }
                }
            };
            with_config(&hub, |config| config.runs(sensor), task).await;
        });
    }
}

async fn supervise(port: &Port) {
    let mut pause = FIRST_RETRY;
    loop {
        let began = Instant::now();
        let Err(trouble) = run(port).await;
        // One that saw for a good while has a new fault, not the old one again.
        if port.sees() && began.elapsed() > pause {
            pause = FIRST_RETRY;
        }
        match trouble {
            Trouble::Unsupported(why) => return port.report(SensorState::Unsupported, why).await,
            Trouble::Failed(error) => port.report(SensorState::Failed, format!("{error:#}")).await,
        }
        sleep(pause).await;
        pause = (pause * 4).min(LAST_RETRY);
    }
}

async fn run(port: &Port) -> Result<Infallible, Trouble> {
    match port.sensor {
        Sensor::Link => Box::pin(link::run(port)).await,
        Sensor::Carrier => Box::pin(carrier::run(port)).await,
        Sensor::Transmit => Box::pin(transmit::run(port)).await,
        Sensor::Devlink => Box::pin(devlink::run(port)).await,
        Sensor::Rdma => Box::pin(rdma::run(port)).await,
        Sensor::Sandbox => Box::pin(sandbox::run(port)).await,
        Sensor::Pcie => Box::pin(pcie::run(port)).await,
        Sensor::Topology => Box::pin(topology::run(port)).await,
    }
}
