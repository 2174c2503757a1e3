//! Loads the errors probe, and turns its running totals into new errors.

use std::{collections::BTreeMap, future::pending, mem};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use node_health_api::SensorState;
use node_health_common::kernel::{ERROR_PAUSE_NANOS, ErrorKey, ErrorTally};
use node_health_core::model::{BootTime, Span};

use super::{
    probe::{self, Globals},
    ring::{self, Batch, Ring},
};
use crate::clock;

/// Delays a reread, in case the probe is counting an error just as its pause ends.
const SLACK: Span = Span::millis(20);

/// It holds byte arrays, since our structs do not implement `aya::Pod`.
type Map = HashMap<MapData, [u8; size_of::<ErrorKey>()], [u8; size_of::<ErrorTally>()]>;

/// The probe, or why it could not be attached. Its sensor then has the log and the counters.
pub struct ErrorProbe(Result<Attached, String>);

struct Attached {
    _programs: Ebpf,
    tracepoints: Vec<&'static str>,
    ring: Ring,
    map: Map,
    /// The totals that have been passed on. It has at most as many keys as the probe's map.
    reported: BTreeMap<ErrorKey, u64>,
    /// When the next pause of the probe ends. It sends no record for the errors until then.
    reread: Option<BootTime>,
}

impl ErrorProbe {
    /// The kernel must have the first tracepoint, and may lack the others. `members` are as for
    /// [`Globals::set_offsets`].
    pub async fn attach(
        tracepoints: &'static [&'static str],
        members: &'static [(&'static str, &'static str)],
    ) -> Self {
        let prepare = move |globals: &mut Globals| match members {
            [] => Ok(()),
            _ => globals.set_offsets(members),
        };
        let attach = move |ebpf: &mut Ebpf| {
            let mut attached = Vec::new();
            for &name in tracepoints {
                if probe::try_attach(ebpf, name, name)? {
                    attached.push(name);
                }
                anyhow::ensure!(!attached.is_empty(), "the kernel has no tracepoint {name}");
            }
            Ok(attached)
        };
        let loaded = probe::load(probe::object!("errors"), prepare, attach).await;
        let attached = loaded.and_then(|(mut programs, tracepoints)| {
            Ok(Attached {
                tracepoints,
                ring: Ring::open(&mut programs)?,
                map: probe::map(&mut programs, "TALLIES")?,
                reported: BTreeMap::new(),
                reread: None,
                _programs: programs,
            })
        });
        Self(attached.map_err(|error| format!("{error:#}")))
    }

    /// The sensor's state and its detail. `besides` says what else the sensor reads.
    pub fn state(&self, besides: &str) -> (SensorState, String) {
        match &self.0 {
            Ok(it) => {
                let tracepoints = it.tracepoints.join(", ");
                (
                    SensorState::Active,
                    format!("eBPF on {tracepoints}; {besides}"),
                )
            }
            Err(why) => (
                SensorState::Degraded,
                format!("{besides}, with no probe: {why}"),
            ),
        }
    }

    /// Waits for errors, and returns how many each key has had. Cancel-safe.
    pub async fn next(&mut self) -> anyhow::Result<Batch<(ErrorKey, u64)>> {
        let Ok(probe) = &mut self.0 else {
            return pending().await;
        };
        loop {
            let lost = tokio::select! {
                batch = probe.ring.next(ring::plain::<ErrorKey>) => batch?.lost,
                () = clock::sleep_until(probe.reread) => 0,
            };
            let records = probe.read_tallies()?;
            if !records.is_empty() || lost > 0 {
                return Ok(Batch { records, lost });
            }
        }
    }
}

impl Attached {
    fn read_tallies(&mut self) -> anyhow::Result<Vec<(ErrorKey, u64)>> {
        let (now, mut news) = (clock::boot(), Vec::new());
        self.reread = None;
        for entry in self.map.iter() {
            let (key, tally) = entry?;
            let (key, tally): (ErrorKey, ErrorTally) = (bytemuck::cast(key), bytemuck::cast(tally));
            let pause_end = BootTime(tally.sent.saturating_add(ERROR_PAUSE_NANOS)) + SLACK;
            if pause_end > now {
                self.reread = Some(self.reread.map_or(pause_end, |it| it.min(pause_end)));
            }
            let before = mem::replace(self.reported.entry(key).or_default(), tally.total);
            if tally.total > before {
                news.push((key, tally.total - before));
            }
        }
        Ok(news)
    }
}
