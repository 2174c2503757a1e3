//! Records that cross the ring buffers, from the probes to the agent.
//!
//! Each is `Pod`: it has no padding, and any bytes of the right length are a valid value.
//! This API is internal to node-health and may change in any release.

#![no_std]

pub mod hardware;
pub mod kernel;
pub mod link;
pub mod sandbox;
