//! The status as a NICo health report.

use node_health_core::status::Status;

pub fn report(_: &Status) -> serde_json::Value {
    serde_json::Value::Null
}
