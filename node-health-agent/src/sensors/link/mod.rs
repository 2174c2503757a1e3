//! The link sensor: sends link events as they come. It also lists every link (a survey) at its
//! start, after lost events, and when the engine asks.

mod details;
mod identity;
mod message;
mod ports;
mod source;
mod survey;
mod tuning;

use std::{path::Path, pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::{FutureExt, future::OptionFuture};
use node_health_api::SensorState::{self, Active, Degraded};
use node_health_core::signals::link::{LinkFact, LinkInterest, SENSOR};
use tokio::{sync::Notify, task::unconstrained, time::sleep};

use self::{
    source::{Events, Netlink, Probe, Source},
    tuning::Tuning,
};
use super::{
    SensorTask, Stopped,
    support::{SensorHandle, probe},
};

pub const TASK: SensorTask = SensorTask {
    sensor: SENSOR,
    hooks: &[
        "socket filter on rtnetlink",
        "ethtool's monitor group",
        "ethtool's link state and FEC counters",
    ],
    checks: Vec::new,
    run: |handle| Box::pin(run(handle)),
};

/// How often the survey is repeated, if config expects a speed or has a name that no link has.
const SURVEY_POLL: Duration = Duration::from_secs(30);

async fn run(handle: &SensorHandle) -> Stopped {
    let link_event = Notify::new();
    tokio::select! {
        stopped = listen(handle, &link_event) => stopped,
        stopped = details::run(handle, &link_event) => stopped,
    }
}

async fn listen(handle: &SensorHandle, link_event: &Notify) -> Stopped {
    match Probe::load().await {
        Ok(mut probe) => {
            let log = probe::forward_log(&mut probe.ebpf);
            let source = Source::Probe(Box::new(probe));
            tokio::select! {
                stopped = watch(handle, link_event, source, Active, "eBPF filter on rtnetlink") => stopped,
                never = log => Ok(never),
            }
        }
        Err(error) => {
            let netlink =
                Netlink::here().context("cannot listen to rtnetlink; allow AF_NETLINK sockets")?;
            let detail = format!("on plain netlink: {error:#}");
            watch(
                handle,
                link_event,
                Source::Netlink(netlink),
                Degraded,
                &detail,
            )
            .await
        }
    }
}

/// `here` is the source for the node's own namespace. `state` is reported after each survey.
async fn watch(
    handle: &SensorHandle,
    link_event: &Notify,
    mut here: Source,
    state: SensorState,
    detail: &str,
) -> Stopped {
    let mut requests = handle.hub.requests.subscribe::<LinkInterest>();
    // Open only while a watched link is in a pod, since it receives the link events of every pod.
    let mut in_pods: Option<Source> = None;
    let mut survey = pin!(OptionFuture::from(None));
    let (mut survey_due, mut surveying) = (true, false);
    let mut poll = pin!(sleep(SURVEY_POLL));
    let tuning = handle.blocking("looking for ethtool", Tuning::open).await?;
    let tuning = tuning.and_then(|socket| socket.map(Tuning::new).transpose());
    let tuning = tuning.context("cannot listen to ethtool; allow AF_NETLINK sockets")?;
    let mut interest = Arc::new(LinkInterest::default());
    loop {
        if survey_due && !surveying {
            interest = Arc::new(requests.latest());
            here.follow(&interest)?;
            follow_into_pods(&mut in_pods, &interest)?;
            let interest = Arc::clone(&interest);
            let take = move || survey::take(Path::new("/sys"), &interest);
            survey.set(Some(handle.blocking("listing the links", take)).into());
            poll.set(sleep(SURVEY_POLL));
            (survey_due, surveying) = (false, true);
        }
        let polls = interest.speeds || interest.unmatched_names;
        let send = async |events| send(handle, events, tuning.as_ref(), &interest).await;
        tokio::select! {
            Some(tuned) = OptionFuture::from(tuning.as_ref().map(|it| it.next(&interest))) => {
                if let Some(tuned) = tuned? {
                    handle.send(tuned).await;
                }
            }
            events = here.next() => {
                survey_due |= send(events?).await;
                link_event.notify_one();
            }
            Some(events) = OptionFuture::from(in_pods.as_mut().map(Source::next)) => {
                survey_due |= send(events?).await;
                if let Some(Source::Netlink(netlink)) = &mut in_pods {
                    survey_due |= std::mem::take(&mut netlink.namespace_gone);
                }
            }
            Some(found) = &mut survey, if surveying => {
                // Send the queued events first, or the older ones would overwrite the survey.
                for source in [Some(&mut here), in_pods.as_mut()].into_iter().flatten() {
                    if let Some(events) = unconstrained(source.next()).now_or_never() {
                        survey_due |= send(events?).await;
                    }
                }
                handle.send(LinkFact::Survey(Arc::new(found??))).await;
                surveying = false;
                handle.report(state, detail).await;
            }
            () = requests.changed() => survey_due = true,
            () = &mut poll, if polls && !surveying => survey_due = true,
        }
    }
}

/// Returns whether events were lost.
async fn send(
    handle: &SensorHandle,
    events: Events,
    tuning: Option<&Tuning>,
    interest: &LinkInterest,
) -> bool {
    // A setting must be known before the loss that it has caused.
    if let (Some(tuning), Some((time, _))) = (tuning, events.records.first()) {
        for tuned in tuning.waiting(interest) {
            handle.send_at(*time, tuned).await;
        }
    }
    for (time, fact) in events.records {
        handle.send_at(time, fact).await;
    }
    handle.lost(events.lost).await;
    events.lost > 0
}

/// Opens, updates or closes the source for links that have moved into pods.
fn follow_into_pods(source: &mut Option<Source>, interest: &LinkInterest) -> anyhow::Result<()> {
    if interest.addresses.iter().all(|it| it.namespace.is_none()) {
        *source = None;
    } else if source.is_none() {
        match Netlink::in_pods() {
            Ok(netlink) => *source = Some(Source::Netlink(netlink)),
            Err(error) => tracing::warn!(
                "links in pods keep their last verdict: {error}; grant CAP_NET_BROADCAST"
            ),
        }
    }
    source.as_mut().map_or(Ok(()), |it| it.follow(interest))
}
