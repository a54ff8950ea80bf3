//! Generates the API's Rust code. protox stands in for protoc, so none needs to be installed.

use std::path::PathBuf;

const FILES: [&str; 5] = [
    "raftlog/v1/log.proto",
    "raftlog/v1/admin.proto",
    "raftlog/v1/cluster.proto",
    "raftlog/v1/topics.proto",
    "raftlog/v1/subscription.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=raftlog");
    let descriptors = protox::compile(FILES, ["."])?;
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out_dir.join("descriptors.bin"), prost::Message::encode_to_vec(&descriptors))?;

    let only_with_grpc = r#"#[cfg(feature = "grpc")]"#;
    Ok(tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .client_mod_attribute(".", only_with_grpc)
        .server_mod_attribute(".", only_with_grpc)
        .compile_fds(descriptors)?)
}
