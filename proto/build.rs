//! Generates the API's Rust code. protox stands in for protoc, so none needs to be installed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=raftlog");
    let files = protox::compile(["raftlog/v1/log.proto", "raftlog/v1/admin.proto"], ["."])?;
    let descriptors = std::path::Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(descriptors, prost::Message::encode_to_vec(&files))?;
    tonic_prost_build::configure().bytes(".").compile_fds(files)?;
    Ok(())
}
