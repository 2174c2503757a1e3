//! The kubelet device plugin.

use crate::hub::Handle;

pub async fn run(_: Handle) {}
