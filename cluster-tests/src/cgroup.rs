//! A limit on one node's memory, which the kernel enforces by killing it. It needs root.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Node;

/// Declare the limit before the cluster, since a cgroup can be removed only once its processes
/// are dead.
pub struct MemoryLimit(PathBuf);

impl MemoryLimit {
    pub fn of_mib(limit: u64) -> Self {
        let version_1 = Path::new("/sys/fs/cgroup/memory");
        let (root, setting) = if version_1.exists() {
            (version_1, "memory.limit_in_bytes")
        } else {
            (Path::new("/sys/fs/cgroup"), "memory.max")
        };
        let group = Self(root.join(format!("raftlog-test-{:x}", rand::random::<u64>())));
        fs::create_dir(&group.0).unwrap();
        fs::write(group.0.join(setting), (limit << 20).to_string()).unwrap();
        group
    }

    /// Limits a node that has just been started. What the node has allocated by then does not
    /// count.
    pub fn apply_to(&self, node: &mut Node) {
        fs::write(self.0.join("cgroup.procs"), node.process().id().to_string()).unwrap();
    }
}

impl Drop for MemoryLimit {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).unwrap();
    }
}
