//! What the workers of a run saw, and a validator for each promise of a subscription.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use raftlog_client::Action;

use super::history::History;
use super::validators::none;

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
    fn sent_acknowledgements(&self) -> impl Iterator<Item = &Said> {
        self.said.iter().filter(|said| matches!(said.action, None | Some(Action::Ack)))
    }

    fn acknowledgements(&self) -> impl Iterator<Item = &Said> {
        self.sent_acknowledgements().filter(|said| said.has_counted)
    }

    /// Nobody else may have got the job by then.
    fn surely_until(&self) -> Duration {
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
    fn by_job(&self) -> BTreeMap<usize, Vec<&Lease>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        self.leases.iter().for_each(|lease| all.entry(lease.job).or_default().push(lease));
        all.values_mut().for_each(|leases| leases.sort_by_key(|lease| lease.number));
        all
    }

    fn jobs_with(&self, is_wanted: impl Fn(&Lease) -> bool) -> BTreeSet<usize> {
        self.leases.iter().filter(|lease| is_wanted(lease)).map(|lease| lease.job).collect()
    }
}

fn doubles(jobs: &[usize]) -> impl Iterator<Item = &usize> {
    let mut seen = BTreeSet::new();
    jobs.iter().filter(move |job| !seen.insert(**job))
}

pub fn no_job_is_lost(History { queue, .. }: &History) -> Result<(), String> {
    let acknowledged = queue.jobs_with(|lease| lease.sent_acknowledgements().next().is_some());
    let dead = BTreeSet::from_iter(&queue.dead);
    let lost = queue.jobs.iter().filter(|job| !acknowledged.contains(job) && !dead.contains(job));
    none(lost.map(|job| format!("job {job} is neither acknowledged nor a dead letter")))?;
    none(doubles(&queue.dead).map(|job| format!("job {job} is a dead letter twice")))?;
    let redriven = BTreeSet::from_iter(&queue.redriven);
    none(
        dead.symmetric_difference(&redriven)
            .map(|job| format!("job {job} is dead or was redriven, but not both")),
    )
}

pub fn leases_do_not_overlap(History { queue, .. }: &History) -> Result<(), String> {
    queue.by_job().values().try_for_each(|leases| {
        let overlap = |pair: &&[&Lease]| {
            pair[0].number == pair[1].number || pair[1].during.end < pair[0].surely_until()
        };
        none(leases.windows(2).filter(overlap).map(|pair| format!("{pair:?}")))
    })
}

/// A job must not go out before the last of its key is settled, nor that one after it.
pub fn keys_keep_their_order(History { queue, .. }: &History) -> Result<(), String> {
    let by_job = queue.by_job();
    let dead = BTreeSet::from_iter(&queue.dead);
    let mut last_of_key = BTreeMap::new();
    none(by_job.iter().filter_map(|(job, leases)| {
        let (earlier_job, earlier) = last_of_key.insert(key_of(*job)?, (job, leases))?;
        let got = leases.iter().map(|lease| lease.during.end).min()?;
        let is_settled = dead.contains(earlier_job)
            || earlier
                .iter()
                .flat_map(|lease| lease.sent_acknowledgements())
                .any(|said| said.during.start <= got);
        let is_overtaken = earlier.iter().any(|lease| lease.during.start > got);
        (!is_settled || is_overtaken)
            .then(|| format!("job {job} went out at {got:?}, despite {earlier:?}"))
    }))
}

pub fn nothing_acknowledged_returns(History { queue, .. }: &History) -> Result<(), String> {
    none(queue.by_job().values().filter_map(|leases| {
        let answered = leases
            .iter()
            .flat_map(|lease| lease.acknowledgements())
            .map(|said| said.during.end)
            .min()?;
        let late = leases.iter().find(|lease| lease.during.start > answered)?;
        Some(format!("{late:?} had been acknowledged at {answered:?}"))
    }))
}

pub fn transactions_take_effect_once(History { queue, .. }: &History) -> Result<(), String> {
    none(doubles(&queue.done).map(|job| format!("job {job} was done twice")))?;
    let sent =
        queue.jobs_with(|lease| lease.sent_acknowledgements().any(|said| said.action.is_none()));
    let answered =
        queue.jobs_with(|lease| lease.acknowledgements().any(|said| said.action.is_none()));
    let done = BTreeSet::from_iter(queue.done.iter().copied());
    none(answered.difference(&done).map(|job| format!("job {job} was only said to be done")))?;
    none(done.difference(&sent).map(|job| format!("job {job} was done by no transaction")))?;
    none(
        queue
            .dead
            .iter()
            .filter(|job| done.contains(job))
            .map(|job| format!("job {job} is both done and dead")),
    )
}
