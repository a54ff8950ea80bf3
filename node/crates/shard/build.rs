//! Generates the peer protocol. The other files in `proto` are links to those that it imports, so that this
//! crate's package holds them too.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    Ok(tonic_prost_build::configure()
        .extern_path(".raftlog.v1", "::raftlog_proto::v1")
        .extern_path(".raftlog.stored", "::raftlog_state::stored")
        .bytes(".")
        .compile_fds(protox::compile(["peer.proto"], ["proto"])?)?)
}
