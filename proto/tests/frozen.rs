//! The released messages and services are frozen: programs build the former by their fields and
//! implement the latter, so even a new field or call would break them.
//!
//! `tests/released` has the files as they were released. Only their comments may differ.

use std::path::Path;

#[test]
fn released_definitions_are_unchanged() {
    for name in ["raftlog/v1/log.proto", "raftlog/v1/admin.proto"] {
        let [released, present] = ["tests/released", "."].map(|root| {
            let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(root);
            let mut files = protox::compile([name], [root]).unwrap().file;
            files.iter_mut().for_each(|file| file.source_code_info = None);
            files
        });
        assert!(released == present, "{name} has changed: put what is new in a file of its own");
    }
}
