//! Finds the files that a log has been rotated to.

use std::cmp::Reverse;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::super::cannot_open;
use super::tail::{identity, if_found};

/// Older ones are not looked at.
const MAX_ROTATED_FILES: usize = 100;

#[derive(Clone)]
pub struct LogFile {
    pub path: PathBuf,
    /// It is opened at once, since its name may change again.
    pub file: Arc<File>,
    pub identity: (u64, u64),
    /// It has the log's own name.
    pub is_live: bool,
    /// Its name is one that rotation gives. Any other file is read only if it was begun before.
    pub is_numbered: bool,
}

/// The log, and the files beside it whose names begin with its own. The newest is first. Blocks.
pub fn files_of(log: &Path) -> Result<Vec<LogFile>> {
    // If the log is rotated after this, it is in the listing too, and no file is missed.
    let live = open(log, log)?;
    let folder = log.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut rotated = Vec::new();
    for entry in folder.read_dir().with_context(|| cannot_open(folder))? {
        let path = log.with_file_name(entry?.file_name());
        // While a file is being packed, the one that it is made from is still there.
        let is_half_packed = is_packed(&path) && path.with_extension("").try_exists()?;
        if suffix(log, &path).is_some_and(|it| !it.is_empty())
            && !is_half_packed
            && let Some(metadata) = if_found(path.metadata())?.filter(|it| it.is_file())
            && live.as_ref().is_none_or(|live| live.identity != identity(&metadata))
        {
            rotated.push((Reverse(metadata.modified()?), path));
        }
    }
    rotated.sort();
    let rotated =
        rotated.iter().take(MAX_ROTATED_FILES).filter_map(|it| open(log, &it.1).transpose());
    live.map(Ok).into_iter().chain(rotated).collect()
}

fn open(log: &Path, path: &Path) -> Result<Option<LogFile>> {
    let file = if_found(File::open(path)).with_context(|| cannot_open(path))?;
    let Some(file) = file else { return Ok(None) };
    Ok(Some(LogFile {
        path: path.to_owned(),
        identity: identity(&file.metadata()?),
        file: Arc::new(file),
        is_live: path == log,
        is_numbered: is_rotated_from(log, path),
    }))
}

fn suffix<'a>(log: &Path, path: &'a Path) -> Option<&'a [u8]> {
    path.as_os_str().as_encoded_bytes().strip_prefix(log.as_os_str().as_encoded_bytes())
}

fn is_packed(path: &Path) -> bool {
    path.extension()
        .is_some_and(|it| ["gz", "zst", "bz2", "xz", "zip"].iter().any(|known| it == *known))
}

/// Whether `path` is the log's name with a number or a date, such as `app.log.1` or `app.log-20260301.gz`.
pub fn is_rotated_from(log: &Path, path: &Path) -> bool {
    let unpacked = if is_packed(path) { path.with_extension("") } else { path.to_owned() };
    matches!(
        suffix(log, &unpacked),
        Some([b'.' | b'-' | b'_', b'0'..=b'9', rest @ ..])
            if rest.iter().all(|it| it.is_ascii_digit() || b".-_:TZ".contains(it))
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_or_a_date_makes_a_rotated_file() {
        let is_rotated = |name| is_rotated_from(Path::new("d/app.log"), Path::new(name));
        assert!(
            ["d/app.log.1", "d/app.log-20260301.gz", "d/app.log.2026-03-01_14.zst"]
                .into_iter()
                .all(is_rotated)
        );
        assert!(
            !["d/app.log", "d/app.log.lock", "d/app.log2", "d/app.log.gz", "e/app.log.1"]
                .into_iter()
                .any(is_rotated)
        );
    }
}
