//! The code generated from `proto/`, and what its clients share.

use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

pub mod v1 {
    tonic::include_proto!("nodehealth.v1");
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("nodehealth");
}

pub mod internal {
    tonic::include_proto!("nodehealth.internal");
}

pub mod amd {
    tonic::include_proto!("nicmetricssvc");
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("amd");
}

/// A channel over one connection. It never dials again, since that might reach another process.
pub async fn channel(stream: UnixStream) -> Result<Channel, tonic::transport::Error> {
    let mut stream = Some(TokioIo::new(stream));
    let once = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("it has gone")));
    Endpoint::from_static("http://localhost")
        .connect_with_connector(once)
        .await
}

pub fn timestamp(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp {
        seconds: time.as_second(),
        nanos: time.subsec_nanosecond(),
    }
}
