//! The devlink sensor: the health reporters of NIC drivers, over generic netlink.

mod message;

use std::{convert::Infallible, io, path::Path, time::Duration};

use anyhow::Context;
use node_health_core::{
    facts::{
        Fact,
        hardware::{HardwareFact, Reporter},
    },
    sensor::SensorState,
};
use rustix::net::netlink::GENERIC;
use tokio::time::{Instant, sleep_until};

use self::message::{Family, News};
use super::{
    Port, Trouble,
    netlink::{self, Socket},
};

/// A driver makes its reporters some time after its device, and the kernel tells of none.
const SETTLE: Duration = Duration::from_secs(2);

const NO_NETLINK: &str = "cannot use generic netlink; allow AF_NETLINK sockets";

pub(super) async fn run(port: &Port) -> Result<Infallible, Trouble> {
    let family = port.blocking("looking for devlink", find_family).await?;
    let Some(family) = family.context(NO_NETLINK)? else {
        return Err(Trouble::Unsupported(
            "the kernel is built without devlink".into(),
        ));
    };
    let socket = Socket::open(Some(GENERIC)).context(NO_NETLINK)?;
    socket.join(family.group).context(NO_NETLINK)?;
    let listener = socket.into_listener()?;
    // What comes during a survey waits in the socket, so the newest word is always the last.
    let (mut due, mut found) = (Some(Instant::now()), false);
    loop {
        let datagram = tokio::select! {
            biased;
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                (due, found) = (None, survey(port, family).await?);
                continue;
            }
            datagram = listener.next() => datagram?,
        };
        let Some(datagram) = datagram else {
            // Netlink does not say how many. What is still queued is older than the survey.
            port.lost(1).await;
            due = Some(Instant::now() + SETTLE);
            continue;
        };
        for (_, payload) in netlink::messages(&datagram.bytes).filter(|(id, _)| *id == family.id) {
            // It follows a link in sysfs at most, which waits for no driver.
            let news = message::news(payload, Path::new("/sys"));
            if matches!(news, Some(News::Devices)) || news.is_some() && !found {
                due.get_or_insert(Instant::now() + SETTLE);
            }
            if let Some(News::Reporter(reporter)) = news {
                port.send(Fact::Hardware(HardwareFact::Reporter(reporter)))
                    .await;
            }
        }
    }
}

/// `None` if the kernel has no devlink, which is never a module.
fn find_family() -> io::Result<Option<Family>> {
    let controller = libc::GENL_ID_CTRL as u16;
    match Socket::open(Some(GENERIC))?.request(controller, false, &message::family_request()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        replies => Ok(replies?.iter().find_map(|reply| message::family(reply))),
    }
}

/// Returns whether there are any reporters.
async fn survey(port: &Port, family: Family) -> Result<bool, Trouble> {
    let dump = move || -> io::Result<Vec<Reporter>> {
        let replies = Socket::open(Some(GENERIC))?.request(family.id, true, &message::DUMP)?;
        let reporter = |reply: &Vec<u8>| message::reporter(reply, Path::new("/sys"));
        Ok(replies.iter().filter_map(reporter).collect())
    };
    let reporters = port.blocking("listing the health reporters", dump).await?;
    let reporters = reporters.context("cannot list devlink's health reporters")?;
    let count = reporters.len();
    port.send(Fact::Hardware(HardwareFact::Reporters(reporters)))
        .await;
    match count {
        0 => {
            port.report(SensorState::Unsupported, "no driver has a health reporter")
                .await
        }
        _ => {
            port.report(SensorState::Active, format!("health reporters: {count}"))
                .await
        }
    }
    Ok(count > 0)
}
