//! Everything that publishes the status, except the Node writer in [`crate::kubernetes`].

pub mod amd;
pub mod device_plugin;
pub mod grpc;
pub mod http;
mod internal;
pub mod log;
pub mod metrics;
mod operator;
pub mod server;
pub mod socket;
mod status_encoder;
mod streams;
pub mod tenant;
