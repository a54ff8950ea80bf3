//! Keeps only the files that were mapped most recently mapped, so that mappings and page tables do
//! not grow with the log.
//!
//! Any other file is mapped again, by its name, when it is next read. A reader may outlive a name,
//! as a backup does when retention passes it. So a file that is still wanted is mapped for good
//! just before it loses its name.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{fs, io};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::Mapping;
use super::mapping::ReadMapping;
use crate::error::if_present;

const MAX_MAPPINGS: usize = 256;
/// The page tables for so much take 2 MiB.
const MAX_MAPPED_BYTES: usize = 1 << 30;
/// Enough for several readers at once, however large the segments are.
const MIN_MAPPINGS: usize = 24;

#[derive(Default)]
pub(super) struct MappedFiles {
    by_path: Mutex<HashMap<PathBuf, Vec<Weak<MappedFile>>>>,
    /// Oldest first.
    recent: Mutex<VecDeque<Arc<ReadMapping>>>,
}

struct MappedFile {
    files: Arc<MappedFiles>,
    inode: u64,
    length: usize,
    place: Mutex<Place>,
}

struct Place {
    path: PathBuf,
    mapping: Weak<ReadMapping>,
    /// Set once the path no longer leads to the file.
    pinned: Option<Arc<ReadMapping>>,
}

impl MappedFiles {
    /// `path` is the name that `file` has now.
    pub(super) fn map(
        self: &Arc<Self>,
        file: &fs::File,
        path: &Path,
    ) -> io::Result<Arc<dyn Mapping>> {
        let inode = file.metadata()?.ino();
        let mapping = Arc::new(ReadMapping::new(file)?);
        let place =
            Place { path: path.to_owned(), mapping: Arc::downgrade(&mapping), pinned: None };
        let mapped = Arc::new(MappedFile {
            files: self.clone(),
            inode,
            length: mapping.len(),
            place: place.into(),
        });
        self.by_path.lock().entry(path.to_owned()).or_default().push(Arc::downgrade(&mapped));
        // Looked up only now, so that a deletion in between is seen either here or by `replacing`.
        if if_present(fs::metadata(path))?.is_some_and(|named| named.ino() == inode) {
            self.keep(mapping);
        } else {
            mapped.place.lock().pinned = Some(mapping);
        }
        Ok(mapped)
    }

    pub(super) fn remove(&self, path: &Path) -> io::Result<()> {
        self.replacing(path, || fs::remove_file(path))
    }

    pub(super) fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let moving = self.at(from);
        // While these are held, no reader goes by the name.
        let _mappings: Vec<_> = moving.iter().map(|file| file.mapping()).collect();
        self.replacing(to, || fs::rename(from, to))?;
        for file in &moving {
            to.clone_into(&mut file.place.lock().path);
        }
        let mut by_path = self.by_path.lock();
        if let Some(moved) = by_path.remove(from) {
            by_path.entry(to.to_owned()).or_default().extend(moved);
        }
        drop(by_path);
        Ok(())
    }

    /// Runs `change`, which takes `path` away from the file that has it.
    fn replacing(&self, path: &Path, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        for file in self.at(path) {
            // If it cannot be mapped now, its readers get that error for themselves.
            let mapping = file.mapping().ok();
            file.place.lock().pinned = mapping;
        }
        change()
    }

    fn at(&self, path: &Path) -> Vec<Arc<MappedFile>> {
        self.by_path.lock().get(path).into_iter().flatten().filter_map(Weak::upgrade).collect()
    }

    fn keep(&self, mapping: Arc<ReadMapping>) {
        let mut recent = self.recent.lock();
        recent.push_back(mapping);
        let mut bytes: usize = recent.iter().map(|mapping| mapping.len()).sum();
        let mut evicted = Vec::new();
        while (recent.len() > MAX_MAPPINGS
            || (bytes > MAX_MAPPED_BYTES && recent.len() > MIN_MAPPINGS))
            && let Some(oldest) = recent.pop_front()
        {
            bytes -= oldest.len();
            evicted.push(oldest);
        }
        // Unmapping takes time, so the lock goes first.
        drop(recent);
    }
}

impl MappedFile {
    fn mapping(&self) -> io::Result<Arc<ReadMapping>> {
        let mut place = self.place.lock();
        if let Some(mapping) = place.mapping.upgrade() {
            return Ok(mapping);
        }
        // To its readers, a file that someone else has deleted or replaced is damaged.
        let file = if_present(fs::File::open(&place.path))?.ok_or(Errno::IO)?;
        if file.metadata()?.ino() != self.inode {
            return Err(Errno::IO.into());
        }
        let mapping = Arc::new(ReadMapping::new(&file)?);
        place.mapping = Arc::downgrade(&mapping);
        drop(place);
        self.files.keep(mapping.clone());
        Ok(mapping)
    }
}

impl Mapping for MappedFile {
    fn len(&self) -> usize {
        self.length
    }

    fn slice(self: Arc<Self>, range: Range<usize>) -> io::Result<Bytes> {
        assert!(range.end <= self.length, "slice outside the file");
        let mapping = self.mapping()?;
        // The file has been cut since it was first mapped.
        if range.end > mapping.len() {
            return Err(Errno::IO.into());
        }
        mapping.slice(range)
    }
}

impl Drop for MappedFile {
    /// A mapping would keep a deleted file's space.
    fn drop(&mut self) {
        let place = self.place.get_mut();
        if let Some(own) = place.mapping.upgrade() {
            self.files.recent.lock().retain(|mapping| !Arc::ptr_eq(mapping, &own));
        }
        let mut by_path = self.files.by_path.lock();
        if let Some(files) = by_path.get_mut(&place.path) {
            files.retain(|file| file.strong_count() > 0);
            if files.is_empty() {
                by_path.remove(&place.path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fixture {
        dir: tempfile::TempDir,
        files: Arc<MappedFiles>,
        mapped: Vec<Arc<dyn Mapping>>,
    }

    impl Fixture {
        /// Files that are named by their numbers, and hold them. The first half are no longer mapped.
        fn new() -> Self {
            let mut fixture = Self {
                dir: tempfile::tempdir().unwrap(),
                files: Arc::default(),
                mapped: Vec::new(),
            };
            for number in 0..2 * MAX_MAPPINGS {
                let path = fixture.path(number);
                fs::write(&path, number.to_string()).unwrap();
                let file = fs::File::open(&path).unwrap();
                fixture.mapped.push(fixture.files.map(&file, &path).unwrap());
            }
            fixture
        }

        fn path(&self, number: usize) -> PathBuf {
            self.dir.path().join(number.to_string())
        }

        fn read(&self, number: usize) -> io::Result<Bytes> {
            self.mapped[number].clone().slice(0..self.mapped[number].len())
        }

        fn read_all(&self) {
            for number in 0..self.mapped.len() {
                assert_eq!(self.read(number).unwrap(), number.to_string());
            }
        }

        fn mappings(&self) -> usize {
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            maps.matches(self.dir.path().to_str().unwrap()).count()
        }
    }

    #[test]
    fn every_file_can_be_read_though_few_are_mapped() {
        let fixture = Fixture::new();
        fixture.read_all();
        assert_eq!(fixture.mappings(), MAX_MAPPINGS);
    }

    #[test]
    fn nothing_is_left_of_a_file_that_has_no_reader() {
        let mut fixture = Fixture::new();
        fixture.read_all();
        fixture.mapped.clear();
        assert_eq!(fixture.mappings(), 0);
        assert_eq!(fixture.files.by_path.lock().len(), 0);
    }

    #[test]
    fn a_file_stays_readable_when_it_is_deleted_renamed_or_replaced() {
        let fixture = Fixture::new();
        fixture.files.remove(&fixture.path(0)).unwrap();
        fixture.files.rename(&fixture.path(1), &fixture.path(2)).unwrap();
        fixture.read_all();
        fixture.read_all();
    }

    #[test]
    fn a_file_that_someone_else_has_deleted_replaced_or_cut_is_damaged() {
        let fixture = Fixture::new();
        fs::rename(fixture.path(0), fixture.path(1)).unwrap();
        fs::write(fixture.path(2), "").unwrap();
        for number in 0..3 {
            assert_eq!(Errno::from_io_error(&fixture.read(number).unwrap_err()), Some(Errno::IO));
        }
    }
}
