//! What several sensors share.

pub mod btf;
mod classic;
pub mod errors;
#[cfg(test)]
pub(super) mod fixture;
pub mod genetlink;
mod handle;
pub mod host;
pub mod interface;
mod loader;
pub mod mounts;
pub mod netlink;
pub mod pci;
mod poller;
pub mod probe;
pub mod ring;
mod uevent;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::{
    handle::{BLOCKED, SensorError, SensorHandle},
    poller::Poller,
    uevent::Uevents,
};

/// Ignores poisoning: in a release build, a panic ends the process.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
