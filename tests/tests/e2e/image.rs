//! The writing of the container image.

use std::fs;

use node_health_tests::{
    oci::{self, Image},
    process::tool,
};

use crate::chart::deploy;

#[test]
fn an_image_is_the_same_each_time_and_only_of_a_static_program() {
    let folder = tempfile::tempdir().unwrap();
    let (program, archive) = (folder.path().join("program"), folder.path().join("image"));
    let build = || {
        let written = oci::write(&[Image::agent(&program)], &archive, false);
        written.map(|()| fs::read(&archive).unwrap())
    };
    fs::copy(tool("busybox"), &program).unwrap();
    let first = build().unwrap();
    let file = fs::File::open(&program).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert!(build().unwrap() == first);

    for (from, cause) in [
        (tool("curl"), "not a static program"),
        (deploy("render.sh"), "no x86_64 or aarch64 program"),
    ] {
        fs::copy(from, &program).unwrap();
        assert!(build().unwrap_err().to_string().contains(cause));
        assert!(fs::read(&archive).unwrap() == first);
    }
}
