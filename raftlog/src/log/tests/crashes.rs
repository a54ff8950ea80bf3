//! Random histories on the simulated disk, with a failure at every IO call.
//!
//! After each failure the log is opened again, warm or after a power cut, and must hold all that
//! it reported flushed and nothing that it was never given.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

#[derive(Default)]
struct Model {
    /// Every entry that may be in the log, at its index.
    entries: Vec<Entry>,
    /// The log must have those of this range.
    promised: Range<usize>,
    /// The vote must be one of these terms.
    votes: Range<u64>,
    term: u64,
}

impl Model {
    fn step(&mut self, log: &CommitLog, rng: &mut StdRng) -> Result<()> {
        let length = self.entries.len();
        match rng.random_range(0..12) {
            0..7 => {
                let indexes = length as u64..(length + rng.random_range(1..5)) as u64;
                let new = indexes.map(|index| entry(self.term, index, rng.random_range(0..1400)));
                self.entries.extend(new);
                let (sender, flushed) = mpsc::channel();
                log.append(self.entries[length..].to_vec(), Flush::Now, Box::new(sender))?;
                if rng.random() {
                    flushed.recv_timeout(TIMEOUT).expect("an append was never answered")?;
                    self.promised.end = self.entries.len();
                }
            }
            7 | 8 => {
                let from = rng.random_range(self.promised.start..=length);
                self.promised.end = self.promised.end.min(from);
                log.truncate(LogIndex(from as u64))?;
                self.entries.truncate(from);
                self.promised.end = from;
                self.term += 1;
            }
            9 if self.promised.start < length => {
                let last = rng.random_range(self.promised.start..length);
                self.promised.start = last + 1;
                log.purge(self.entries[last].id)?;
            }
            _ => {
                let term = self.votes.end;
                self.votes.end += 1;
                log.save_vote(Vote { term, candidate: 1, won: false })?;
                self.votes.start = term;
                self.promised.end = length;
            }
        }
        Ok(())
    }

    /// Checks a log that has just been opened. What it holds is promised from then on.
    fn check(&mut self, log: &CommitLog) {
        let start = LogIndex::to_count(log.purged().map(|id| id.index)) as usize;
        let end = LogIndex::to_count(log.last().map(|id| id.index)) as usize;
        assert!(start <= self.promised.start, "purged up to {start}");
        assert!(end >= self.promised.end, "ends at {end}, promised {:?}", self.promised);
        assert_eq!(log.suspects(), [], "a crash was taken for damage");
        assert!(all(log) == self.entries[start..end], "holds an entry that it was not given");
        let term = log.vote().map_or(0, |vote| vote.term);
        assert!(self.votes.contains(&term), "voted in term {term}, not in {:?}", self.votes);
        self.entries.truncate(end);
        self.promised = start..end;
        self.votes = term..term + 1;
        self.term += 1;
    }
}

/// Runs one history. Returns whether it was long enough to meet the failure.
fn run(seed: u64, failing_call: usize) -> bool {
    let mut steps = StdRng::seed_from_u64(seed);
    let mut faults = StdRng::seed_from_u64(seed ^ (failing_call as u64) << 32);
    let mut model = Model { votes: 0..1, ..Model::default() };
    let mut disk = SimulatedDisk::default();
    let mut reached = false;
    for process in 0..3 {
        // The second process fails early, often during recovery. The third does not fail.
        let fails_at = [failing_call, faults.random_range(0..25), usize::MAX][process];
        let only_once: bool = faults.random();
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        disk.intercept(move |_, _| {
            let call = counted.fetch_add(1, Ordering::Relaxed);
            let fails = call == fails_at || (call > fails_at && !only_once);
            if fails { Err(io::Error::other("injected")) } else { Ok(()) }
        });
        let outcome = open_on(&disk).and_then(|log| {
            model.check(&log);
            (0..[20, 6, 1][process]).try_for_each(|_| model.step(&log, &mut steps))?;
            if steps.random() { log.close() } else { Ok(()) }
        });
        assert!(matches!(outcome, Ok(()) | Err(Error::Io { .. })), "{outcome:?}");
        assert!(outcome.is_ok() || process < 2, "{outcome:?}");
        reached |= process == 0 && calls.load(Ordering::Relaxed) > fails_at;
        if faults.random_bool(0.7) {
            disk = disk.after_power_cut(&mut faults);
        }
    }
    model.check(&open_on(&disk.after_power_cut(&mut faults)).unwrap());
    reached
}

#[test]
fn no_crash_or_failed_call_loses_a_flushed_entry() {
    let seeds: Vec<u64> = match std::env::var("SEED") {
        Ok(seed) => vec![seed.parse().unwrap()],
        Err(_) => (0..8).map(|_| rand::random()).collect(),
    };
    for seed in seeds {
        println!("replay with SEED={seed}");
        let calls = (0..).take_while(|&failing_call| run(seed, failing_call)).count();
        assert!(calls > 20, "the history made only {calls} calls");
    }
}
