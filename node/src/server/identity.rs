//! The file that says whose data folder this is.

use anyhow::{Result, bail};
use prost::Message;
use raftlog_core::{Folder, Format};

use crate::pb::stored::Identity;

const NAME: &str = "identity";
const FORMAT: Format = Format { magic: *b"RLOGNODE", version: 1 };

/// Blocks.
pub fn load(folder: &Folder) -> Result<Option<Identity>> {
    Ok(folder.load(NAME, FORMAT)?.map(Identity::decode).transpose()?)
}

/// Reads the folder's identity, or gives an unused folder a new one. Blocks.
pub fn establish(folder: &Folder, name: &str) -> Result<Identity> {
    let path = folder.path(NAME);
    if let Some(identity) = load(folder)? {
        if identity.name != name {
            let (path, owner) = (path.display(), identity.name);
            bail!(
                "{path} says that this folder is {owner}'s, not {name}'s: fix --name or --data-dir"
            );
        }
        return Ok(identity);
    }
    if folder.list()?.iter().any(|name| name == "commitlog") {
        bail!("{} is missing, though the folder has a log: is --data-dir right?", path.display());
    }
    let identity =
        Identity { name: name.to_owned(), node_id: rand::random(), ..Identity::default() };
    store(folder, &identity)?;
    Ok(identity)
}

/// Blocks.
pub fn store(folder: &Folder, identity: &Identity) -> Result<()> {
    Ok(folder.store(NAME, FORMAT, &identity.encode_to_vec())?)
}
