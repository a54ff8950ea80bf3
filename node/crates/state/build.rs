//! Generates the stored messages.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["stored.proto"], ["proto"])?;
    Ok(prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        // A refusal may hold an `Ending`, and refusals go between nodes.
        .type_attribute(".raftlog.stored.Ending", "#[derive(serde::Serialize, serde::Deserialize)]")
        .type_attribute(".raftlog.stored.FileId", "#[derive(PartialOrd, Ord)]")
        .compile_fds(descriptors)?)
}
