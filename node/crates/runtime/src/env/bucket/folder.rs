//! A bucket in a folder that all nodes share, with a file for each object.
//!
//! A put writes and syncs a file in [`STAGING`], renames it into place, and syncs the folders above it.
//! After a crash the object is therefore whole or absent. The crash may leave a staged file, whose records
//! no erasure would find, so each put, delete and listing removes the staged files that were abandoned.
//! If it takes one that is still in use, the rename fails, and so does that put.
//!
//! The root is never created. If it is missing, the share is probably not mounted, and that must look
//! neither like an empty bucket nor like a place to write.
//!
//! `object_store`'s local store keeps neither rule: it creates a missing root, and hides its staged files.

use std::fs::{self, DirEntry, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::env::bucket::{Bucket, BucketError, BucketResult, Object, check_name, folder_name};

/// The folder below the root for files that are being written. No object's name starts with a dot.
const STAGING: &str = ".staging";
/// A staged file that has not changed for this long has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(10 * 60);
/// A call to a share that hangs cannot be aborted, and keeps its thread and its content.
const MAX_BLOCKED_CALLS: usize = 32;

pub(super) struct FolderBucket {
    root: Arc<Path>,
    calls: Arc<Semaphore>,
}

impl FolderBucket {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.into(), calls: Arc::new(Semaphore::new(MAX_BLOCKED_CALLS)) }
    }

    /// Calls `work` with the root and `name`, on a thread that may block.
    async fn blocking<T: Send + 'static>(
        &self,
        verb: &str,
        name: &str,
        work: impl FnOnce(&Path, &str) -> io::Result<T> + Send + 'static,
    ) -> BucketResult<T> {
        let permit = self.calls.clone().acquire_owned().await.expect("it is never closed");
        let root = self.root.clone();
        let owned_name = name.to_owned();
        let task = AbortOnDropHandle::new(tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let result = work(&root, &owned_name);
            // This comes last, since the share may have gone while the work found nothing.
            check_root(&root).and(result)
        }));
        task.await.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::PermissionDenied => ": let the node's user read and write there",
                _ => "",
            };
            let path = self.root.join(name);
            BucketError::Failed(format!("cannot {verb} {}: {error}{advice}", path.display()))
        })
    }
}

impl Bucket for FolderBucket {
    fn put<'a>(&'a self, name: &'a str, content: Bytes) -> BoxFuture<'a, BucketResult<()>> {
        Box::pin(async move {
            check_name(name)?;
            self.blocking("write", name, move |root, name| write(root, name, &content)).await
        })
    }

    fn get<'a>(&'a self, name: &'a str, range: Range<u64>) -> BoxFuture<'a, BucketResult<Bytes>> {
        Box::pin(async move {
            check_name(name)?;
            let content = self.blocking("read", name, |root, name| read(root, name, range)).await?;
            content.ok_or(BucketError::NotFound)
        })
    }

    fn delete<'a>(&'a self, name: &'a str) -> BoxFuture<'a, BucketResult<()>> {
        Box::pin(async move {
            check_name(name)?;
            self.blocking("delete", name, remove).await
        })
    }

    fn list<'a>(&'a self, folder: &'a str) -> BoxStream<'a, BucketResult<Object>> {
        let start = async move {
            let folder = folder_name(folder)?;
            self.blocking("tidy", STAGING, |root, _| remove_abandoned(root)).await?;
            BucketResult::Ok(vec![folder.to_owned()])
        };
        let visit_next = move |mut unvisited: Vec<String>| async move {
            let Some(folder) = unvisited.pop() else { return BucketResult::Ok(None) };
            let Children { objects, folders } = self.blocking("list", &folder, children).await?;
            unvisited.extend(folders);
            Ok(Some((stream::iter(objects).map(Ok), unvisited)))
        };
        let walk = move |unvisited| stream::try_unfold(unvisited, visit_next).try_flatten();
        stream::once(start).map_ok(walk).try_flatten().boxed()
    }
}

/// Blocks, as all the functions below do.
fn check_root(root: &Path) -> io::Result<()> {
    if if_present(fs::metadata(root))?.is_some_and(|metadata| metadata.is_dir()) {
        return Ok(());
    }
    Err(io::Error::other("the bucket's folder is missing: mount its share, or create the folder"))
}

fn write(root: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    remove_abandoned(root)?;
    let path = root.join(name);
    let folders: Vec<&Path> = path.ancestors().skip(1).take_while(|above| *above != root).collect();
    // One at a time, since `create_dir_all` would create the root too.
    folders.iter().rev().try_for_each(|folder| create_folder(folder))?;
    create_folder(&root.join(STAGING))?;

    let staged = root.join(STAGING).join(format!("{:032x}", rand::random::<u128>()));
    let mut file = File::create_new(&staged)?;
    let written = file.write_all(content).and_then(|()| file.sync_all());
    drop(file);
    if let Err(error) = written.and_then(|()| fs::rename(&staged, &path)) {
        if let Err(error) = if_present(fs::remove_file(&staged)) {
            tracing::warn!("cannot remove {} yet: {error}", staged.display());
        }
        return Err(error);
    }
    // Even a folder that was there already may be one that another put has not synced yet.
    folders.into_iter().chain([root]).try_for_each(sync_folder)
}

fn read(root: &Path, name: &str, range: Range<u64>) -> io::Result<Option<Bytes>> {
    let Some(file) = if_present(File::open(root.join(name)))? else { return Ok(None) };
    let end = range.end.min(file.metadata()?.len());
    let mut content = vec![0; end.saturating_sub(range.start) as usize];
    file.read_exact_at(&mut content, range.start)?;
    Ok(Some(content.into()))
}

/// Leaves the object's folder, since another node may be about to rename a file into it.
fn remove(root: &Path, name: &str) -> io::Result<()> {
    let path = root.join(name);
    if_present(fs::remove_file(&path))?;
    if_present(sync_folder(path.parent().unwrap_or(root)))?;
    remove_abandoned(root)
}

fn remove_abandoned(root: &Path) -> io::Result<()> {
    let staging = root.join(STAGING);
    for entry in entries(&staging)? {
        let Some(metadata) = if_present(entry.metadata())? else { continue };
        if metadata.modified()?.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) {
            if_present(fs::remove_file(entry.path()))?;
            sync_folder(&staging)?;
        }
    }
    Ok(())
}

/// What is directly in a folder, named from the root.
#[derive(Default)]
struct Children {
    objects: Vec<Object>,
    folders: Vec<String>,
}

fn children(root: &Path, folder: &str) -> io::Result<Children> {
    let mut children = Children::default();
    for entry in entries(&root.join(folder))? {
        let file_name = entry.file_name();
        // Leaves out what no put can have made, such as the staging folder and NFS's own files.
        let Some(leaf) = file_name.to_str().filter(|leaf| check_name(leaf).is_ok()) else {
            continue;
        };
        let name = if folder.is_empty() { leaf.to_owned() } else { format!("{folder}/{leaf}") };
        match if_present(entry.metadata())? {
            Some(metadata) if metadata.is_dir() => children.folders.push(name),
            Some(metadata) => children.objects.push(Object { name, bytes: metadata.len() }),
            None => {}
        }
    }
    Ok(children)
}

/// A folder that is absent has none.
fn entries(folder: &Path) -> io::Result<Vec<DirEntry>> {
    if_present(fs::read_dir(folder))?.into_iter().flatten().collect()
}

fn create_folder(folder: &Path) -> io::Result<()> {
    match fs::create_dir(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created,
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::config::{BucketConfig, BucketUrl};
    use crate::env::Env;

    const DIGITS: Bytes = Bytes::from_static(b"0123456789");

    fn open(root: &Path) -> Arc<dyn Bucket> {
        let url = Some(BucketUrl::Folder(root.to_owned()));
        Env::os().open_bucket(&BucketConfig { url, ..BucketConfig::default() }).unwrap()
    }

    async fn names(bucket: &dyn Bucket, folder: &str) -> BucketResult<Vec<String>> {
        let listing = bucket.list(folder).map_ok(|object| object.name);
        let mut names: Vec<String> = listing.try_collect().await?;
        names.sort();
        Ok(names)
    }

    #[tokio::test]
    async fn a_range_past_the_end_gives_fewer_bytes_or_none() {
        let root = tempfile::tempdir().unwrap();
        let bucket = open(root.path());
        bucket.put("a/b/c", DIGITS).await.unwrap();
        for (range, expected) in [(2..5, "234"), (8..u64::MAX, "89"), (10..12, ""), (50..60, "")] {
            assert_eq!(bucket.get("a/b/c", range).await.unwrap(), expected);
        }
    }

    #[tokio::test]
    async fn a_deleted_object_is_not_found_and_can_be_deleted_again() {
        let root = tempfile::tempdir().unwrap();
        let bucket = open(root.path());
        bucket.put("a/b", DIGITS).await.unwrap();
        for name in ["a/b", "a/b", "never/there"] {
            bucket.delete(name).await.unwrap();
            assert_eq!(bucket.get(name, 0..1).await, Err(BucketError::NotFound));
        }
    }

    #[tokio::test]
    async fn a_listing_has_all_below_its_folder_and_nothing_else() {
        let root = tempfile::tempdir().unwrap();
        let bucket = open(root.path());
        for name in ["a/1", "a/b/2", "ab/3"] {
            bucket.put(name, DIGITS).await.unwrap();
        }
        fs::write(root.path().join(STAGING).join("half"), "01234").unwrap();
        assert_eq!(names(&*bucket, "a/").await.unwrap(), ["a/1", "a/b/2"]);
        assert_eq!(names(&*bucket, "").await.unwrap(), ["a/1", "a/b/2", "ab/3"]);
        assert_eq!(names(&*bucket, "c").await, Ok(Vec::new()));
        assert_eq!(bucket.list("ab").next().await.unwrap().unwrap().bytes, 10);
    }

    #[tokio::test]
    async fn a_missing_root_fails_every_call_and_is_not_created() {
        let share = tempfile::tempdir().unwrap();
        let root = share.path().join("records");
        let bucket = open(&root);
        for error in [
            bucket.put("a/b", DIGITS).await.unwrap_err(),
            bucket.put("a", DIGITS).await.unwrap_err(),
            bucket.get("a/b", 0..1).await.unwrap_err(),
            bucket.delete("a/b").await.unwrap_err(),
            names(&*bucket, "a").await.unwrap_err(),
        ] {
            assert!(error.to_string().contains("mount its share"), "{error}");
        }
        assert!(!root.exists());
    }

    #[tokio::test]
    async fn what_a_crash_left_half_written_goes_and_a_running_put_is_spared() {
        let root = tempfile::tempdir().unwrap();
        let bucket = open(root.path());
        bucket.put("a", DIGITS).await.unwrap();
        let [abandoned, running] = ["1", "2"].map(|name| root.path().join(STAGING).join(name));
        File::create(&running).unwrap();
        let listing = Box::pin(async { names(&*bucket, "elsewhere").await.map(drop) });
        for call in [bucket.put("b", DIGITS), bucket.delete("a"), listing] {
            let long_ago = SystemTime::now() - 2 * ABANDONED_AFTER;
            File::create(&abandoned).unwrap().set_modified(long_ago).unwrap();
            call.await.unwrap();
            assert!(!abandoned.exists() && running.exists());
        }
    }

    #[tokio::test]
    async fn a_put_that_fails_leaves_no_staged_file() {
        let root = tempfile::tempdir().unwrap();
        let bucket = open(root.path());
        bucket.put("folder/a", DIGITS).await.unwrap();
        bucket.put("folder", DIGITS).await.unwrap_err();
        assert!(entries(&root.path().join(STAGING)).unwrap().is_empty());
    }

    #[tokio::test]
    async fn no_name_leads_out_of_the_root() {
        let share = tempfile::tempdir().unwrap();
        let root = share.path().join("records");
        fs::create_dir(&root).unwrap();
        let bucket = open(&root);
        let outside = share.path().join("outside");
        for name in ["../outside", outside.to_str().unwrap(), ""] {
            bucket.put(name, DIGITS).await.unwrap_err();
        }
        assert!(!outside.exists());
    }
}
