//! One validator for each promise of a subscription.

use std::collections::{BTreeMap, BTreeSet};

use super::{doubles, none};
use crate::chaos::history::History;
use crate::chaos::history::queue::{Lease, key_of};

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
