//! Keeps the certificates and tokens in force the same as their files.
//!
//! The files are read by path at every check, so it does not matter how they were replaced: in place,
//! by a rename, or by swapping a link, as the kubelet does.
//!
//! - The certificates and the tokens are two *parts*. A mistake in one never holds back the other.
//! - A part is replaced whole or not at all. So a new certificate waits for its key, and a file that
//!   is broken or missing leaves the old part in force. The node says so until the file is fixed.
//! - Half a file can be valid, and would revoke tokens or drop their limits. So a change counts only
//!   once the files have been left alone for a while.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use twox_hash::XxHash3_128;

use crate::auth::Security;
use crate::auth::tls::Tls;
use crate::auth::tokens::Tokens;
use crate::config::Secrets;
use crate::env::Instant;

/// How long files must be left alone before they are loaded.
const SETTLING_TIME: Duration = Duration::from_millis(1500);
/// The same for a file whose writer may have stalled. Files that never settle, or that could not be
/// loaded, are also tried at this interval: a certificate can become valid without changing.
const LONG_SETTLING_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Part {
    Certificates,
    Tokens,
}

impl Part {
    fn name(self) -> &'static str {
        match self {
            Self::Certificates => "certificates",
            Self::Tokens => "tokens",
        }
    }

    fn paths(self, secrets: &Secrets) -> Vec<PathBuf> {
        let Secrets { ca, cert, key, peer_cert, peer_key, tokens } = secrets;
        let paths = match self {
            Self::Certificates => &[ca, cert, key, peer_cert, peer_key][..],
            Self::Tokens => &[tokens],
        };
        paths.iter().filter_map(|path| (*path).clone()).collect()
    }
}

/// What a file held at one check.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileVersion {
    inode: u64,
    bytes: usize,
    hash: u128,
}

/// One version for each of a part's files. `None` is a file that cannot be read.
type Versions = Vec<Option<FileVersion>>;

impl FileVersion {
    /// Loading the file reports why it cannot be read. A pipe is left alone, since reading empties it.
    fn read(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let content = std::fs::read(path).ok()?;
        let hash = XxHash3_128::oneshot(&content);
        Some(Self { inode: metadata.ino(), bytes: content.len(), hash })
    }

    fn may_be_half_written(&self, in_force: Option<&Self>) -> bool {
        self.bytes == 0
            || in_force.is_some_and(|old| old.inode == self.inode && self.bytes < old.bytes)
    }
}

/// Decides when a part's files are to be loaded.
struct Changes {
    in_force: Versions,
    /// What the latest check found.
    seen: Versions,
    seen_since: Instant,
    /// The time of the first change that is not loaded, or of the last attempt to load that change.
    waiting_since: Option<Instant>,
    has_tried_seen: bool,
}

impl Changes {
    fn after_loading(versions: Versions, now: Instant) -> Self {
        Self {
            in_force: versions.clone(),
            seen: versions,
            seen_since: now,
            waiting_since: None,
            has_tried_seen: true,
        }
    }

    fn note_failure(&mut self, versions: Versions, now: Instant) {
        self.note(versions, now);
        self.waiting_since = Some(now);
        self.has_tried_seen = true;
    }

    fn note(&mut self, versions: Versions, now: Instant) {
        if versions != self.seen {
            self.seen = versions;
            self.seen_since = now;
            self.waiting_since.get_or_insert(now);
            self.has_tried_seen = false;
        }
    }

    fn is_due(&self, now: Instant) -> bool {
        let Some(waiting_since) = self.waiting_since else { return false };
        let may_be_half_written = self.seen.iter().zip(&self.in_force).any(|(seen, in_force)| {
            seen.is_some_and(|seen| seen.may_be_half_written(in_force.as_ref()))
        });
        let quiet = now - self.seen_since;
        if may_be_half_written && quiet < LONG_SETTLING_TIME {
            return false;
        }
        (!self.has_tried_seen && quiet >= SETTLING_TIME)
            || now - waiting_since >= LONG_SETTLING_TIME
    }
}

struct WatchedPart {
    part: Part,
    secrets: Secrets,
    changes: Changes,
    /// Why its files could not be loaded, the last time that was tried.
    problem: Option<String>,
}

impl WatchedPart {
    fn start(part: Part, secrets: &Secrets, security: &Security) -> Result<Self> {
        let changes = Changes::after_loading(Versions::new(), Instant::now());
        let mut watched = Self { part, secrets: secrets.clone(), changes, problem: None };
        watched.load(watched.versions(), security)?;
        Ok(watched)
    }

    fn versions(&self) -> Versions {
        self.part.paths(&self.secrets).iter().map(|path| FileVersion::read(path)).collect()
    }

    /// The `versions` were read before this call, so a later change is noticed at the next check.
    fn load(&mut self, versions: Versions, security: &Security) -> Result<()> {
        let loaded = match self.part {
            Part::Certificates => {
                Tls::load(&self.secrets).map(|tls| *security.tls.write() = tls.map(Arc::new))
            }
            Part::Tokens => {
                let tokens = self.secrets.tokens.as_deref().map(Tokens::load).transpose();
                tokens.map(|tokens| drop(security.tokens.send_replace(tokens)))
            }
        };
        match loaded {
            Ok(()) => self.changes = Changes::after_loading(versions, Instant::now()),
            Err(_) => self.changes.note_failure(versions, Instant::now()),
        }
        self.problem = loaded.as_ref().err().map(|error| format!("{error:#}"));
        loaded
    }

    fn load_if_changed(&mut self, security: &Security) {
        let versions = self.versions();
        self.changes.note(versions.clone(), Instant::now());
        if !self.changes.is_due(Instant::now()) {
            return;
        }
        let known_problem = self.problem.clone();
        match self.load(versions, security) {
            Ok(()) => tracing::info!("loaded the changed {}", self.part.name()),
            Err(_) if self.problem == known_problem => {}
            Err(error) => tracing::error!("keeping the old {}: {error:#}", self.part.name()),
        }
    }

    /// The ports were bound on the strength of the protection that the node started with, so no
    /// protection can be turned off.
    fn load_from(&mut self, secrets: &Secrets, security: &Security) -> Result<()> {
        let was_on = !self.part.paths(&self.secrets).is_empty();
        let is_on = !self.part.paths(secrets).is_empty();
        match self.part {
            Part::Certificates => ensure!(is_on == was_on, "turning TLS on or off takes a restart"),
            Part::Tokens => ensure!(is_on || !was_on, "turning tokens off takes a restart"),
        }
        self.secrets = secrets.clone();
        self.load(self.versions(), security)
    }
}

/// Loads a node's [`Security`], and keeps it current. All that reads files blocks.
pub struct Reloader {
    security: Arc<Security>,
    parts: [WatchedPart; 2],
}

impl Reloader {
    /// How often to call [`Reloader::load_changes`].
    pub const INTERVAL: Duration = Duration::from_secs(1);

    pub fn start(secrets: &Secrets) -> Result<Self> {
        let security = Arc::<Security>::default();
        let tokens = WatchedPart::start(Part::Tokens, secrets, &security)?;
        let certificates = WatchedPart::start(Part::Certificates, secrets, &security)?;
        Ok(Self { security, parts: [tokens, certificates] })
    }

    pub fn security(&self) -> &Arc<Security> {
        &self.security
    }

    /// Loads each part whose files have changed and settled.
    pub fn load_changes(&mut self) {
        self.parts.iter_mut().for_each(|watched| watched.load_if_changed(&self.security));
        self.publish_problems();
    }

    /// Loads both parts at once, from `secrets` or else from the same paths as before. Returns whether
    /// both were loaded.
    pub fn load_now(&mut self, secrets: Option<&Secrets>) -> bool {
        let mut has_loaded_all = true;
        for watched in &mut self.parts {
            let secrets = secrets.unwrap_or(&watched.secrets).clone();
            if let Err(error) = watched.load_from(&secrets, &self.security) {
                tracing::error!("keeping the old {}: {error:#}", watched.part.name());
                has_loaded_all = false;
            }
        }
        self.publish_problems();
        has_loaded_all
    }

    fn publish_problems(&self) {
        let is_outdated = self.parts.iter().any(|watched| watched.problem.is_some());
        self.security.is_outdated.store(is_outdated, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(inode: u64, bytes: usize) -> Versions {
        vec![Some(FileVersion { inode, bytes, hash: bytes as u128 })]
    }

    /// The first second in which a file of 100 bytes is due to be loaded again. `seen` gives what the
    /// check in each second finds.
    fn first_due(seen: impl Fn(u64) -> Versions) -> Option<u64> {
        let start = Instant::now();
        let mut changes = Changes::after_loading(file(1, 100), start);
        (0..60).find(|&second| {
            let now = start + Duration::from_secs(second);
            changes.note(seen(second), now);
            changes.is_due(now)
        })
    }

    #[test]
    fn an_unchanged_file_is_not_loaded_again() {
        assert_eq!(first_due(|_| file(1, 100)), None);
    }

    #[test]
    fn a_change_is_loaded_once_it_has_settled() {
        assert_eq!(first_due(|_| file(2, 50)), Some(2));
        assert_eq!(first_due(|_| file(1, 150)), Some(2));
        assert_eq!(first_due(|_| vec![None]), Some(2));
    }

    #[test]
    fn a_writer_that_stalls_halfway_is_waited_for() {
        assert_eq!(first_due(|second| file(1, if second < 8 { 50 } else { 120 })), Some(10));
        assert_eq!(first_due(|_| file(1, 50)), Some(10));
        assert_eq!(first_due(|_| file(2, 0)), Some(10));
    }

    #[test]
    fn a_file_that_is_replaced_without_pause_is_loaded_all_the_same() {
        assert_eq!(first_due(|second| file(2 + second, 100)), Some(10));
    }

    #[test]
    fn files_that_failed_to_load_are_tried_again_unchanged() {
        let start = Instant::now();
        let mut changes = Changes::after_loading(file(1, 100), start);
        changes.note_failure(file(2, 100), start);
        let is_due = |second| changes.is_due(start + Duration::from_secs(second));
        assert_eq!([9, 10].map(is_due), [false, true]);
    }
}
