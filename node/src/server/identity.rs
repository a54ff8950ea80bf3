//! The file that says whose data folder this is.

use anyhow::{Result, bail};
use prost::Message;
use raftlog_core::{Folder, Format};

use crate::pb::stored::Identity;

pub const NAME: &str = "identity";
const FORMAT: Format = Format { magic: *b"RLOGNODE", version: 1 };

/// Blocks.
pub fn load(folder: &Folder) -> Result<Option<Identity>> {
    Ok(folder.load(NAME, FORMAT)?.map(Identity::decode).transpose()?)
}

/// Reads the folder's identity, or gives an unused folder a new one. Blocks.
pub fn establish(folder: &Folder, name: &str) -> Result<Identity> {
    let path = folder.path(NAME);
    if let Some(identity) = load(folder)? {
        // A restored folder takes the name of the first node that is started on it.
        if identity.name.is_empty() {
            return Ok(Identity { name: name.to_owned(), ..identity });
        } else if identity.name != name {
            let (path, owner) = (path.display(), identity.name);
            bail!(
                "{path} says that this folder is {owner}'s, not {name}'s: fix --name or --data-dir"
            );
        }
        return Ok(identity);
    }
    if folder.list()?.iter().any(|name| name == "commitlog") {
        bail!(
            "{} is missing, though the folder has a log: is --data-dir right, and did any restore finish?",
            path.display()
        );
    }
    let identity =
        Identity { name: name.to_owned(), node_id: rand::random(), ..Identity::default() };
    store(folder, &identity)?;
    Ok(identity)
}

/// Blocks.
pub fn store(folder: &Folder, identity: &Identity) -> raftlog_core::Result<()> {
    folder.store(NAME, FORMAT, &identity.encode_to_vec())
}

/// Makes the folder's next start found a cluster of one on the log that it holds. Blocks.
pub fn mark_for_refounding(folder: &Folder, name: &str, former_cluster_id: String) -> Result<()> {
    let (name, former_cluster_id) = (name.to_owned(), Some(former_cluster_id));
    let identity =
        Identity { name, node_id: rand::random(), former_cluster_id, ..Identity::default() };
    Ok(store(folder, &identity)?)
}

/// Makes it a node that has never voted or acknowledged anything.
pub fn renew(identity: &mut Identity) {
    (identity.node_id, identity.has_been_voter) = (rand::random(), false);
}
