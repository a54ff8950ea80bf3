//! Generates the API's Rust code. protox stands in for protoc, so none needs to be installed.

use std::path::PathBuf;

/// Programs build these messages by their fields and implement these services, so neither can grow.
const FROZEN: [&str; 2] = ["raftlog/v1/log.proto", "raftlog/v1/admin.proto"];
/// These are generated so that a new field or call breaks no program.
const EXTENSIBLE: [&str; 3] =
    ["raftlog/v1/cluster.proto", "raftlog/v1/topics.proto", "raftlog/v1/subscription.proto"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=raftlog");
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    let all = protox::compile(FROZEN.iter().chain(&EXTENSIBLE), ["."])?;
    std::fs::write(out_dir.join("descriptors.bin"), prost::Message::encode_to_vec(&all))?;

    generator().bytes(".").compile_fds(protox::compile(FROZEN, ["."])?)?;

    // The package is the same, and so would the file's name be.
    let extensible_dir = out_dir.join("extensible");
    std::fs::create_dir_all(&extensible_dir)?;
    let mut extensible = protox::compile(EXTENSIBLE, ["."])?;
    // prost must see the frozen messages that these use, and would generate them again. So here they
    // are of another package, which is external.
    let (frozen, own): (Vec<_>, Vec<_>) =
        extensible.file.iter_mut().partition(|file| FROZEN.contains(&file.name()));
    let names = frozen
        .iter()
        .flat_map(|file| &file.message_type)
        .map(|it| format!(".raftlog.v1.{}", it.name()));
    let names = Vec::from_iter(names);
    let mut files = Vec::new();
    for file in frozen {
        (file.package, file.service) = (Some("frozen".into()), Vec::new());
        files.push(file);
    }
    let messages = files.into_iter().chain(own).flat_map(|file| &mut file.message_type);
    for field in messages
        .flat_map(|it| &mut it.field)
        .filter(|it| names.iter().any(|name| name == it.type_name()))
    {
        field.type_name = Some(field.type_name().replace("raftlog.v1", "frozen"));
    }
    generator()
        .bytes(".")
        .btree_map(".")
        .extern_path(".frozen", "crate::v1")
        .type_attribute(".", "#[non_exhaustive]")
        .generate_default_stubs(true)
        .out_dir(extensible_dir)
        .compile_fds(extensible)?;
    Ok(())
}

fn generator() -> tonic_prost_build::Builder {
    let only_with_grpc = r#"#[cfg(feature = "grpc")]"#;
    tonic_prost_build::configure()
        .client_mod_attribute(".", only_with_grpc)
        .server_mod_attribute(".", only_with_grpc)
}
