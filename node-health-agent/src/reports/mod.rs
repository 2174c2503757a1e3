//! The texts that the agent writes for people, on the node's command line or for the kubectl plugin.

pub mod explain;
mod hardware;
pub mod history;
pub mod ticket;
