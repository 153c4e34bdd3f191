//! Generates the envd messages and their JSON mapping, and the scheduler's service, with no `protoc`.

use prost::Message;

const TIMESTAMP: (&str, &str) = (".google.protobuf.Timestamp", "crate::envd::Timestamp");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["process.proto", "filesystem.proto"], ["proto"])?;
    pbjson_build::Builder::new()
        .register_descriptors(&descriptors.encode_to_vec())?
        .extern_path(TIMESTAMP.0, TIMESTAMP.1)
        .btree_map(["."])
        // Newer clients send fields that this version does not know.
        .ignore_unknown_fields()
        .build(&[".process", ".filesystem"])?;
    prost_build::Config::new()
        .compile_well_known_types()
        .extern_path(TIMESTAMP.0, TIMESTAMP.1)
        .btree_map(["."])
        .bytes(["."])
        .compile_fds(descriptors)?;
    #[cfg(feature = "cluster")]
    tonic_prost_build::configure().compile_fds(protox::compile(["scheduler.proto"], ["proto"])?)?;
    Ok(())
}
