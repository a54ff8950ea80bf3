//! One validator for each guarantee. Each is a pure function of a history.

mod queue;
mod table;
#[cfg(test)]
mod tests;
mod throwaways;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use super::history::{Append, Fate, Find, History, Value};

type Validator = fn(&History) -> Result<(), String>;

pub const VALIDATORS: [(&str, Validator); 28] = [
    ("nothing acknowledged is lost", nothing_is_lost),
    ("nothing is doubled or made up", nothing_is_doubled),
    ("offsets have no gaps", no_gaps),
    ("nothing answered not_written appears", not_written_is_absent),
    ("nothing read later vanishes", nothing_read_vanishes),
    ("reads are linearizable", reads_are_linearizable),
    ("replicas are equal", replicas_are_equal),
    ("the cluster recovers", the_cluster_recovers),
    ("each offset has exactly one conditional winner", one_writer_wins),
    ("a committed position is what is fetched", positions_hold),
    ("a delayed batch comes once, and never early", delays_hold),
    ("a sick or cut-off minority costs the majority nothing", the_majority_is_undisturbed),
    ("a key finds its latest records", keys_find_their_records),
    ("a managed topic holds just what it should", managed_topics_hold),
    ("no job is lost", queue::no_job_is_lost),
    ("no job has two live leases", queue::leases_do_not_overlap),
    ("each key's jobs keep their order", queue::keys_keep_their_order),
    ("no acknowledged job comes back", queue::nothing_acknowledged_returns),
    ("a transaction takes effect once", queue::transactions_take_effect_once),
    ("a message comes once, and only if it is committed", messages_come_once_and_only_if_committed),
    ("no retry is taken for a new batch", throwaways::no_retry_is_taken_for_new),
    ("only a full table forgets a producer", throwaways::only_a_full_table_forgets),
    ("only abandoned groups are dropped", throwaways::only_abandoned_groups_are_dropped),
    ("new groups get room", throwaways::new_groups_get_room),
    ("one node's retention deletes nothing", records_are_kept),
    ("timestamps are near the true time", timestamps_are_true),
    ("a Kafka record keeps its partition and offset", table::rows_keep_their_places),
    ("a fetch skips only superseded records", table::fetches_skip_only_superseded_rows),
];

/// Nodes let their clocks differ by 2 s, and carry each other's forward by clocks that drift.
const STAMP_TOLERANCE_MS: i64 = 10_000;

/// Those that hold even where acknowledged records may be lost.
const WITHOUT_FLUSHES: [&str; 6] = [
    VALIDATORS[1].0,
    VALIDATORS[3].0,
    VALIDATORS[6].0,
    VALIDATORS[7].0,
    VALIDATORS[24].0,
    VALIDATORS[25].0,
];

/// The guarantees that a history breaks, each with its first counter-example.
pub fn violations(history: &History) -> Vec<(&'static str, String)> {
    let applies = |name| !history.may_lose_records || WITHOUT_FLUSHES.contains(name);
    let validators = VALIDATORS.iter().filter(|(name, _)| applies(name));
    validators.filter_map(|(name, check)| Some((*name, check(history).err()?))).collect()
}

fn none(mut faults: impl Iterator<Item = String>) -> Result<(), String> {
    faults.next().map_or(Ok(()), Err)
}

/// The items that have come before.
fn doubles<T: Ord>(items: &[T]) -> impl Iterator<Item = &T> {
    let mut seen = BTreeSet::new();
    items.iter().filter(move |&item| !seen.insert(item))
}

/// The replicas that do not hold `value` at `offset`.
fn lacking(history: &History, offset: u64, value: Value) -> impl Iterator<Item = String> {
    history.replicas.iter().enumerate().filter_map(move |(node, replica)| {
        let found =
            replica.binary_search_by_key(&offset, |(at, _)| *at).ok().map(|slot| replica[slot].1);
        (found != Some(value) && (found.is_some() || offset >= history.first()))
            .then(|| format!("n{} has {found:?} at {offset}, not {value:?}", node + 1))
    })
}

fn acknowledged(history: &History) -> impl Iterator<Item = (u64, &Append)> {
    history.appends.iter().filter_map(|append| match append.fate {
        Fate::Acknowledged(first) => Some((first, append)),
        _ => None,
    })
}

fn nothing_is_lost(history: &History) -> Result<(), String> {
    acknowledged(history).try_for_each(|(first, append)| {
        let records = (first..).zip(&append.values);
        let lost = records.flat_map(|(offset, value)| lacking(history, offset, *value));
        none(lost.map(|how| format!("{how}, which was acknowledged at {:?}", append.during.end)))
    })
}

fn nothing_is_doubled(history: &History) -> Result<(), String> {
    let sent: HashSet<&Value> = history.appends.iter().flat_map(|append| &append.values).collect();
    history.replicas.iter().try_for_each(|replica| {
        let mut unseen = sent.clone();
        let extra = replica.iter().filter(|(_, value)| !unseen.remove(value));
        none(
            extra.map(|(offset, value)| {
                format!("{value:?} at {offset} is a double, or was never sent")
            }),
        )
    })
}

/// In the replicas, in what readers got, and inside each batch.
fn no_gaps(history: &History) -> Result<(), String> {
    let first = history.first();
    let replicas = history
        .replicas
        .iter()
        .map(|replica| (first, &replica[replica.partition_point(|(at, _)| *at < first)..]));
    let sequences = replicas.chain(history.reads.iter().map(|read| (read.from, &read.records[..])));
    let pairs = sequences.flat_map(|(from, records)| (from..).zip(records));
    let gaps = pairs.filter(|(due, (offset, _))| due != offset);
    none(gaps.map(|(due, (offset, _))| format!("offset {offset} came where {due} was due")))?;

    let offsets: HashMap<Value, u64> =
        history.replicas.iter().take(1).flatten().map(|&(offset, value)| (value, offset)).collect();
    let is_split = |append: &&Append| {
        let steps = || (0..).zip(append.values.iter().map(|value| offsets.get(value).copied()));
        let Some(start) = steps().find_map(|(step, offset)| Some(offset?.wrapping_sub(step)))
        else {
            return false;
        };
        steps().any(|(step, offset)| {
            let due = start.wrapping_add(step);
            offset.map_or(due >= first, |offset| offset != due)
        })
    };
    none(
        history
            .appends
            .iter()
            .filter(is_split)
            .map(|append| format!("{append:?} is split or partial")),
    )
}

fn not_written_is_absent(history: &History) -> Result<(), String> {
    let refused = history.appends.iter().filter(|append| append.fate == Fate::NotWritten);
    let refused: HashSet<&Value> = refused.flat_map(|append| &append.values).collect();
    let found = history.replicas.iter().flatten().filter(|(_, value)| refused.contains(value));
    none(found.map(|(offset, value)| format!("{value:?} is at {offset}")))
}

fn nothing_read_vanishes(history: &History) -> Result<(), String> {
    let seen = history.reads.iter().flat_map(|read| &read.records);
    none(seen.flat_map(|&(offset, value)| lacking(history, offset, value)))
}

/// Offsets give every operation its place in one order, so it is enough to check that this order
/// keeps to real time: whatever begins later finds the topic at least as long.
fn reads_are_linearizable(history: &History) -> Result<(), String> {
    // When it ran, the length that it found, and the length that it left.
    let appends = acknowledged(history)
        .map(|(first, append)| (&append.during, first, first + append.values.len() as u64));
    let reads = history.reads.iter().filter_map(|read| Some((&read.during, read.end?, read.end?)));
    let operations: Vec<_> = appends.chain(reads).collect();

    let mut lengths: Vec<(Duration, u64)> =
        operations.iter().map(|(during, _, left)| (during.end, *left)).collect();
    lengths.sort_unstable();
    for slot in 1..lengths.len() {
        lengths[slot].1 = lengths[slot].1.max(lengths[slot - 1].1);
    }
    none(operations.iter().filter_map(|(during, found, _)| {
        let earlier = lengths.partition_point(|(ended, _)| *ended < during.start);
        let known = lengths[..earlier].last()?.1;
        (known > *found)
            .then(|| format!("during {during:?} the topic ended at {found}, and before at {known}"))
    }))
}

fn replicas_are_equal(history: &History) -> Result<(), String> {
    if history.firsts.iter().any(|&first| first != history.first()) {
        return Err(format!("they begin at {:?}", history.firsts));
    }
    let different =
        history.replicas.iter().enumerate().filter(|(_, replica)| **replica != history.replicas[0]);
    none(different.map(|(node, replica)| {
        format!("n{}, with {} records, is not like n1", node + 1, replica.len())
    }))
}

fn the_cluster_recovers(history: &History) -> Result<(), String> {
    none(history.unrecovered.iter().cloned())
}

fn the_majority_is_undisturbed(history: &History) -> Result<(), String> {
    none(history.disruptions.iter().cloned())
}

/// From the oldest that it found on, a look-up must have found all that were there.
fn keys_find_their_records(history: &History) -> Result<(), String> {
    let Some(replica) = history.replicas.first() else { return Ok(()) };
    let from = |offset| replica.partition_point(|(at, _)| *at < offset);
    history.finds.iter().try_for_each(|Find { key, known_length, records }| {
        none(records.iter().flat_map(|&(offset, value)| lacking(history, offset, value)))?;
        let oldest = records.last().map_or(0, |(offset, _)| *offset).max(history.first());
        let mut due = replica[from(oldest.min(*known_length))..from(*known_length)].iter();
        let is_right = records.is_sorted_by(|newer, older| newer.0 > older.0)
            && records.iter().all(|(_, value)| value.key() == *key)
            && due.all(|record| record.1.key() != *key || records.contains(record));
        let how = || format!("of {known_length} records or more, key {key} found {records:?}");
        is_right.then_some(()).ok_or_else(how)
    })
}

fn managed_topics_hold(history: &History) -> Result<(), String> {
    history.lives.iter().try_for_each(|steps| super::model::check(steps, &history.serials_in_files))
}

fn one_writer_wins(history: &History) -> Result<(), String> {
    let mut wins = history.wins.clone();
    let won: HashSet<u64> = wins.iter().map(|(_, offset)| *offset).collect();
    let unclaimed =
        history.possible_wins.range(..history.fenced_end).filter(|at| !won.contains(*at));
    wins.extend(unclaimed.map(|&offset| (offset, offset)));
    wins.sort_unstable();
    let wrong = (0..).zip(&wins).filter(|(offset, win)| **win != (*offset, *offset));
    none(wrong.map(|(offset, win)| format!("the winner of {offset} expected and got {win:?}")))?;
    same_count(wins.len(), 0, history.fenced_end)
}

fn same_count(acknowledged: usize, unknown: usize, end: u64) -> Result<(), String> {
    if (acknowledged..=acknowledged + unknown).contains(&(end as usize)) {
        Ok(())
    } else {
        Err(format!("{acknowledged} were acknowledged, and the topic ends at {end}"))
    }
}

fn positions_hold(history: &History) -> Result<(), String> {
    let wrong =
        history.fetches.iter().filter(|(group, fetched)| *fetched != Some(history.commits[*group]));
    none(wrong.map(|(group, fetched)| {
        format!("group {group} is at {fetched:?}, not {}", history.commits[*group])
    }))
}

fn delays_hold(history: &History) -> Result<(), String> {
    let mut seen = HashSet::new();
    let wrong = history.deliveries.iter().filter(|delivery| {
        let came_ms = delivery.timestamp_ms.min(delivery.seen_ms + history.max_clock_lead_ms);
        !seen.insert(delivery.serial) || came_ms < history.due_ms[delivery.serial]
    });
    none(wrong.map(|delivery| {
        format!("{delivery:?} is a double, or was due at {}", history.due_ms[delivery.serial])
    }))?;
    let refused = history.refused_delays;
    same_count(history.due_ms.len() - refused, refused, history.delayed_end)
}

fn records_are_kept(history: &History) -> Result<(), String> {
    if history.keeps_all_records && history.first() > 0 {
        return Err(format!("the topic begins at {}", history.first()));
    }
    Ok(())
}

fn timestamps_are_true(history: &History) -> Result<(), String> {
    let errors = [
        ("ahead", history.max_stamp_lead_ms, history.max_clock_lead_ms),
        ("behind", history.max_stamp_lag_ms, history.max_clock_lag_ms),
    ];
    let wrong = errors.iter().filter(|(_, ms, clock_ms)| *ms > clock_ms + STAMP_TOLERANCE_MS);
    none(wrong.map(|(side, ms, _)| format!("a timestamp was {ms} ms {side}")))
}

fn messages_come_once_and_only_if_committed(
    History { messages, .. }: &History,
) -> Result<(), String> {
    none(messages.faults.iter().cloned())?;
    let mut unseen = messages.wanted.clone();
    none(
        messages
            .seen
            .iter()
            .filter(|serial| !unseen.remove(serial))
            .map(|serial| format!("{serial} is a double, or was rolled back")),
    )?;
    none(unseen.iter().map(|serial| format!("{serial} is lost")))
}
