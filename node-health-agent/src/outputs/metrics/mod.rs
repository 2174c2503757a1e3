//! Prometheus metrics. `docs/metrics.md` lists them.

mod counters;
mod gauges;

use std::{array, fmt, sync::Arc};

use axum::{Router, extract::State, response::IntoResponse, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, prometheus_text},
    metrics::TypedMetric,
    registry::Registry,
};

use crate::{
    hub::{Handle, Snapshot},
    metrics::Counts,
};

/// The most series of one metric. It fits every PCI function of a large node, VFs included.
const MAX_SERIES: usize = 1024;

const USUAL_PAGE_BYTES: usize = 32 * 1024;

/// `GET /metrics`.
pub fn router(hub: &Handle) -> Router {
    Router::new()
        .route("/metrics", get(scrape))
        .with_state(hub.clone())
}

async fn scrape(State(hub): State<Handle>) -> impl IntoResponse {
    // Wait for the hub, so that a stuck agent fails the scrape and does not report a stale status.
    hub.visit(|_| ()).await;
    let (snapshot, counts) = (hub.snapshots().await.latest(), hub.metrics.copy());
    respond(Scrape { snapshot, counts })
}

pub fn respond(collector: impl Collector) -> Result<impl IntoResponse, StatusCode> {
    let page = render(collector).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    let headers = [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    Ok((headers, page))
}

fn render(collector: impl Collector) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("node_health");
    registry.register_collector(Box::new(collector));
    let mut page = String::with_capacity(USUAL_PAGE_BYTES);
    prometheus_text::encode(&mut page, &registry)?;
    Ok(page)
}

#[derive(Debug)]
struct Scrape {
    snapshot: Arc<Snapshot>,
    counts: Counts,
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut page = Page(encoder);
        gauges::write(&self.snapshot.status, &mut page)?;
        counters::write(&self.counts, &self.snapshot.status, &mut page)
    }
}

pub struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    /// Writes one metric. Each series has a value for each of `labels`.
    pub fn family<'s, const N: usize, M: EncodeMetric + TypedMetric>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        series: impl IntoIterator<Item = ([&'s str; N], M)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, M::TYPE)?;
        for (values, metric) in series.into_iter().take(MAX_SERIES) {
            let labels: [_; N] = array::from_fn(|at| (labels[at], values[at]));
            metric.encode(family.encode_family(&labels)?)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
