//! The link sensor: events as they come, and a survey whenever they may not tell all.

mod identity;
mod message;
mod source;
mod survey;

use std::{convert::Infallible, path::Path, pin::pin, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::{FutureExt, future::OptionFuture};
use node_health_core::{
    facts::{
        Fact,
        link::{LinkFact, LinkInterest, LinkSurvey},
    },
    sensor::SensorState,
};
use tokio::{task::unconstrained, time::sleep};

use self::source::{Events, Plain, Probe, Source};
use super::{Port, Trouble, probe};

/// How often speeds are read, if config expects any.
const SPEED_POLL: Duration = Duration::from_secs(30);

pub(super) async fn run(port: &Port) -> Result<Infallible, Trouble> {
    match Probe::load().await {
        Ok(mut probe) => {
            let log = probe::forward_log(&mut probe.ebpf);
            let working = (SensorState::Active, "eBPF filter on rtnetlink".into());
            tokio::select! {
                trouble = watch(port, Source::Probe(Box::new(probe)), working) => trouble,
                never = log => Ok(never),
            }
        }
        Err(error) => {
            let plain =
                Plain::here().context("cannot listen to rtnetlink; allow AF_NETLINK sockets")?;
            let working = (
                SensorState::Degraded,
                format!("on plain netlink: {error:#}"),
            );
            watch(port, Source::Plain(plain), working).await
        }
    }
}

async fn watch(
    port: &Port,
    mut here: Source,
    working: (SensorState, String),
) -> Result<Infallible, Trouble> {
    let mut requests = port.requests().link.subscribe();
    // Open only while a watched link is in a pod, since it hears all that pods do.
    let mut in_pods: Option<Source> = None;
    let mut survey = pin!(OptionFuture::from(None));
    let (mut wanted, mut running) = (true, false);
    let mut poll = pin!(sleep(SPEED_POLL));
    let mut speeds = false;
    loop {
        if wanted && !running {
            let interest = requests.borrow_and_update().clone();
            speeds = interest.speeds;
            here.follow(&interest)?;
            in_pods = follow_into_pods(in_pods, &interest)?;
            survey.set(Some(take_survey(port, interest)).into());
            poll.set(sleep(SPEED_POLL));
            (wanted, running) = (false, true);
        }
        tokio::select! {
            events = here.next() => wanted |= send(port, events?).await,
            Some(events) = OptionFuture::from(in_pods.as_mut().map(Source::next)) => {
                wanted |= send(port, events?).await;
                if let Some(Source::Plain(plain)) = &mut in_pods {
                    wanted |= std::mem::take(&mut plain.namespace_gone);
                }
            }
            Some(found) = &mut survey, if running => {
                // Events from before the survey's end go first, or stale ones would overwrite it.
                for source in [Some(&mut here), in_pods.as_mut()].into_iter().flatten() {
                    if let Some(events) = unconstrained(source.next()).now_or_never() {
                        wanted |= send(port, events?).await;
                    }
                }
                port.send(Fact::Link(LinkFact::Survey(Arc::new(found?)))).await;
                running = false;
                port.report(working.0, &working.1).await;
            }
            changed = requests.changed() => wanted = changed.map(|()| true)?,
            () = &mut poll, if speeds && !running => wanted = true,
        }
    }
}

async fn take_survey(port: &Port, interest: LinkInterest) -> Result<LinkSurvey, Trouble> {
    let take = move || survey::take(Path::new("/sys"), &interest);
    Ok(port.blocking("listing the links", take).await??)
}

/// Returns whether events were lost.
async fn send(port: &Port, events: Events) -> bool {
    for (time, fact) in events.records {
        port.send_at(time, Fact::Link(fact)).await;
    }
    if events.lost > 0 {
        port.lost(events.lost).await;
    }
    events.lost > 0
}

fn follow_into_pods(
    source: Option<Source>,
    interest: &LinkInterest,
) -> anyhow::Result<Option<Source>> {
    if interest
        .addresses
        .iter()
        .all(|address| address.namespace.is_none())
    {
        return Ok(None);
    }
    let open = || {
        let failed = |error: &_| {
            tracing::warn!(
                "links in pods keep their last verdict: {error}; grant CAP_NET_BROADCAST"
            );
        };
        Plain::in_pods().inspect_err(failed).ok().map(Source::Plain)
    };
    let mut source = source.or_else(open);
    source
        .as_mut()
        .map(|source| source.follow(interest))
        .transpose()?;
    Ok(source)
}
