//! Picks the records that a topic's page shows.

use std::cmp::Reverse;
use std::time::Duration;

use raftlog_broker::types::{Consistency, Limits, Partition};
use raftlog_broker::{FindRequest, ReadRequest, Start};
use raftlog_core::Offset;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;

use crate::http::console::Visit;
use crate::http::console::records::{AsPreviews, Previews, RecordPreview};

pub const RECORDS_PER_PAGE: usize = 50;
/// A rare tag, huge records or many partitions can take many reads. The page then shows what it has.
const SEARCH_TIME: Duration = Duration::from_secs(3);
/// How far back a live tail looks for a tag.
const LIVE_TAG_OFFSETS: u64 = 10_000;

pub enum Search {
    Newest,
    /// From a start on, oldest first.
    From(Start),
    /// Newest first.
    Key {
        key: String,
        before: Option<Offset>,
    },
}

#[derive(Default)]
pub struct Found {
    /// Each record with the number of its partition.
    pub records: Vec<(u32, RecordPreview)>,
    /// Where the search of the last partition would go on, if there may be more.
    pub next: Option<Offset>,
    pub is_out_of_time: bool,
}

/// The caller has looked `partitions` up after a read barrier, so this node's own copy will do.
pub async fn browse(
    visit: &Visit,
    partitions: &[Partition],
    search: &Search,
    tag: &str,
) -> Result<Found, Error> {
    let deadline = Instant::now() + SEARCH_TIME;
    let mut found = Found::default();
    for partition in partitions {
        found.next = None;
        let mut wanted = RECORDS_PER_PAGE;
        loop {
            let Previews { records, next, .. } =
                read(visit, partition, search, tag, found.next, wanted).await?;
            let has_more = match search {
                Search::Key { .. } => !records.is_empty() && next > partition.first,
                _ => next < partition.end,
            };
            found.next = has_more.then_some(next);
            let has_tag = |record: &RecordPreview| tag.is_empty() || record.tag == tag;
            let records = Vec::from_iter(records.into_iter().filter(has_tag));
            if !matches!(search, Search::Newest) {
                wanted -= records.len();
            }
            found.records.extend(records.into_iter().map(|record| (partition.number, record)));
            let age_order = |record: &RecordPreview| (record.timestamp_ms, record.offset);
            match search {
                Search::From(_) => found.records.sort_by_key(|(_, record)| age_order(record)),
                _ => found.records.sort_by_key(|(_, record)| Reverse(age_order(record))),
            }
            found.records.truncate(RECORDS_PER_PAGE);
            if Instant::now() >= deadline {
                return Ok(Found { is_out_of_time: true, ..found });
            }
            if !has_more || wanted == 0 {
                break;
            }
        }
    }
    Ok(found)
}

async fn read(
    Visit { broker, caller, .. }: &Visit,
    partition: &Partition,
    search: &Search,
    tag: &str,
    next: Option<Offset>,
    wanted: usize,
) -> Result<Previews, Error> {
    let default_bytes = 0;
    let limits = Limits::new(wanted as u32, default_bytes);
    let consistency = Consistency::Local;
    let start = match search {
        Search::Key { key, before } => {
            let request = FindRequest {
                partition: partition.name.to_string(),
                key: key.clone().into(),
                before: next.or(*before),
                limits,
                consistency,
            };
            return broker.reader.find::<AsPreviews>(caller, request).await;
        }
        Search::From(Start::Offset(offset)) => Start::Offset(partition.first.max(*offset)),
        Search::From(start) => *start,
        Search::Newest if tag.is_empty() => Start::Last(RECORDS_PER_PAGE as u64),
        Search::Newest => Start::Last(LIVE_TAG_OFFSETS),
    };
    let request = ReadRequest {
        partition: partition.name.to_string(),
        start: next.map_or(start, Start::Offset),
        tags: Vec::from_iter((!tag.is_empty()).then(|| tag.to_owned())),
        limits,
        consistency,
    };
    broker.reader.read::<AsPreviews>(caller, request).await
}
