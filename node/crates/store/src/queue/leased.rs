//! Reads the records of leases that have been granted already, for a worker that repeats its request.

use raftlog_state::stored::Lease;
use raftlog_state::subscriptions::{RecordId, Unsettled};

use crate::Store;
use crate::queue::dead_letters::restore_original;
use crate::queue::records::RecordReader;
use crate::queue::workers::Assigned;
use crate::unreadable::Unreadable;

/// The records of those leases that are live, as they were assigned.
pub fn leased(store: &Store, leases: &[Lease]) -> Result<Vec<(Lease, Assigned)>, Unreadable> {
    let (state, clock_ms) = store.state_with_clock_ms();
    let mut reader = RecordReader::new(store, &state);
    let mut live = Vec::new();
    for lease in leases {
        let Some(subscription) = state.subscriptions.get(lease.subscription) else { continue };
        let id = RecordId::new(lease.partition, lease.offset);
        let is_live = |record: &Unsettled| {
            record.leases == lease.attempt && record.is_with_worker() && record.due_ms > clock_ms
        };
        if subscription.unsettled().get(&id).is_some_and(is_live)
            && let Some(found) = reader.record(id)?
        {
            let (partition, record) = restore_original(subscription, found)?;
            let assigned = Assigned { worker: 0, id, partition, record, is_suspect: false };
            live.push((*lease, assigned));
        }
    }
    live.sort_by_key(|(_, assigned)| assigned.id);
    Ok(live)
}
