//! The topology sensor.

use std::convert::Infallible;

use super::{Port, Trouble};

pub(super) async fn run(_: &Port) -> Result<Infallible, Trouble> {
    Err(Trouble::Unsupported("this build has no such sensor".into()))
}
