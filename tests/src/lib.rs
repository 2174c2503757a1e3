//! Rigs for the end-to-end tests, the demo and the benchmarks. They need root.
//!
//! A rig panics when something goes wrong, and says what. Whatever it started ends when it is
//! dropped or its thread ends, and prints its log if the thread is panicking.

pub mod agent;
pub mod api_server;
pub mod cni;
pub mod controller;
pub mod faults;
pub mod grpc;
pub mod guest;
pub mod lab;
pub mod node;
#[path = "../../xtask/src/oci.rs"]
pub mod oci;
pub mod process;
pub mod short_pass;
pub mod status;
pub mod switch;
pub mod tools;
pub mod wait;
pub mod worker;

pub use agent::Agent;
pub use api_server::ApiServer;
pub use controller::Controller;
pub use grpc::Grpc;
pub use guest::{Guest, GuestAgent, Kernel};
pub use lab::{Cable, Lab};
pub use process::{Lines, Output, Process, Run, command};
pub use status::{Health, Status};
pub use switch::Switch;
