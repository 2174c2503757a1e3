//! Generates the gRPC code, with no need for protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

/// Each file of `proto/` gives `<package>.rs`, and `<file>.bin` for reflection.
fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut files = Vec::new();
    for entry in fs::read_dir("proto")? {
        let file = PathBuf::from(entry?.file_name());
        let mut compiler = protox::Compiler::new(["proto"])?;
        compiler.include_imports(true).open_file(&file)?;
        fs::write(
            out.join(file.with_extension("bin")),
            compiler.file_descriptor_set().encode_to_vec(),
        )?;
        files.push(file);
    }
    files.sort();
    tonic_prost_build::configure().compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
