//! The code generated from `proto/`.

use jiff::Timestamp;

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

pub fn timestamp(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp {
        seconds: time.as_second(),
        nanos: time.subsec_nanosecond(),
    }
}
