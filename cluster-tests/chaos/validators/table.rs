//! The guarantees of a compacted topic that Kafka's clients write and fetch.

use std::collections::{BTreeMap, HashMap};

use super::super::history::table::{Page, Row};
use super::super::history::{History, Value};
use super::none;

/// A record has one place, which is where it was acknowledged, and no other record has that place.
pub fn rows_keep_their_places(History { table, .. }: &History) -> Result<(), String> {
    let sent: HashMap<Value, &Row> = table.rows.iter().map(|row| (row.value, row)).collect();
    let acknowledged =
        table.rows.iter().filter_map(|row| Some((row.partition, row.offset?, row.value)));
    let fetched = table.pages.iter().flat_map(|page| {
        page.records.iter().map(|&(offset, value)| (page.partition, offset, value))
    });
    let mut offsets = HashMap::new();
    let mut values = HashMap::new();
    let misplaced = acknowledged.chain(fetched).filter(|&(partition, offset, value)| {
        sent.get(&value).is_none_or(|row| row.partition != partition)
            || *offsets.entry(value).or_insert(offset) != offset
            || *values.entry((partition, offset)).or_insert(value) != value
    });
    none(misplaced.map(|(partition, offset, value)| {
        format!("{value:?} at {offset} of partition {partition} is made up, doubled or moved")
    }))
}

/// A page is in order, and lacks only records that a later one with their key may have superseded.
pub fn fetches_skip_only_superseded_rows(History { table, .. }: &History) -> Result<(), String> {
    let mut latest = BTreeMap::new();
    for row in &table.rows {
        let offset = latest.entry((row.partition, row.key)).or_insert(0);
        *offset = row.offset.unwrap_or(u64::MAX).max(*offset);
    }
    let lasting: BTreeMap<(usize, u64), u64> =
        latest.into_iter().map(|((partition, key), offset)| ((partition, offset), key)).collect();
    table.pages.iter().try_for_each(|page @ Page { partition, offsets, records }| {
        if !records.is_sorted_by(|earlier, later| earlier.0 < later.0) {
            return Err(format!("{page:?} is out of order"));
        }
        let due = lasting.range((*partition, offsets.start)..(*partition, offsets.end));
        let skipped = due.filter(|((_, due), _)| records.iter().all(|(offset, _)| offset != due));
        none(skipped.map(|((_, offset), key)| format!("{page:?} lacks key {key} at {offset}")))
    })
}
