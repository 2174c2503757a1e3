//! What our gRPC streams share: a limit on their number, and sending only what has changed.

use std::sync::{Arc, Mutex, PoisonError};

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tonic::{Request, Response};

use super::server::peer::{MAX_WATCHERS, Peer, Watch};
use crate::hub::{Snapshot, Snapshots};

/// Limits the number of open streams. Each holds its permit until it is dropped.
pub struct StreamLimit {
    free: Arc<Semaphore>,
    limit: usize,
    /// What the error message calls these streams, such as "watchers".
    holders: &'static str,
}

impl StreamLimit {
    pub fn new(limit: usize, holders: &'static str) -> Self {
        Self {
            free: Arc::new(Semaphore::new(limit)),
            limit,
            holders,
        }
    }

    pub fn take(&self) -> tonic::Result<OwnedSemaphorePermit> {
        let permit = self.free.clone().try_acquire_owned();
        permit.map_err(|_| exhausted(self.limit, self.holders))
    }
}

fn exhausted(limit: usize, holders: &str) -> tonic::Status {
    tonic::Status::resource_exhausted(format!("the limit of {limit} {holders} is reached"))
}

/// The open `Watch` streams of one service, oldest first. At most [`MAX_WATCHERS`].
#[derive(Default)]
pub struct Watchers(Mutex<Vec<Watcher>>);

struct Watcher {
    peer: Option<Peer>,
    /// Dropping it ends the stream.
    open: oneshot::Sender<()>,
}

/// The right to watch. It resolves when it is given to another client.
pub struct Permit(oneshot::Receiver<()>);

impl Watchers {
    /// At the limit, a connection that has more streams than its share loses one. Otherwise two
    /// HTTP/2 clients could hold them all.
    pub fn take<T>(&self, request: &Request<T>) -> tonic::Result<Permit> {
        let peer = request.extensions().get().copied();
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|watcher| !watcher.open.is_closed());
        if all.len() >= MAX_WATCHERS {
            let held = |peer| all.iter().filter(|watcher| watcher.peer == peer).count();
            let most = (0..all.len()).map(|at| (held(all[at].peer), at)).max();
            match most.filter(|(most, _)| *most > held(peer) + 1) {
                Some((_, newest)) => drop(all.remove(newest)),
                None => return Err(exhausted(MAX_WATCHERS, "watchers")),
            }
        }
        let (open, permit) = oneshot::channel();
        all.push(Watcher { peer, open });
        Ok(Permit(permit))
    }
}

/// Streams a `view` of the present status, then of each later one, if that differs from the last.
pub fn changes<T: PartialEq + Clone + Send + 'static>(
    snapshots: Snapshots,
    Permit(lost): Permit,
    view: impl Fn(&Arc<Snapshot>) -> T + Send + 'static,
) -> Response<BoxStream<'static, tonic::Result<T>>> {
    let changes = stream::unfold(
        (snapshots, view, None),
        |(mut snapshots, view, last)| async move {
            loop {
                let next = snapshots.next().await;
                let next = view(&next);
                if last.as_ref() != Some(&next) {
                    return Some((Ok(next.clone()), (snapshots, view, Some(next))));
                }
            }
        },
    );
    let refusal = stream::once(async { Err(exhausted(MAX_WATCHERS, "watchers")) });
    let mut response = Response::new(changes.take_until(lost).chain(refusal).boxed());
    response.extensions_mut().insert(Watch);
    response
}
