//! The file that says whose data directory this is.
//!
//! It is the first file that any release reads, and every release refuses a file whose format
//! version it does not know. So that number serves as the *marker* of `version.rs`, which keeps an
//! older binary out of a directory that may hold newer entries.

use std::sync::Arc;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use prost::Message;
use raftlog_core::{DataDir, Error, Format};

use crate::blocking::blocking;
use crate::types::pb::stored::Identity;
use crate::types::version::{SharedVersion, Version};

const NAME: &str = "identity";

fn format(marker: Version) -> Format {
    Format { magic: *b"RLOGNODE", version: marker.number() }
}

/// The directory's identity and marker. Blocks.
pub fn load(folder: &DataDir) -> Result<Option<(Identity, Version)>> {
    let mut marker = Version::MAX;
    let payload = match folder.load(NAME, format(marker)) {
        Err(Error::UnknownVersion { found, .. }) if found < marker.number() => {
            marker = Version::from_field(found);
            folder.load(NAME, format(marker))?
        }
        loaded => loaded?,
    };
    let identity = payload.map(Identity::decode).transpose()?;
    Ok(identity.map(|identity| (identity, marker)))
}

fn store(folder: &DataDir, identity: &Identity, marker: Version) -> raftlog_core::Result<()> {
    folder.store(NAME, format(marker), &identity.encode_to_vec())
}

/// Makes the directory's next start found a cluster of one on the log that it holds. Blocks.
pub fn mark_for_refounding(
    folder: &DataDir,
    name: &str,
    former_cluster_id: String,
    marker: Version,
) -> Result<()> {
    let identity = Identity {
        name: name.to_owned(),
        node_id: rand::random(),
        former_cluster_id: Some(former_cluster_id),
        ..Identity::default()
    };
    Ok(store(folder, &identity, marker)?)
}

/// Makes it a node that has never voted or acknowledged anything.
pub fn renew(identity: &mut Identity) {
    identity.node_id = rand::random();
    identity.has_been_voter = false;
}

/// The file of a running node. All its writers go through here, so none can lower the marker.
pub struct IdentityFile {
    folder: DataDir,
    /// Held while the file is replaced.
    stored: Mutex<Identity>,
    marker: SharedVersion,
}

impl IdentityFile {
    /// Reads the directory's identity, or gives an unused directory a new one. Blocks.
    pub fn establish(folder: &DataDir, name: &str) -> Result<Arc<Self>> {
        let path = folder.path(NAME);
        let path = path.display();
        let (mut identity, marker) = match load(folder)? {
            Some(loaded) => loaded,
            None if folder.list()?.iter().any(|name| name == "commitlog") => bail!(
                "{path} is missing, though the folder has a log: is --data-dir right, and did any \
                 restore finish?"
            ),
            None => {
                let name = name.to_owned();
                let identity = Identity { name, node_id: rand::random(), ..Identity::default() };
                store(folder, &identity, Version::FIRST)?;
                (identity, Version::FIRST)
            }
        };
        // A restored directory takes the name of the first node that is started on it.
        if identity.name.is_empty() {
            name.clone_into(&mut identity.name);
        } else if identity.name != name {
            let owner = identity.name;
            bail!(
                "{path} says that this folder is {owner}'s, not {name}'s: fix --name or --data-dir"
            );
        }
        let file = Self {
            folder: folder.clone(),
            stored: Mutex::new(identity),
            marker: SharedVersion::default(),
        };
        file.marker.raise_to(marker);
        Ok(Arc::new(file))
    }

    /// Blocks while the file is being replaced.
    pub fn get(&self) -> Identity {
        self.stored.lock().clone()
    }

    pub fn marker(&self) -> Version {
        self.marker.get()
    }

    /// Stores `identity`, with a marker no lower than the version that its cluster began at. Blocks.
    pub fn store(&self, identity: Identity) -> raftlog_core::Result<()> {
        let mut stored = self.stored.lock();
        let founded_at = identity.founding.as_ref().map_or(0, |founding| founding.version);
        let marker = self.marker().max(Version::from_field(founded_at));
        store(&self.folder, &identity, marker)?;
        self.marker.raise_to(marker);
        *stored = identity;
        Ok(())
    }

    /// Returns once no binary that is older than `version` can open this directory.
    pub async fn raise_marker(self: &Arc<Self>, version: Version) -> raftlog_core::Result<()> {
        if version <= self.marker() {
            return Ok(());
        }
        let file = self.clone();
        blocking(move || {
            if version > Version::MAX {
                let (found, known) = (version.number(), Version::MAX.number());
                return Err(Error::UnknownVersion { path: file.folder.path(""), found, known });
            }
            let stored = file.stored.lock();
            store(&file.folder, &stored, version.max(file.marker()))?;
            file.marker.raise_to(version);
            Ok(())
        })
        .await
    }

    /// Fails if the file has been deleted. Blocks.
    pub fn require(&self) -> raftlog_core::Result<()> {
        self.folder.require(NAME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_marker_outlives_later_writes_and_shuts_out_version_1() {
        let folder = DataDir::in_memory();
        let file = IdentityFile::establish(&folder, "n1").unwrap();
        let read_before = file.get();
        assert!(folder.load(NAME, format(Version::FIRST)).is_ok());

        file.raise_marker(Version::MAX).await.unwrap();
        file.store(read_before.clone()).unwrap();
        assert_eq!(load(&folder).unwrap(), Some((read_before, Version::MAX)));
        let refusal = folder.load(NAME, format(Version::FIRST));
        assert!(matches!(refusal, Err(Error::UnknownVersion { found: 2, .. })));
    }
}
