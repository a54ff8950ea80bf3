//! Finds the file of a load whose producer's name does not say which file it was.
//!
//! A load with no `--follow` has the name alone. A shipper of the release with cluster version 2
//! uses that name for a log's first file, and `NAME/HASH/N` for later files: `HASH` is of the
//! file's first record, and `N` counts the earlier files that began with the same record. Only a
//! checksum ties such a load to its file.

use anyhow::Result;
use raftlog_client::Record;
use raftlog_runtime::env::Env;
use twox_hash::XxHash3_64;

use crate::append::follow::content::{Fit, first_record, fit};
use crate::append::follow::loads::{Beginning, Load, Stored, stored_by};
use crate::append::follow::rotation::{ListedFile, Log};
use crate::append::load::Target;
use crate::output::say;

/// Older files are not looked at.
const MAX_FILES: usize = 100;

/// The load of the newest file that begins with all that one of those producers has stored.
pub async fn find(target: &Target, log: &Log, name: &str) -> Result<Option<Load>> {
    let listing = log.clone();
    let files = Env::os()
        .blocking(move || {
            let live = listing.live()?;
            let rotated = listing.rotated(live.as_ref().map(|live| live.identity), &[])?;
            let newest_first = live.into_iter().chain(rotated.into_iter().rev());
            anyhow::Ok(Vec::from_iter(newest_first.take(MAX_FILES)))
        })
        .await;
    let mut files = files?.into_iter();
    while let Some(file) = files.next() {
        let Some(first) = beginning_of(target, &file).await else { continue };
        for (producer, stored) in producers_for(target, name, &first).await? {
            if !begins_with(target, &file, &stored).await {
                continue;
            }
            if let Some(older) = files.next()
                && begins_with(target, &older, &stored).await
            {
                say!(
                    "warning: both {} and {} begin with all that was shipped last, and the first is \
                     resumed. If it was the second, the rest of that file is missing",
                    file.path.display(),
                    older.path.display()
                );
            }
            let identity = file.identity;
            let cutoff = file.modified.saturating_sub(1);
            let beginning = Beginning::of(&first);
            return Ok(Some(Load { producer, number: 0, identity, beginning, cutoff, stored }));
        }
    }
    Ok(None)
}

/// `None` for a file that cannot be read. If no file fits the load, the shipper warns of that.
async fn beginning_of(target: &Target, file: &ListedFile) -> Option<Record> {
    let spec = target.spec.clone();
    let file = file.clone();
    Env::os().blocking(move || first_record(&file.open().ok()?, &spec).ok()?).await
}

async fn begins_with(target: &Target, file: &ListedFile, stored: &[Stored]) -> bool {
    let spec = target.spec.clone();
    let file = file.clone();
    let stored = stored.to_vec();
    let fit = Env::os().blocking(move || fit(&file.open()?, &spec, &stored)).await;
    fit.is_ok_and(Fit::is_match)
}

/// The producers that may have shipped a file which begins with this record, the likelier first.
async fn producers_for(
    target: &Target,
    name: &str,
    first: &Record,
) -> Result<Vec<(String, Vec<Stored>)>> {
    let hash = XxHash3_64::oneshot(&first.value);
    let mut latest = None;
    for number in 0_u64.. {
        let producer = format!("{name}/{hash:016x}/{number}");
        let Some(stored) = stored_by(target, &producer).await? else { break };
        latest = Some((producer, stored));
    }
    let plain = stored_by(target, name).await?.map(|stored| (name.to_owned(), stored));
    Ok(latest.into_iter().chain(plain).collect())
}
