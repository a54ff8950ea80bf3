//! Reads the workspace's source files, without their tests and comments.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Source {
    /// From the root of the workspace, such as `node/crates/shard/src/raft/mod.rs`.
    pub path: String,
    pub code: String,
}

impl Source {
    pub fn new(path: &str, text: &str) -> Self {
        let before_tests = text.lines().take_while(|line| *line != "mod tests {");
        let lines = before_tests.map(|line| line.split_once("//").map_or(line, |(code, _)| code));
        Self { path: path.to_owned(), code: Vec::from_iter(lines).join("\n") }
    }
}

pub fn workspace_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

/// Every file below `directory` that is in a `src` folder and is not a test.
pub fn sources_in(directory: &str) -> Vec<Source> {
    let mut sources = rust_files_in(directory);
    sources.retain(|source| source.path.contains("/src/"));
    sources
}

/// Every Rust file below `directory` that is not a test.
pub fn rust_files_in(directory: &str) -> Vec<Source> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(workspace_root().join(directory)).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        let path = format!("{directory}/{name}");
        if name.starts_with("test") {
            continue;
        } else if entry.file_type().unwrap().is_dir() {
            sources.extend(rust_files_in(&path));
        } else if name.ends_with(".rs") {
            sources.push(Source::new(&path, &fs::read_to_string(entry.path()).unwrap()));
        }
    }
    sources
}
