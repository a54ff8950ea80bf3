//! Taking a member out. The caller has checked that the rest can go on without it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Replica;
use super::membership::Change;

impl Replica {
    /// Removes every node of this name, if the voters are still those that the caller checked.
    /// Returns whether that is known to be done.
    pub async fn remove(self: &Arc<Self>, name: &str, checked_voters: &[u64]) -> bool {
        // A voter, and then any learner that was replacing it.
        while let Some(current) = self.settled_membership() {
            let named = current.nodes().filter(|(_, seat)| seat.name == name);
            let named: BTreeSet<u64> = named.map(|(id, _)| *id).collect();
            let voters: BTreeSet<u64> = current.voter_ids().collect();
            let checked = BTreeSet::from_iter(checked_voters.iter().copied());
            let change = match () {
                () if named.is_empty() => return true,
                () if named.is_disjoint(&voters) => Change::RemoveNodes(named),
                () if voters == checked => Change::ReplaceAllVoters(&voters - &named),
                () => break,
            };
            tracing::info!(member = name, "removing a member");
            if !self.change(current, change).await {
                break;
            }
        }
        false
    }
}
