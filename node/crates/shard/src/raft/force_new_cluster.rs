//! Turns a log from another cluster into that of a cluster of one.

use raftlog_core::{CommitLog, Entry, EntryId, Flush, LogIndex, Result, Vote};
use raftlog_state::stored::{Member, Membership, Voters};

use crate::raft::convert::membership_body;

/// Appends a membership with `member` alone. Raft goes by the latest membership in the log, so
/// that node then elects itself and commits all that the log holds. Safe to repeat. Blocks.
pub fn make_sole_voter(log: &CommitLog, member: &Member) -> Result<()> {
    let terms = [log.vote().map(|vote| vote.term), log.last().map(|last| last.term)];
    let term = terms.into_iter().flatten().max().unwrap_or(0) + 1;
    let leader = member.node_id;
    log.save_vote(Vote { term, candidate: leader, won: true })?;

    let voters = vec![Voters { node_ids: vec![leader] }];
    let body = membership_body(&Membership { members: vec![member.clone()], voters });
    let index = log.last().map_or(LogIndex(0), |last| last.index.next());
    let entry = Entry { id: EntryId { term, leader, index }, body };
    log.append(vec![entry], Flush::Now, Box::new(()))?;
    log.sync()
}
