//! Turns a time or a count into an offset, and counts what a partition holds. Every function blocks.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{Batch, LogIndex, Offset, PartitionId, Placement};
use raftlog_state::Partition;
use raftlog_state::archive::Sizes;
use raftlog_state::erasures::Erased;
use raftlog_state::event_time::event_time;
use raftlog_state::stored::ArchiveFile;
use tokio_util::sync::CancellationToken;

use crate::Store;
use crate::files::summary_of;
use crate::read::batch::{BatchReader, bytes_of, counted_bytes_of};
use crate::read::candidates::Candidates;
use crate::read::locate::is_erased;
use crate::read::page::{Limits, PageBuilder, Query, Scan};
use crate::unreadable::Unreadable;

/// With no more offsets, looking at each batch's header is quicker than asking the index for the erased keys.
const FEW_OFFSETS: u64 = 10_000;
/// A count asks no more of the bucket's files for erased keys. In the others, erased records count until they are gone.
const MAX_OBJECTS_ASKED: usize = 256;

#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub records: u64,
    pub bytes: u64,
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.bytes += other.bytes;
    }
}

/// The first offset at or after a time, or else the end.
pub fn offset_at(store: &Store, partition: &Partition, time_ms: i64) -> Result<Offset, Unreadable> {
    let mut low = partition.first;
    let mut high = partition.end;
    if partition.last_timestamp_ms() < time_ms {
        return Ok(high);
    }
    // The files' own times tell which of them to look into, if any.
    let archive = store.state().archive.clone();
    let mut files = archive.files_from(partition.id, low);
    let reaching = files.find(|file| file.last_timestamp_ms >= time_ms);
    let before = archive.files_of(partition.id).rev().find(|file| file.last_timestamp_ms < time_ms);
    low = before.map_or(low, |file| file.offsets().end.clamp(low, high));
    if let Some(file) = reaching {
        high = if file.first_timestamp_ms >= time_ms { low } else { high.min(file.offsets().end) };
    }
    while low < high {
        let middle = Offset(low.0.midpoint(high.0));
        let found = store.locate_one(partition.id, middle)?;
        match found.map(|next| next.map(|placement| placement.batch)) {
            Some(Some(batch)) if batch.timestamp_ms < time_ms => low = batch.end().min(high),
            Some(next) => high = next.map_or(middle, |batch| batch.first.clamp(low, middle)),
            // Retention has deleted that offset meanwhile.
            None => low = middle.plus(1),
        }
    }
    Ok(low)
}

/// The timestamp of the batch that has an offset, unless that batch is gone.
pub fn timestamp_at(
    store: &Store,
    partition: PartitionId,
    offset: Offset,
) -> Result<Option<i64>, Unreadable> {
    let batch = store.locate_one(partition, offset)?.flatten().map(|placement| placement.batch);
    Ok(batch.filter(|batch| batch.first <= offset).map(|batch| batch.timestamp_ms))
}

/// The timestamp of the first batch from an offset on. For one in a file, the file's first timestamp stands in if
/// the file cannot be read at once.
pub fn timestamp_near(
    store: &Store,
    partition: PartitionId,
    offset: Offset,
) -> Result<Option<i64>, Unreadable> {
    match store.locate_one(partition, offset) {
        Err(unreadable) if unreadable.is_in_the_archive() => {
            let state = store.state();
            Ok(state
                .archive
                .files_from(partition, offset)
                .next()
                .map(|file| file.first_timestamp_ms))
        }
        found => Ok(found?.flatten().map(|placement| placement.batch.timestamp_ms)),
    }
}

/// The first record whose event time is at least `time_ms`, with that time.
pub fn first_by_event_time(
    store: &Arc<Store>,
    partition: &Partition,
    time_ms: i64,
) -> Result<Option<(Offset, i64)>, Unreadable> {
    for (offsets, timestamp_ms) in partition.places_of_event_time(time_ms) {
        let mut candidates = partition.clone();
        candidates.first = offsets.start;
        candidates.end = offsets.end;
        let mut from = offset_at(store, &candidates, timestamp_ms)?;
        loop {
            let archive = store.state().archive.clone();
            let too_early = archive
                .files_from(partition.id, from)
                .take_while(|file| file.latest_time_ms < time_ms);
            from = too_early.last().map_or(from, |file| file.offsets().end);
            if from >= candidates.end {
                break;
            }
            let page = read_page(store, &candidates, from, Query::Tagged(Arc::default()))?.finish();
            for record in &page.records {
                // The leader has checked every record, so one that does not parse has no time.
                let in_header = event_time(&record.encoded).ok().flatten();
                let event_time_ms =
                    in_header.filter(|_| record.has_system_headers).unwrap_or(record.timestamp_ms);
                if event_time_ms >= time_ms {
                    return Ok(Some((record.offset, event_time_ms)));
                }
            }
            // Retention may have passed the page meanwhile.
            let Some(first) = store.state().topics.get(partition.id).map(|now| now.first) else {
                return Ok(None);
            };
            from = page.next.max(first);
        }
    }
    Ok(None)
}

fn read_page(
    store: &Arc<Store>,
    partition: &Partition,
    from: Offset,
    query: Query,
) -> Result<PageBuilder, Unreadable> {
    let limits = Limits::default();
    let scan = Scan {
        partition: partition.clone(),
        from,
        query,
        limits,
        size_of: |record| record.encoded.len(),
    };
    let mut builder = PageBuilder::new(store.clone(), scan);
    builder.fill_from_disk(CancellationToken::new())?;
    Ok(builder)
}

/// Where the last `count` records that exist begin.
pub fn offset_of_last(
    store: &Store,
    partition: &Partition,
    count: u64,
) -> Result<Offset, Unreadable> {
    // The search goes back in ever larger steps, and then bisects the step that was too large.
    let mut from = partition.end;
    let mut missing = count;
    let mut step = count;
    let mut has_overshot = false;
    while missing > 0 && from > partition.first {
        let earlier = Offset(from.0.saturating_sub(step.max(missing))).max(partition.first);
        let found = measure(store, partition, earlier..from)?.records;
        step = from.0 - earlier.0;
        if found <= missing {
            from = earlier;
            missing -= found;
        }
        has_overshot |= found > missing && from > earlier;
        step = if has_overshot { step.div_ceil(2) } else { step.saturating_mul(2) };
    }
    Ok(from)
}

/// The records among `offsets` that a reader would get.
pub fn measure(
    store: &Store,
    partition: &Partition,
    offsets: Range<Offset>,
) -> Result<Amount, Unreadable> {
    let erased = store.state().erased_in(&partition.topic);
    measure_without(store, partition, offsets, erased)
}

/// The same, but among many offsets the erased records count too. Finding them may take reading every batch.
pub fn measure_roughly(
    store: &Store,
    partition: &Partition,
    offsets: Range<Offset>,
) -> Result<Amount, Unreadable> {
    match are_many(&offsets) {
        true => measure_without(store, partition, offsets, Erased::nothing()),
        false => measure(store, partition, offsets),
    }
}

fn are_many(offsets: &Range<Offset>) -> bool {
    offsets.end.0.saturating_sub(offsets.start.0) > FEW_OFFSETS
}

fn measure_without(
    store: &Store,
    partition: &Partition,
    mut offsets: Range<Offset>,
    erased: Erased,
) -> Result<Amount, Unreadable> {
    let log = store.log().view();
    let mut amount = Amount::default();
    let mut reader = BatchReader::default();
    let archive = store.state().archive.clone();
    let whole = offsets.clone();
    let may_have_erased = |file: &ArchiveFile| {
        erased.may_hide_in(file.built_at())
            && file.offsets().end > whole.start
            && file.offsets().start < whole.end
    };
    let objects = archive
        .files_of(partition.id)
        .rev()
        .filter(|file| file.is_in_bucket() && may_have_erased(file));
    let asked_from =
        objects.map(|file| file.offsets().end).nth(MAX_OBJECTS_ASKED).unwrap_or_default();
    let is_asked = |file: &ArchiveFile| may_have_erased(file) && file.offsets().end > asked_from;
    let is_worth_a_look_up =
        !erased.is_empty() && (are_many(&offsets) || offsets.start < archive.end_of(partition.id));
    let hashes = is_worth_a_look_up.then(|| erased.index_hashes_in(LogIndex(0))).flatten();
    let candidates =
        hashes.map(|hashes| Candidates::of(store, partition.id, &hashes, is_asked)).transpose()?;
    let may_be_erased = |batch: &Batch| {
        let is_candidate =
            candidates.as_ref().is_none_or(|erased: &Candidates| erased.touch(batch));
        is_candidate && erased.may_hide_in(batch.entry)
    };
    let is_counted_whole = |file: &ArchiveFile| {
        file.offsets().end <= whole.end && !may_be_erased(&summary_of(file).batch)
    };
    // The walk begins again where a trim or a purge has cut it short.
    loop {
        let Some(first) = store.state().topics.get(partition.id).map(|now| now.first) else {
            break;
        };
        offsets.start = offsets.start.max(first);
        let mut was_purged = false;
        let has_ended =
            store.walk_by_files(partition.id, offsets.start, is_counted_whole, |placement| {
                let batch = &placement.batch;
                if batch.first >= offsets.end || offsets.is_empty() {
                    return Ok(false);
                }
                let mut records = placement.records_left.into();
                let is_cut = batch.first < offsets.start || batch.end() > offsets.end;
                if is_cut || may_be_erased(batch) {
                    let Some(stored) = reader.read(store, partition, placement)? else {
                        was_purged = true;
                        return Ok(false);
                    };
                    if let Some(candidates) = candidates.as_ref().filter(|_| !is_cut) {
                        for record in candidates.among(batch, stored.open(store)?.records()) {
                            records -= u64::from(is_erased(&erased, placement, record)?);
                        }
                    } else if is_cut || stored.may_have_erased(&erased) {
                        records = 0;
                        for (_, record) in stored
                            .open(store)?
                            .records()
                            .filter(|(offset, _)| offsets.contains(offset))
                        {
                            records += u64::from(!is_erased(&erased, placement, record)?);
                        }
                    }
                }
                let bytes = bytes_of(store, &log, partition, placement)? * records
                    / u64::from(placement.records_left);
                amount += Amount { records, bytes };
                offsets.start = batch.end();
                Ok(true)
            })?;
        if has_ended && !was_purged {
            break;
        }
    }
    Ok(amount)
}

/// What the batches from an offset on take, as Kafka counts them, and the offset after them. It stops once they
/// take `enough_bytes`. No batch is read.
pub fn bytes_from(
    store: &Store,
    partition: &Partition,
    mut from: Offset,
    enough_bytes: u64,
) -> Result<(u64, Offset), Unreadable> {
    let log = store.log().view();
    let mut bytes = 0;
    // Rather than wait for a file, it counts the whole of it.
    let file = store.state().archive.files_from(partition.id, from).next().cloned();
    from = file.map_or(from, |file| file.offsets().start);
    store.walk_by_files(
        partition.id,
        from,
        |_| true,
        |placement| {
            bytes += counted_bytes_of(store, &log, partition, placement)?;
            from = placement.batch.end();
            Ok(bytes < enough_bytes && from < partition.end)
        },
    )?;
    Ok((bytes, from))
}

/// What a partition takes on each node's disk, in the log and in files, and in the bucket.
pub fn stored_bytes(store: &Store, partition: &Partition) -> Result<Sizes, Unreadable> {
    let archive = store.state().archive.clone();
    let mut sizes = archive.sizes_of(partition.id);
    let log = store.log().view();
    let from = partition.first.max(archive.end_of(partition.id));
    store.walk_by_files(
        partition.id,
        from,
        |_| true,
        |placement| {
            sizes.local_bytes += bytes_of(store, &log, partition, placement)?;
            Ok(placement.batch.end() < partition.end)
        },
    )?;
    Ok(sizes)
}

/// About what these offsets hold, from looking at no more than `batches` of them, and at no file. Erased records count.
pub fn estimate(
    store: &Store,
    partition: &Partition,
    offsets: Range<Offset>,
    batches: u64,
) -> Result<Amount, Unreadable> {
    const BATCHES_PER_SAMPLE: u64 = 8;
    let log = store.log().view();
    let archive = store.state().archive.clone();
    let mut records = 0.0;
    let mut bytes = 0.0;
    let files = archive.files_from(partition.id, offsets.start);
    for file in files.take_while(|file| file.offsets().start < offsets.end) {
        let overlap = file
            .end_offset
            .min(offsets.end.0)
            .saturating_sub(file.first_offset.max(offsets.start.0));
        let share = overlap as f64 / (file.end_offset - file.first_offset) as f64;
        records += share * f64::from(file.record_count);
        bytes += share * f64::from(file.keys_position);
    }
    let in_log = offsets.start.max(archive.end_of(partition.id)).0..offsets.end.0;
    let samples = batches.div_ceil(BATCHES_PER_SAMPLE);
    let step = in_log.end.saturating_sub(in_log.start).div_ceil(samples).max(1);
    for start in in_log.step_by(step as usize) {
        let end = offsets.end.0.min(start + step);
        let found = store.locate(partition.id, Offset(start), BATCHES_PER_SAMPLE as usize)?;
        let sample = found.unwrap_or_default();
        let Some(last) = sample.last() else { continue };
        let scale = (end - start) as f64 / (last.batch.end().0.min(end) - start) as f64;
        for placement @ Placement { batch, .. } in &sample {
            let overlap = batch.end().0.min(end).saturating_sub(batch.first.0.max(start));
            let weight = scale * overlap as f64 / f64::from(batch.records);
            records += weight * f64::from(placement.records_left);
            bytes += weight * bytes_of(store, &log, partition, placement)? as f64;
        }
    }
    Ok(Amount { records: records.round() as u64, bytes: bytes.round() as u64 })
}

/// The records below `before` that have a key.
pub fn measure_key(
    store: &Arc<Store>,
    partition: &Partition,
    key: &Bytes,
    before: Offset,
) -> Result<Amount, Unreadable> {
    let mut amount = Amount::default();
    let mut from = before;
    loop {
        let builder = read_page(store, partition, from, Query::Keyed(key.clone()))?;
        let bytes = builder.bytes() as u64;
        let page = builder.finish();
        let Some(last) = page.records.last() else { return Ok(amount) };
        amount += Amount { records: page.records.len() as u64, bytes };
        from = last.offset;
    }
}
