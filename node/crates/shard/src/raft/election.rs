//! When this node stands for election, and whom it votes for.
//!
//! openraft ties three things to one timeout: when a follower stands, how long a lease lasts, and
//! how long a candidate waits for a vote. The first two should be short. The third must allow for
//! two syncs on each of two disks, or slow disks could never elect anyone. So openraft's timers are
//! off or long, and the decisions are made here.
//!
//! A node stands in two steps. First it asks for *pre-votes*, which change nothing on any disk. Only
//! if a majority would vote for it does it have openraft begin a new term. There are three reasons to stand:
//!
//! - The leader has been silent for too long, or is too far away (`distance.rs`).
//! - The leader's process has died, which shows at once: its stream ends, and its port refuses
//!   connections. A mistake here costs nothing, because the pre-vote fails while a majority still
//!   hears the leader.
//! - This node has resigned, and nobody has taken over. Its log may be the only one that can win.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use openraft::raft::{TransferLeaderRequest, VoteRequest, VoteResponse};
use raftlog_runtime::env::Instant;
use tokio::io;
use tokio::time::{sleep, sleep_until, timeout};

use crate::peer_api;
use crate::raft::Replica;
use crate::raft::convert::{id_from_core, member};
use crate::raft::leader::Leader;
use crate::raft::types::{Membership, Types, Vote};

/// How often the leader's port is tried, and for how long each connection is watched.
const PROBES: u32 = 6;
const PROBE_LIFETIME: Duration = Duration::from_millis(30);
/// The pause before a later try is this times the square of the try's number, since a proxy ends
/// each connection at once.
const PROBE_BACKOFF: Duration = Duration::from_millis(1);
/// The time between two survivors' candidacies. It lets the others drop their leases too, and keeps
/// them from standing together.
const STAGGER: Duration = Duration::from_millis(8);
/// How often a node stands after a crash, before it leaves the election to the timeout.
const FAST_ATTEMPTS: usize = 5;
/// The candidate timeout doubles at most so many times.
const MAX_DOUBLINGS: u32 = 3;
/// From one node's storing of its vote until it hears the winner, a vote is stored up to twice more.
const VOTE_STORES_ALLOWED_FOR: u32 = 3;

/// Raft has stopped, which `leader::run` reports.
type Stopped = Fatal<Types>;

/// Stands whenever no leader has been heard from for too long.
pub(super) async fn stand_after_silence(replica: Arc<Replica>) -> Result<(), Stopped> {
    let timing = *replica.peers.timing();
    let mut changes = replica.raft.server_metrics();
    let vote_at_start = changes.borrow_and_update().vote;
    let mut seen = vote_at_start;
    let mut waiting_since = Instant::now();
    let mut failed_terms = 0;
    loop {
        let metrics = changes.borrow_and_update().clone();
        if metrics.vote != seen {
            let has_term_failed =
                metrics.vote.leader_id.term > seen.leader_id.term && !seen.committed;
            failed_terms =
                if metrics.vote.committed { 0 } else { failed_terms + u32::from(has_term_failed) };
            seen = metrics.vote;
            waiting_since = Instant::now();
        }
        let voters: BTreeSet<u64> = metrics.membership_config.voter_ids().collect();
        let is_voter = voters.contains(&metrics.id)
            || metrics.committed_membership_config.voter_ids().any(|id| id == metrics.id);
        let is_alone = voters == [metrics.id].into();
        if metrics.state.is_leader() || !is_voter {
            changes.changed().await.map_err(|_| Stopped::Stopped)?;
            continue;
        }

        let random_share = replica.storage().env.random() as f64 / u64::MAX as f64;
        let jitter = timing.jitter.mul_f64(random_share);
        let max_silence = if is_alone && seen == vote_at_start {
            Duration::ZERO
        } else if seen.committed {
            timing.follower_timeout + jitter
        } else {
            (timing.candidate_timeout + jitter) * (1 << failed_terms.min(MAX_DOUBLINGS))
                + replica.disk_allowance()
        };
        tokio::select! {
            biased;
            changed = changes.changed() => {
                changed.map_err(|_| Stopped::Stopped)?;
                continue;
            }
            () = silence(&replica, waiting_since, max_silence) => {}
        }
        stand(&replica, seen).await?;
        // After a failed attempt on a silent leader, there is no need to wait out its timeout again.
        let pause = timing.candidate_timeout + jitter;
        if !seen.committed {
            waiting_since = Instant::now();
        }
        timeout(pause, changes.changed()).await.ok();
    }
}

/// Returns once no leader has been heard from for `max_silence`, counted from `since` at the earliest.
async fn silence(replica: &Replica, since: Instant, max_silence: Duration) {
    let heartbeat_interval = replica.peers.timing().heartbeat_interval;
    let due = || since.max(replica.lease.heard_at()) + max_silence;
    while due() > Instant::now() {
        let due = due();
        sleep_until(due).await;
        // This node was paused itself. The leader may have been too, or its heartbeats may be unread.
        if due.elapsed() > heartbeat_interval {
            sleep(2 * heartbeat_interval).await;
        }
    }
}

/// Stands if nobody has taken over from this node, which has just resigned the lead that it won with
/// `vote`. To openraft it is still the leader, and may stand only once a wait for a vote has passed.
pub(super) async fn stand_after_resigning(
    replica: Arc<Replica>,
    vote: Vote,
) -> Result<(), Stopped> {
    let timing = *replica.peers.timing();
    let mut changes = replica.raft.server_metrics();
    let mut pause = timing.vote + timing.jitter;
    loop {
        let succeeded = changes.wait_until(|metrics| metrics.vote != vote);
        if timeout(pause, succeeded).await.is_ok() {
            return Ok(());
        }
        stand(&replica, vote).await?;
        pause = timing.candidate_timeout;
    }
}

/// Lives as long as a replication stream from a leader does.
pub(super) struct StreamWatch(pub Arc<Replica>);

impl Drop for StreamWatch {
    fn drop(&mut self) {
        self.0.stream_ended.notify_one();
    }
}

/// Stands at once when the leader's process has died.
pub(super) async fn stand_after_crash(replica: Arc<Replica>) -> Result<(), Stopped> {
    loop {
        replica.stream_ended.notified().await;
        let Leader::Remote(leader) = replica.leader() else { continue };
        let vote = replica.vote();
        if vote.leader_id.node_id != leader.id
            || !refuses_connections(&replica, &leader.address()).await
        {
            continue;
        }
        // Another leader may have been elected while the port was being tried.
        if replica.vote() != vote {
            continue;
        }
        tracing::info!(leader = %leader.name, "the leader's port is closed");
        replica.storage().metrics.counters.fast_failovers.inc();
        replica.lease.drop_until_heard();

        let survivors: Vec<u64> = replica.raft.voter_ids().filter(|&id| id != leader.id).collect();
        // Within a term the higher id wins, so the survivor with the highest id stands first.
        let rank = survivors.iter().filter(|&id| id > replica.raft.node_id()).count() as u32;
        sleep(STAGGER * rank + STAGGER / 4).await;
        for _ in 0..FAST_ATTEMPTS {
            if replica.vote() != vote || stand(&replica, vote).await? {
                break;
            }
            sleep(STAGGER * 2 * survivors.len() as u32).await;
        }
    }
}

/// A dying process closes its sockets one by one, so its port may take connections for a moment
/// yet. Closing the port resets those connections, which tells when to try again.
async fn refuses_connections(replica: &Replica, address: &str) -> bool {
    for probe in 0..PROBES {
        if probe > 1 {
            sleep(PROBE_BACKOFF * probe * probe).await;
        }
        let limit = replica.peers.timing().round_trip;
        let connected = timeout(limit, replica.storage().env.connect(address, 2 * limit));
        match connected.await {
            Ok(Ok(mut socket)) => {
                timeout(PROBE_LIFETIME, io::copy(&mut socket, &mut io::sink())).await.ok();
            }
            Ok(Err(error)) if error.kind() != ErrorKind::ConnectionReset => {
                return error.kind() == ErrorKind::ConnectionRefused;
            }
            _ => {}
        }
    }
    false
}

/// Begins a new term if a majority would vote for this node, and its vote is still `vote`. Returns
/// whether it did.
async fn stand(replica: &Replica, vote: Vote) -> Result<bool, Stopped> {
    let _alone = replica.standing.lock().await;
    // Asked of Raft's core, which answers only after any vote that it is storing. The core's vote is
    // the lower one in a leader that has restarted, since it is demoted there and not on the disk.
    let is_unchanged = || replica.raft.with_raft_state(move |state| *state.vote_ref() <= vote);
    let heard_at = replica.lease.heard_at();
    if !is_unchanged().await? || !wins_pre_vote(replica, vote).await {
        return Ok(false);
    }
    if !is_unchanged().await? || replica.lease.heard_at() != heard_at {
        return Ok(false);
    }
    if replica.hint.borrow().resigned == Some(vote) {
        // openraft ignores a leader's request for an election, but not a transfer to itself.
        let to_itself = TransferLeaderRequest::new(vote, *replica.raft.node_id(), None);
        return Ok(replica.raft.handle_transfer_leader(to_itself).await?.is_ok());
    }
    let with_pre_vote = false;
    replica.raft.trigger().elect(with_pre_vote).await?;
    Ok(true)
}

async fn wins_pre_vote(replica: &Replica, vote: Vote) -> bool {
    let own_id = *replica.raft.node_id();
    let members = replica.raft.server_metrics().borrow_watched().membership_config.clone();
    let membership = members.membership();
    let last = replica.store.log().last().map(id_from_core);
    let request = VoteRequest::<Types>::new(Vote::new(vote.leader_id.term + 1, own_id), last);
    let message = peer_api::VoteRequest::from(request.clone());

    let ask = |id| {
        let peer = replica.peers.get(&member(id, membership.get_node(&id)?));
        Some(async move { (id, peer.note(peer.control().pre_vote(message).await)) })
    };
    let others = membership.voter_ids().filter(|&id| id != own_id);
    let mut answers: FuturesUnordered<_> = others.filter_map(ask).collect();
    let mut supporters = BTreeSet::from([own_id]);
    let collect = async {
        while !has_majorities(membership, &supporters) {
            let (id, answer) = answers.next().await?;
            let answer = answer.and_then(peer_api::VoteResponse::into_raft);
            if answer.is_ok_and(|answer| supports(&request, &answer)) {
                supporters.insert(id);
            }
        }
        Some(())
    };
    matches!(timeout(replica.peers.timing().connect, collect).await, Ok(Some(())))
}

/// Whether the answer to a pre-vote counts for the candidate.
///
/// A node that is in a later term and has no better log refuses, but only for its term. The real
/// election then fails without disturbing anyone, and teaches the candidate that term.
fn supports(request: &VoteRequest<Types>, answer: &VoteResponse<Types>) -> bool {
    answer.vote_granted
        || (answer.vote.leader_id > request.vote.leader_id
            && answer.last_log_id <= request.last_log_id)
}

fn has_majorities(membership: &Membership, supporters: &BTreeSet<u64>) -> bool {
    let mut sets = membership.get_joint_config().iter();
    sets.all(|voters| 2 * voters.intersection(supporters).count() > voters.len())
}

impl Replica {
    /// How much longer an election may take for slow disks, judging by this node's own.
    pub(super) fn disk_allowance(&self) -> Duration {
        VOTE_STORES_ALLOWED_FOR * *self.vote_store_time.lock()
    }

    /// True if this node hears a leader, or is one that a majority hears.
    fn has_a_live_leader(&self) -> bool {
        let metrics = self.raft.server_metrics().borrow_watched().clone();
        if !metrics.state.is_leader() {
            return metrics.vote.committed && self.lease.holds();
        }
        self.hint.borrow().resigned != Some(metrics.vote) && self.cut_off_for().is_none()
    }

    /// The answer needs nothing from the disk.
    pub(super) fn answer_pre_vote(&self, request: &VoteRequest<Types>) -> VoteResponse<Types> {
        let vote = self.vote();
        let last = self.store.log().last().map(id_from_core);
        let is_granted =
            !self.has_a_live_leader() && request.last_log_id >= last && request.vote >= vote;
        VoteResponse::new(vote, last, is_granted)
    }

    pub(super) async fn answer_vote(
        &self,
        mut request: VoteRequest<Types>,
        is_transfer: bool,
    ) -> Result<VoteResponse<Types>, Stopped> {
        if !is_transfer && self.has_a_live_leader() {
            let last = self.store.log().last().map(id_from_core);
            let is_granted = false;
            return Ok(VoteResponse::new(self.vote(), last, is_granted));
        }
        // openraft passes over its own, long, leases only for a transfer from the leader that it follows.
        let followed = self.raft.with_raft_state(|state| *state.vote_ref()).await?;
        request.leadership_transfer_from = Some(followed);
        self.raft.vote(request).await.map_err(|_| Stopped::Stopped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raft::types::{LeaderId, LogId};

    #[test]
    fn a_refusal_counts_as_support_only_if_it_is_for_the_term_alone() {
        let log_up_to = |index| Some(LogId::new(LeaderId { term: 3, node_id: 1 }, index));
        let request = VoteRequest::new(Vote::new(4, 2), log_up_to(10));
        let refusal = |term, index| {
            let is_granted = false;
            supports(&request, &VoteResponse::new(Vote::new(term, 1), log_up_to(index), is_granted))
        };
        assert!(refusal(9, 10));
        assert!(!refusal(9, 11), "its log is better");
        assert!(!refusal(3, 10), "it hears a leader");
    }
}
