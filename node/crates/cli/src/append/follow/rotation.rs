//! Finds a log's files: the live file, which has the log's name, and the rotated files.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use twox_hash::XxHash3_64;

use crate::append::follow::names::{NameKind, Relation, is_packed, relation, unpacked_name};
use crate::append::input::cannot_open;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Nanoseconds since the Unix epoch, by the clock that stamps the log's files.
pub type FileTime = u64;

pub fn file_time(time: SystemTime) -> FileTime {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as FileTime)
}

/// Tells a file from others, whatever its name: a hash of the inode and the time of birth. The time is in
/// it because an inode is used again. The device's number is not, because a reboot may change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity(pub u32);

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        let born = metadata.created().map_or(0, file_time);
        Self(XxHash3_64::oneshot_with_seed(born, &metadata.ino().to_le_bytes()) as u32)
    }
}

/// `None` if there is no such file.
pub fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// A file as a listing found it.
#[derive(Clone)]
pub struct ListedFile {
    pub path: PathBuf,
    pub relation: Relation,
    pub identity: Identity,
    pub length: u64,
    pub modified: FileTime,
    /// Not every file system keeps the time of birth.
    pub born: Option<FileTime>,
}

/// The file that had a name in a listing has it no longer.
#[derive(Debug, thiserror::Error)]
#[error("the log is being rotated")]
pub struct Renamed;

impl ListedFile {
    fn new(path: PathBuf, relation: Relation, metadata: &Metadata) -> io::Result<Self> {
        Ok(Self {
            path,
            relation,
            identity: Identity::of(metadata),
            length: metadata.len(),
            modified: file_time(metadata.modified()?),
            born: metadata.created().ok().map(file_time),
        })
    }

    pub fn is_packed(&self) -> bool {
        is_packed(&self.path)
    }

    /// True where the file system cannot tell.
    pub fn is_born_after(&self, time: Option<FileTime>) -> bool {
        self.born.zip(time).is_none_or(|(born, time)| born > time)
    }

    /// Fails with [`Renamed`] if its name has gone to another file, or to none. Blocks.
    pub fn open(&self) -> Result<LogFile> {
        let file = if_found(File::open(&self.path)).with_context(|| cannot_open(&self.path))?;
        match file {
            Some(file) if Identity::of(&file.metadata()?) == self.identity => {
                Ok(LogFile { listed: self.clone(), file: Arc::new(file) })
            }
            _ => Err(Renamed.into()),
        }
    }
}

/// An open file, which stays the same whatever becomes of its name.
#[derive(Clone)]
pub struct LogFile {
    pub listed: ListedFile,
    pub file: Arc<File>,
}

impl LogFile {
    /// Where the content begins. A writer without `O_APPEND` keeps its position when its file is
    /// emptied, which leaves a hole as long as all that it has ever written. The last two bytes of the
    /// hole are kept, so that the reader of the text recognises the hole. Blocks.
    pub fn start(&self) -> io::Result<u64> {
        match rustix::fs::seek(&*self.file, rustix::fs::SeekFrom::Data(0)) {
            Err(rustix::io::Errno::NXIO) => (&*self.file).seek(SeekFrom::Start(0)),
            data => Ok(data?.saturating_sub(2)),
        }
    }
}

/// One log that is followed.
#[derive(Clone)]
pub struct Log {
    pub path: PathBuf,
    /// The other logs that the same command follows, however their names look.
    pub others: Arc<[PathBuf]>,
}

impl Log {
    /// The log's path, and then each path that a symbolic link leads on to. The last may not exist. Blocks.
    fn names(&self) -> Vec<PathBuf> {
        let target = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
        std::iter::successors(Some(self.path.clone()), target).take(MAX_LINKS).collect()
    }

    /// The file that has the log's name now. Blocks.
    pub fn live(&self) -> io::Result<Option<ListedFile>> {
        let metadata = if_found(self.path.metadata())?;
        metadata
            .map(|metadata| ListedFile::new(self.path.clone(), Relation::Live, &metadata))
            .transpose()
    }

    /// When a file was last added to, removed from or renamed in a folder of the log. Blocks.
    pub fn folders_modified(&self) -> io::Result<Option<SystemTime>> {
        let mut latest = None;
        for name in self.names() {
            let metadata = if_found(folder_of(&name).metadata())?;
            latest = latest.max(metadata.map(|metadata| metadata.modified()).transpose()?);
        }
        Ok(latest)
    }

    /// Whether `path` belongs to another followed log, as `app-2.log.1` belongs to `app-2.log` rather than
    /// to `app.log`.
    fn is_named_after_another(&self, own: &Path, path: &Path) -> bool {
        let shared = |log: &Path| {
            let pairs = std::iter::zip(unpacked_name(log), unpacked_name(path));
            pairs.take_while(|(of_log, of_path)| of_log == of_path).count()
        };
        let is_closer = |other: &PathBuf| {
            relation(other, path, NameKind::Given) != Relation::None && shared(other) > shared(own)
        };
        self.others.iter().any(is_closer)
    }

    /// The files beside the log that are named after it, or that have a `known` identity. The oldest
    /// is first, and `live` is not among them. Blocks.
    pub fn rotated(&self, live: Option<Identity>, known: &[Identity]) -> Result<Vec<ListedFile>> {
        let mut seen = BTreeSet::from_iter(live);
        for other in self.others.iter() {
            seen.extend(if_found(other.metadata())?.map(|metadata| Identity::of(&metadata)));
        }
        let mut found = Vec::new();
        for (links, name) in self.names().iter().enumerate() {
            let kind = if links == 0 { NameKind::Given } else { NameKind::LinkTarget };
            let folder = folder_of(name);
            let entries = if_found(folder.read_dir()).with_context(|| cannot_open(folder))?;
            for entry in entries.into_iter().flatten() {
                let path = name.with_file_name(entry?.file_name());
                let mut relation = relation(name, &path, kind);
                if relation != Relation::None && self.is_named_after_another(name, &path) {
                    relation = Relation::None;
                }
                // While a file is being packed, its source is still there.
                if (relation == Relation::None && known.is_empty())
                    || (is_packed(&path) && path.with_extension("").try_exists()?)
                {
                    continue;
                }
                let metadata =
                    if_found(path.symlink_metadata()).with_context(|| cannot_open(&path))?;
                if let Some(metadata) = metadata.filter(Metadata::is_file) {
                    found.push(ListedFile::new(path, relation, &metadata)?);
                }
            }
        }
        // A file that two of the log's names lead to goes by the closer relation.
        found.sort_by_key(|file| file.relation);
        found.retain(|file| {
            (file.relation != Relation::None || known.contains(&file.identity))
                && seen.insert(file.identity)
        });
        let age = |file: &ListedFile| (file.modified, file.relation.rank());
        found.sort_by(|one, other| {
            age(one).cmp(&age(other)).then_with(|| one.path.cmp(&other.path))
        });
        Ok(found)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
