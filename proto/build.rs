//! Generates the API's Rust code. protox stands in for protoc, so none needs to be installed.

use std::path::PathBuf;

/// Programs build these messages by their fields and implement these services, so neither can grow.
const FROZEN: [&str; 2] = ["raftlog/v1/log.proto", "raftlog/v1/admin.proto"];
/// These are generated so that a new field or call breaks no program.
const EXTENSIBLE: [&str; 2] = ["raftlog/v1/cluster.proto", "raftlog/v1/topics.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=raftlog");
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    let all = protox::compile(FROZEN.iter().chain(&EXTENSIBLE), ["."])?;
    std::fs::write(out_dir.join("descriptors.bin"), prost::Message::encode_to_vec(&all))?;

    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(FROZEN, ["."])?)?;

    // The package is the same, and so would the file's name be.
    let extensible_dir = out_dir.join("extensible");
    std::fs::create_dir_all(&extensible_dir)?;
    let mut extensible = protox::compile(EXTENSIBLE, ["."])?;
    extensible.file.retain(|file| EXTENSIBLE.contains(&file.name()));
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .type_attribute(".", "#[non_exhaustive]")
        .generate_default_stubs(true)
        .out_dir(extensible_dir)
        .compile_fds(extensible)?;
    Ok(())
}
