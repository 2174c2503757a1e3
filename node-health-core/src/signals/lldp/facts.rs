//! What the LLDP sensor reports.

use std::sync::Arc;

use node_health_api::Neighbor;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::SENSOR;
use crate::model::{FactSummary, SignalFact};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LldpFact {
    /// Sent when it differs from the last on that link, and for the first frame after each request.
    Heard {
        index: u32,
        name: SmolStr,
        neighbor: Arc<Neighbor>,
    },
}

impl SignalFact for LldpFact {
    fn summary(&self) -> FactSummary {
        let Self::Heard { name, neighbor, .. } = self;
        FactSummary::reading(SENSOR.name, format!("is on {neighbor}")).on(name.clone())
    }
}
