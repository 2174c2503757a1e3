//! `--listen`: metrics and the probes.

use crate::hub::Handle;

#[derive(Clone, Debug, clap::Args)]
pub struct HttpOptions {}

/// Binds now, so that a bad address stops the start, and spawns the rest.
pub async fn start(_: HttpOptions, _: &Handle) -> anyhow::Result<()> {
    Ok(())
}
