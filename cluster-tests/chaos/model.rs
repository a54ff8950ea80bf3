//! What a topic must hold after the steps of `lifecycle.rs`: nothing lost, and nothing brought back.

use std::collections::{BTreeMap, BTreeSet};

/// Each value begins with this, followed by its serial number, so that files can be searched for it.
pub const MARK: &[u8] = b"~life~";

/// The serial numbers of the records in a file.
pub fn serials_in(file: &[u8]) -> impl Iterator<Item = u64> {
    memchr::memmem::find_iter(file, MARK).filter_map(|at| serial_of(&file[at..]))
}

pub fn serial_of(value: &[u8]) -> Option<u64> {
    value.strip_prefix(MARK)?.first_chunk().copied().map(u64::from_le_bytes)
}

/// A serial number, a key (0 for none), and whether it is a tombstone.
type Sent = (u64, u8, bool);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    pub offset: u64,
    pub serial: u64,
    pub timestamp_ms: i64,
}

#[derive(Clone, Debug)]
pub enum Step {
    Configure {
        compacts: bool,
        drops_tombstones: bool,
        expires: bool,
    },
    Append(Vec<Sent>),
    Truncate(u64),
    Erase(u8),
    Delete,
    /// Every member has been cleaned.
    Cleaned,
    /// All pages up to the first empty one, where that ended, and the first offset afterwards.
    Read {
        records: Vec<Seen>,
        first: u64,
        end: u64,
    },
    Find {
        key: u8,
        latest: Option<Seen>,
    },

    Delay(Vec<Sent>),
    EraseDelayed(u8),
    CancelFirst,
    /// A step on the delayed batches was refused, maybe after an attempt that got through.
    DelaysUnknown,
    /// How many records each pending batch was listed with.
    Pending(Vec<u32>),
}

#[derive(Debug)]
struct Record {
    serial: u64,
    key: u8,
    is_tombstone: bool,
    /// Compaction or its age may have taken it.
    may_be_gone: bool,
    timestamp_ms: Option<i64>,
}

#[derive(Default)]
struct Model {
    /// What may still be there, by offset.
    records: BTreeMap<u64, Record>,
    end: u64,
    /// Retention may take offsets below this.
    may_expire_before: u64,
    compacts: bool,
    drops_tombstones: bool,
    expires: bool,
    /// `None` once it is unknown.
    pending: Option<Vec<Vec<Sent>>>,
    /// The serial numbers that must be in no file after a cleaning.
    gone: BTreeSet<u64>,
    /// Those of them that a cleaning has covered.
    cleaned: BTreeSet<u64>,
}

/// `in_files` are the serial numbers that the nodes' files held at the end.
pub fn check(steps: &[Step], in_files: &BTreeSet<u64>) -> Result<(), String> {
    let model = Model::after(steps)?;
    let left = model.cleaned.intersection(in_files).next();
    left.map_or(Ok(()), |serial| {
        Err(format!("record {serial} is still in a file after a cleaning"))
    })
}

/// The serial numbers of the records that are gone. There are none if the steps are at fault, which [`check`] reports.
pub fn gone_after(steps: &[Step]) -> BTreeSet<u64> {
    Model::after(steps).map(|model| model.gone).unwrap_or_default()
}

impl Model {
    fn after(steps: &[Step]) -> Result<Self, String> {
        let mut model = Self { pending: Some(Vec::new()), ..Self::default() };
        for (number, step) in steps.iter().enumerate() {
            model.take(step).map_err(|problem| format!("in step {number}, {problem}"))?;
            model.note_what_may_go();
        }
        Ok(model)
    }

    fn take(&mut self, step: &Step) -> Result<(), String> {
        match *step {
            Step::Configure { compacts, drops_tombstones, expires } => {
                self.compacts = compacts;
                self.drops_tombstones = drops_tombstones;
                self.expires = expires;
            }
            Step::Append(ref batch) => {
                for &(serial, key, is_tombstone) in batch {
                    let record = Record {
                        serial,
                        key,
                        is_tombstone,
                        may_be_gone: false,
                        timestamp_ms: None,
                    };
                    self.records.insert(self.end, record);
                    self.end += 1;
                }
            }
            Step::Truncate(before) => {
                self.may_expire_before = self.may_expire_before.max(before);
                self.remove(|offset, _| offset < before);
            }
            Step::Erase(key) => self.remove(|_, record| record.key == key),
            Step::Delete => {
                self.remove(|_, _| true);
                self.end = 0;
                self.may_expire_before = 0;
            }
            Step::Cleaned => {
                let superseded = self.superseded();
                let compacts = self.compacts;
                self.remove(|offset, _| compacts && superseded.contains(&offset));
                self.cleaned.clone_from(&self.gone);
            }
            Step::Read { ref records, first, end } => return self.read(records, first, end),
            Step::Find { key, latest } => return self.find(key, latest),
            _ => return self.take_delayed(step),
        }
        Ok(())
    }

    fn take_delayed(&mut self, step: &Step) -> Result<(), String> {
        let Some(pending) = &mut self.pending else { return Ok(()) };
        match step {
            Step::Delay(batch) => pending.push(batch.clone()),
            Step::CancelFirst => self.gone.extend(pending.remove(0).iter().map(|sent| sent.0)),
            Step::EraseDelayed(key) => {
                for batch in pending.iter_mut() {
                    self.gone
                        .extend(batch.extract_if(.., |sent| sent.1 == *key).map(|sent| sent.0));
                }
                pending.retain(|batch| !batch.is_empty());
            }
            Step::Pending(counts)
                if !pending.iter().map(|batch| batch.len() as u32).eq(counts.iter().copied()) =>
            {
                return Err(format!(
                    "batches of {counts:?} records are pending, and not {pending:?}"
                ));
            }
            Step::DelaysUnknown => self.pending = None,
            _ => {}
        }
        Ok(())
    }

    fn remove(&mut self, is_gone: impl Fn(u64, &Record) -> bool) {
        let gone = self.records.extract_if(.., |&offset, record| is_gone(offset, record));
        self.gone.extend(gone.map(|(_, record)| record.serial));
    }

    fn superseded(&self) -> BTreeSet<u64> {
        let mut later_keys = BTreeSet::new();
        let keyed = self.records.iter().rev().filter(|(_, record)| record.key > 0);
        keyed
            .filter(|(_, record)| !later_keys.insert(record.key))
            .map(|(&offset, _)| offset)
            .collect()
    }

    fn note_what_may_go(&mut self) {
        if self.expires {
            self.may_expire_before = self.end;
        }
        let superseded = self.superseded();
        for (offset, record) in self.records.iter_mut().filter(|_| self.compacts) {
            let is_dropped = self.drops_tombstones && record.is_tombstone && record.key > 0;
            record.may_be_gone |= superseded.contains(offset) || is_dropped;
        }
    }

    fn check_seen(&mut self, seen: &Seen) -> Result<(), String> {
        let record =
            self.records.get_mut(&seen.offset).filter(|record| record.serial == seen.serial);
        let record = record.ok_or_else(|| format!("{seen:?} was brought back, or made up"))?;
        if *record.timestamp_ms.get_or_insert(seen.timestamp_ms) != seen.timestamp_ms {
            return Err(format!("{seen:?} had another time before"));
        }
        Ok(())
    }

    fn read(&mut self, records: &[Seen], first: u64, end: u64) -> Result<(), String> {
        if end != self.end
            || first > self.may_expire_before
            || !records.is_sorted_by(|earlier, later| earlier.offset < later.offset)
        {
            return Err(format!(
                "a read ran from {first} to {end}, in a topic that ends at {}",
                self.end
            ));
        }
        records.iter().try_for_each(|seen| self.check_seen(seen))?;
        let seen = BTreeSet::from_iter(records.iter().map(|seen| seen.offset));
        let missing = || {
            self.records.iter().filter(|(offset, _)| **offset >= first && !seen.contains(offset))
        };
        if let Some((offset, record)) = missing().find(|(_, record)| !record.may_be_gone) {
            return Err(format!("{record:?} at {offset} is lost"));
        }
        // What a tombstone deleted goes before it does, so no later read may have that either.
        let latest = |key| {
            self.records.iter().rfind(|(_, record)| record.key == key).map(|(&offset, _)| offset)
        };
        let dropped = missing()
            .filter(|(offset, record)| record.is_tombstone && latest(record.key) == Some(**offset));
        let deleted_keys = BTreeSet::from_iter(dropped.map(|(_, record)| record.key));
        self.remove(|offset, record| {
            offset < first || !seen.contains(&offset) || deleted_keys.contains(&record.key)
        });
        Ok(())
    }

    fn find(&mut self, key: u8, latest: Option<Seen>) -> Result<(), String> {
        latest.iter().try_for_each(|seen| self.check_seen(seen))?;
        let after = latest.map_or(0, |seen| seen.offset + 1);
        let mut later = self.records.range(after..).filter(|(_, record)| record.key == key);
        let missed = later.find(|(offset, record)| {
            latest.is_some() || !(record.may_be_gone || **offset < self.may_expire_before)
        });
        missed
            .map_or(Ok(()), |record| Err(format!("key {key} found {latest:?}, and not {record:?}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMPACT: Step =
        Step::Configure { compacts: true, drops_tombstones: false, expires: false };

    /// After records 1 and 2 of key 7, and record 3 of key 8.
    fn outcome(step: Step, serials: &[u64], in_files: &[u64]) -> Result<(), String> {
        let seen = |&serial| Seen { offset: serial - 1, serial, timestamp_ms: 0 };
        let read = Step::Read { records: serials.iter().map(seen).collect(), first: 0, end: 3 };
        let batch = Step::Append(vec![(1, 7, false), (2, 7, false), (3, 8, false)]);
        check(&[batch, step, Step::Cleaned, read], &in_files.iter().copied().collect())
    }

    #[test]
    fn what_is_lost_brought_back_or_left_in_a_file_is_caught() {
        assert_eq!(outcome(Step::Erase(7), &[3], &[3]), Ok(()));
        assert_eq!(outcome(COMPACT, &[2, 3], &[2, 3]), Ok(()));
        for (step, serials, in_files, problem) in [
            (Step::Erase(7), &[2, 3][..], &[][..], "brought back"),
            (Step::Erase(7), &[3], &[1], "still in a file"),
            (Step::Erase(8), &[2], &[], "is lost"),
            (COMPACT, &[1, 2, 3], &[], "brought back"),
            (COMPACT, &[3], &[], "is lost"),
        ] {
            assert!(
                outcome(step, serials, in_files).is_err_and(|error| error.contains(problem)),
                "{problem}"
            );
        }
    }
}
