//! What the workers of a run saw: each lease of each job, and what was said of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use raftlog_client::Action;

pub const LEASE: Duration = Duration::from_millis(400);
/// A node's clock may run a twentieth fast.
const SHORTEST_LEASE: Duration = Duration::from_millis(375);

/// All the jobs of a key are even, or all odd. Some have no key.
pub fn key_of(job: usize) -> Option<u8> {
    Some((job % 8) as u8).filter(|&key| key < 6)
}

/// A job is known by its serial number.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    pub is_set_up: bool,
    /// Those that were appended.
    pub jobs: Vec<usize>,
    pub leases: Vec<Lease>,
    /// What the transactions have appended.
    pub done: Vec<usize>,
    pub dead: Vec<usize>,
    /// What came after the redrive, at the end.
    pub redriven: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct Lease {
    pub job: usize,
    /// Which of its job's leases it is.
    pub number: u32,
    /// Its `Receive`.
    pub during: Range<Duration>,
    pub said: Vec<Said>,
}

/// A settlement or, with no action, a transaction. It was repeated until it was answered.
#[derive(Clone, Debug)]
pub struct Said {
    pub action: Option<Action>,
    pub during: Range<Duration>,
    pub has_counted: bool,
}

impl Lease {
    /// One that was refused may count all the same. If its call was repeated, an earlier copy can
    /// arrive last, when the newer lease has run out too.
    pub fn sent_acknowledgements(&self) -> impl Iterator<Item = &Said> {
        self.said.iter().filter(|said| matches!(said.action, None | Some(Action::Ack)))
    }

    pub fn acknowledgements(&self) -> impl Iterator<Item = &Said> {
        self.sent_acknowledgements().filter(|said| said.has_counted)
    }

    /// Nobody else may have got the job by then.
    pub fn surely_until(&self) -> Duration {
        let sent = |action| self.said.iter().filter(move |said| said.action == Some(action));
        let extended =
            sent(Action::Extend).filter(|said| said.has_counted).map(|said| said.during.start);
        let runs_out = extended.fold(self.during.start, Duration::max) + SHORTEST_LEASE;
        sent(Action::Retry)
            .chain(sent(Action::Release))
            .map(|said| said.during.start)
            .fold(runs_out, Duration::min)
    }
}

impl Queue {
    /// More jobs would only make the end of the run longer.
    pub fn has_a_backlog(&self) -> bool {
        self.jobs.len() > self.leases.len() + 30
    }

    /// Each job's leases, in order.
    pub fn by_job(&self) -> BTreeMap<usize, Vec<&Lease>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        self.leases.iter().for_each(|lease| all.entry(lease.job).or_default().push(lease));
        all.values_mut().for_each(|leases| leases.sort_by_key(|lease| lease.number));
        all
    }

    pub fn jobs_with(&self, is_wanted: impl Fn(&Lease) -> bool) -> BTreeSet<usize> {
        self.leases.iter().filter(|lease| is_wanted(lease)).map(|lease| lease.job).collect()
    }
}
