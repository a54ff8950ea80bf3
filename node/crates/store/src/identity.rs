//! The file that says whose data directory this is.
//!
//! It is the first file that any release reads, and every release refuses a file whose format
//! version it does not know. So that number serves as the *marker* of [`raftlog_state::version`],
//! which keeps an older binary out of a directory that may hold newer entries.

use std::sync::Arc;

use anyhow::{Result, bail};
use prost::Message;
use raftlog_core::{DataDir, Error, Format, IoMutex};
use raftlog_runtime::env::Env;
use raftlog_state::stored::Identity;
use raftlog_state::version::{SharedVersion, Version};

const NAME: &str = "identity";

fn format(marker: Version) -> Format {
    Format { magic: *b"RLOGNODE", version: marker.number() }
}

/// The directory's identity and marker. Blocks.
pub fn load(dir: &DataDir) -> Result<Option<(Identity, Version)>> {
    let mut marker = Version::MAX;
    let payload = match dir.load(NAME, format(marker)) {
        Err(Error::UnknownVersion { found, .. }) if found < marker.number() => {
            marker = Version::from_field(found);
            dir.load(NAME, format(marker))?
        }
        loaded => loaded?,
    };
    let identity = payload.map(Identity::decode).transpose()?;
    Ok(identity.map(|identity| (identity, marker)))
}

fn store(dir: &DataDir, identity: &Identity, marker: Version) -> raftlog_core::Result<()> {
    dir.store(NAME, format(marker), &identity.encode_to_vec())
}

/// Makes the directory's next start found a cluster of one on the log that it holds. Blocks.
pub fn mark_for_new_cluster(
    env: &Env,
    dir: &DataDir,
    name: &str,
    former_cluster_id: String,
    marker: Version,
) -> Result<()> {
    let identity = Identity {
        name: name.to_owned(),
        node_id: env.random(),
        former_cluster_id: Some(former_cluster_id),
        ..Identity::default()
    };
    Ok(store(dir, &identity, marker)?)
}

/// The file of a running node. All its writers go through here, so none can lower the marker.
pub struct IdentityFile {
    dir: DataDir,
    /// Held while the file is replaced.
    stored: IoMutex<Identity>,
    marker: SharedVersion,
}

impl IdentityFile {
    /// Reads the directory's identity, or gives an unused directory a new one. Blocks.
    pub fn establish(env: &Env, dir: &DataDir, name: &str) -> Result<Arc<Self>> {
        let path = dir.path(NAME);
        let path = path.display();
        let (mut identity, marker) = match load(dir)? {
            Some(loaded) => loaded,
            None if dir.list()?.iter().any(|name| name == "commitlog") => bail!(
                "{path} is missing, though the folder has a log: is --data-dir right, and did any \
                 restore finish?"
            ),
            None => {
                let name = name.to_owned();
                let identity = Identity { name, node_id: env.random(), ..Identity::default() };
                store(dir, &identity, Version::FIRST)?;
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
            dir: dir.clone(),
            stored: IoMutex::new(identity),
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

    /// Changes the file, and raises the marker to the version that its cluster began at. Blocks.
    pub fn update(&self, change: impl FnOnce(&mut Identity)) -> raftlog_core::Result<()> {
        let mut stored = self.stored.lock();
        let mut identity = stored.clone();
        change(&mut identity);
        let founded_at = identity.bootstrap.as_ref().map_or(0, |record| record.version);
        let marker = self.marker().max(Version::from_field(founded_at));
        store(&self.dir, &identity, marker)?;
        self.marker.raise_to(marker);
        *stored = identity;
        Ok(())
    }

    /// Takes a new node id, which has never voted or acknowledged anything. Blocks.
    pub fn renew(&self, env: &Env) -> raftlog_core::Result<()> {
        self.update(|identity| {
            identity.node_id = env.random();
            identity.has_been_voter = false;
        })
    }

    /// Keeps every binary that is older than `version` out of this directory. Blocks.
    pub(crate) fn raise_marker(&self, version: Version) -> raftlog_core::Result<()> {
        if version > Version::MAX {
            return Err(Error::UnknownVersion {
                path: self.dir.path(""),
                found: version.number(),
                known: Version::MAX.number(),
            });
        }
        let stored = self.stored.lock();
        store(&self.dir, &stored, version.max(self.marker()))?;
        self.marker.raise_to(version);
        Ok(())
    }

    /// Fails if the file has been deleted. Blocks.
    pub fn require(&self) -> raftlog_core::Result<()> {
        self.dir.require(NAME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn established() -> (DataDir, Arc<IdentityFile>) {
        let dir = DataDir::in_memory();
        let file = IdentityFile::establish(&Env::os(), &dir, "n1").unwrap();
        (dir, file)
    }

    #[tokio::test]
    async fn the_marker_outlives_later_writes() {
        let (dir, file) = established();
        let read_before = file.get();
        file.raise_marker(Version::MAX).unwrap();
        file.update(|identity| *identity = read_before.clone()).unwrap();
        assert_eq!(load(&dir).unwrap(), Some((read_before, Version::MAX)));
    }

    #[tokio::test]
    async fn a_raised_marker_shuts_out_version_1() {
        let (dir, file) = established();
        assert!(dir.load(NAME, format(Version::FIRST)).is_ok());
        file.raise_marker(Version::MAX).unwrap();
        let refusal = dir.load(NAME, format(Version::FIRST));
        assert!(matches!(refusal, Err(Error::UnknownVersion { found: 3, .. })));
    }
}
