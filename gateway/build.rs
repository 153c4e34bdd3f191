//! Generates a client for etcd.
//!
//! The `etcd-client` crate needs `protoc` to build, and building aenv must need only cargo. So the
//! few calls that aenv makes are described in `proto/`, and compiled by protox.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["etcd.proto"], ["proto"])?;
    tonic_prost_build::configure().build_server(false).build_transport(false).compile_fds(descriptors)?;
    Ok(())
}
