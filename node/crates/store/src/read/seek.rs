//! Turns a time or a count into an offset, and counts what a partition holds. Every function blocks.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use raftlog_core::{Offset, PartitionId, Placement};
use raftlog_state::Partition;
use raftlog_state::erasures::Erased;
use raftlog_state::event_time::event_time;
use tokio_util::sync::CancellationToken;

use crate::Store;
use crate::read::batch::{BatchReader, bytes_of, counted_bytes_of};
use crate::read::candidates::Candidates;
use crate::read::locate::{Unreadable, is_erased};
use crate::read::page::{Limits, PageBuilder, Query, Scan};

/// With no more offsets, looking at each batch's header is quicker than asking the index for the erased keys.
const FEW_OFFSETS: u64 = 10_000;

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
        while from < candidates.end {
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
    let is_worth_a_look_up = !erased.is_empty() && are_many(&offsets);
    let hashes = is_worth_a_look_up.then(|| erased.index_hashes()).flatten();
    let candidates =
        hashes.map(|hashes| Candidates::of(store, partition.id, &hashes)).transpose()?;
    // The walk begins again where a trim or a purge has cut it short.
    loop {
        let Some(first) = store.state().topics.get(partition.id).map(|now| now.first) else {
            break;
        };
        offsets.start = offsets.start.max(first);
        let mut was_purged = false;
        let has_ended = store.walk(partition.id, offsets.start, |placement| {
            let batch = &placement.batch;
            if batch.first >= offsets.end || offsets.is_empty() {
                return Ok(false);
            }
            let mut records = placement.records_left.into();
            let is_cut = batch.first < offsets.start || batch.end() > offsets.end;
            let may_be_erased =
                !erased.is_empty() && candidates.as_ref().is_none_or(|erased| erased.touch(batch));
            if is_cut || may_be_erased {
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
                    for (_, record) in
                        stored.open(store)?.records().filter(|(offset, _)| offsets.contains(offset))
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
    store.walk(partition.id, from, |placement| {
        bytes += counted_bytes_of(store, &log, partition, placement)?;
        from = placement.batch.end();
        Ok(bytes < enough_bytes && from < partition.end)
    })?;
    Ok((bytes, from))
}

/// About what a partition holds, from looking at no more than `batches` of it. Erased records count.
pub fn estimate(store: &Store, partition: &Partition, batches: u64) -> Result<Amount, Unreadable> {
    const BATCHES_PER_SAMPLE: u64 = 8;
    let log = store.log().view();
    let samples = batches.div_ceil(BATCHES_PER_SAMPLE);
    let step = (partition.end.0 - partition.first.0).div_ceil(samples).max(1);
    let mut records = 0.0;
    let mut bytes = 0.0;
    for start in (partition.first.0..partition.end.0).step_by(step as usize) {
        let end = partition.end.0.min(start + step);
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
