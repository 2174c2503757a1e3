//! Generates the gRPC code, with no need for protoc.

/// Each file of `proto/` gives `<package>.rs`, and `<file>.bin` for reflection.
fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "grpc")]
    {
        use std::{env, fs, path::PathBuf};

        let out = PathBuf::from(env::var("OUT_DIR")?);
        let mut files = Vec::new();
        for entry in fs::read_dir("proto")? {
            let file = PathBuf::from(entry?.file_name());
            let mut compiler = protox::Compiler::new(["proto"])?;
            compiler.include_imports(true).open_file(&file)?;
            let descriptors = prost::Message::encode_to_vec(&compiler.file_descriptor_set());
            fs::write(out.join(file.with_extension("bin")), descriptors)?;
            files.push(file);
        }
        files.sort();
        let generator = tonic_prost_build::configure().build_transport(false);
        generator.compile_fds(protox::compile(files, ["proto"])?)?;

        // A second server of `Health`, whose replies are encoded already.
        let mut health = protox::compile(["nodehealth.proto"], ["proto"])?;
        for file in &mut health.file {
            file.service.retain(|service| service.name() == "Health");
        }
        fs::create_dir_all(out.join("encoded"))?;
        tonic_prost_build::configure()
            .build_client(false)
            .out_dir(out.join("encoded"))
            .extern_path(".nodehealth.v1", "crate::proto::v1")
            .extern_path(".nodehealth.v1.Status", "::prost::bytes::Bytes")
            .codec_path("super::Codec")
            .compile_fds(health)?;
    }
    Ok(())
}
