//! The API only grows: no field, enum value or call of the last release is removed, renumbered or retyped.
//!
//! `tests/released` has that release's files, without their comments.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use protox::prost_reflect::DescriptorPool;

/// A line for each thing that a client may rely on.
fn promises(folder: &str) -> BTreeSet<String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let files = fs::read_dir(root.join("raftlog/v1")).unwrap().map(|entry| entry.unwrap().path());
    let descriptors = protox::compile(files, [&root]).unwrap();
    let pool = DescriptorPool::from_file_descriptor_set(descriptors).unwrap();

    let mut promises = BTreeSet::new();
    for message in pool.all_messages() {
        promises.extend(message.fields().map(|field| {
            let oneof = field.containing_oneof().map(|oneof| oneof.name().to_owned());
            let shape = (field.cardinality(), field.kind(), oneof);
            format!("{} = {} {shape:?}", field.full_name(), field.number())
        }));
    }
    for values in pool.all_enums() {
        promises.extend(
            values.values().map(|value| format!("{} = {}", value.full_name(), value.number())),
        );
    }
    for service in pool.services() {
        promises.extend(service.methods().map(|call| {
            let request = (call.input().full_name().to_owned(), call.is_client_streaming());
            let response = (call.output().full_name().to_owned(), call.is_server_streaming());
            format!("{} {request:?} {response:?}", call.full_name())
        }));
    }
    promises
}

#[test]
fn all_of_the_last_release_is_still_there() {
    let released = promises("tests/released");
    assert!(released.iter().any(|promise| promise.starts_with("raftlog.v1.Record.value = 1 ")));
    let present = promises(".");
    let broken = Vec::from_iter(released.difference(&present));
    assert!(broken.is_empty(), "{broken:#?}");
}
