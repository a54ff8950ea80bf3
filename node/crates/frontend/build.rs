//! Generates RocketMQ's messages, and the servers of the public API. The public messages themselves come
//! from `raftlog-proto`.

use std::path::PathBuf;

/// `proto/raftlog` is a link to the public files, so that this crate's package holds them too.
const INCLUDES: [&str; 1] = ["proto"];
const PUBLIC: [&str; 5] = [
    "raftlog/v1/log.proto",
    "raftlog/v1/admin.proto",
    "raftlog/v1/cluster.proto",
    "raftlog/v1/topics.proto",
    "raftlog/v1/subscription.proto",
];
/// These move records, or may be large. `src/grpc` serves them by hand, and decodes no record.
const HAND_WRITTEN_CALLS: [&str; 9] = [
    "Append",
    "AppendStream",
    "Read",
    "Follow",
    "FollowPartitions",
    "FindByKey",
    "Receive",
    "Settle",
    "Transact",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let builder =
        || tonic_prost_build::configure().extern_path(".raftlog.v1", "::raftlog_proto::v1");

    let messages_only = builder().build_client(false).build_server(false);
    messages_only
        .bytes(".")
        .btree_map(".")
        .compile_fds(protox::compile(["rocketmq.proto"], INCLUDES)?)?;

    let mut public = protox::compile(PUBLIC, INCLUDES)?;
    let mut paths = Vec::new();
    for service in public.file.iter_mut().flat_map(|file| &mut file.service) {
        service.method.retain(|method| !HAND_WRITTEN_CALLS.contains(&method.name()));
        for method in &service.method {
            let path = format!("/raftlog.v1.{}/{}", service.name(), method.name());
            assert!(!method.client_streaming(), "{path} takes a stream, so serve it by hand");
            paths.push(path);
        }
    }
    let servers_dir = PathBuf::from(std::env::var("OUT_DIR")?).join("servers");
    std::fs::create_dir_all(&servers_dir)?;
    std::fs::write(servers_dir.join("calls.rs"), format!("{paths:?}"))?;
    builder()
        .build_client(false)
        .codec_path("crate::grpc::codec::Codec")
        .out_dir(servers_dir)
        .compile_fds(public)?;
    Ok(())
}
