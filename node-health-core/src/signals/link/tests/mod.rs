//! Links, in simulated time.

mod bonds;
mod errors;
mod expected;
mod flapping;
mod identity;
mod links;
mod redundancy;
mod routine;
