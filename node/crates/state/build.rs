//! Generates the stored messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["stored.proto"], ["proto"])?;
    Ok(prost_build::Config::new().bytes(["."]).btree_map(["."]).compile_fds(descriptors)?)
}
