//! Generates a client of the RocketMQ port.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../node/crates/frontend/proto/rocketmq.proto");
    let descriptors = protox::compile(["rocketmq.proto"], ["../node/crates/frontend/proto"])?;
    Ok(tonic_prost_build::configure()
        .build_server(false)
        .bytes(".")
        .btree_map(".")
        .compile_fds(descriptors)?)
}
