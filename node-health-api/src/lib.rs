//! The types that a client of node-health needs: the status, its JSON form, and the gRPC messages.
//!
//! Sensors, conditions and alerts are named by plain strings, so that a client can read the status
//! of a newer agent. The Rust API is internal to node-health and may change in any release.

mod alert;
pub mod conditions;
mod device;
pub mod fleet;
mod ids;
#[cfg(feature = "grpc")]
pub mod proto;
#[cfg(feature = "cli")]
pub mod request;
mod status;
pub mod summary;
#[cfg(feature = "cli")]
pub mod terminal;
pub mod text;

pub use self::{alert::*, conditions::ConditionType, device::*, ids::*, status::*};
