//! The code generated from `proto/`. Each `DESCRIPTORS` serves gRPC reflection.

pub mod v1 {
    tonic::include_proto!("nodehealth.v1");
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("nodehealth");
    pub const TENANT_DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("tenant");
}

/// The server of `nodehealth.v1.Health`, for statuses that are encoded already.
pub mod encoded {
    use std::marker::PhantomData;

    use prost::bytes::{BufMut, Bytes};
    use tonic::codec::{self, EncodeBuf};
    use tonic_prost::ProstDecoder;

    include!(concat!(env!("OUT_DIR"), "/encoded/nodehealth.v1.rs"));

    #[derive(Default)]
    struct Codec<Request>(PhantomData<Request>);

    impl<Request: prost::Message + Default + 'static> codec::Codec for Codec<Request> {
        type Encode = Bytes;
        type Decode = Request;
        type Encoder = Self;
        type Decoder = ProstDecoder<Request>;

        fn encoder(&mut self) -> Self {
            Self::default()
        }

        fn decoder(&mut self) -> Self::Decoder {
            ProstDecoder::default()
        }
    }

    impl<Request> codec::Encoder for Codec<Request> {
        type Item = Bytes;
        type Error = tonic::Status;

        fn encode(&mut self, status: Bytes, to: &mut EncodeBuf<'_>) -> tonic::Result<()> {
            to.put(status);
            Ok(())
        }
    }
}

pub mod internal {
    tonic::include_proto!("nodehealth.internal");
}

pub mod amd {
    tonic::include_proto!("nicmetricssvc");
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("amd");
}

pub mod amd_gpu {
    tonic::include_proto!("metricssvc");
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("amd_gpu");
}

/// The kubelet's device plugin API.
pub mod device_plugin {
    tonic::include_proto!("v1beta1");
}

pub fn timestamp(time: jiff::Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp {
        seconds: time.as_second(),
        nanos: time.subsec_nanosecond(),
    }
}
