//! Reads the records of leases that have been granted already.

use raftlog_state::stored::Lease;
use raftlog_state::subscriptions::{RecordId, Unsettled};

use crate::Store;
use crate::queue::dead_letters::restore_original;
use crate::queue::records::RecordReader;
use crate::queue::workers::Assigned;
use crate::read::locate::Unreadable;

/// The records of those leases that are live, as they were dealt.
pub fn leased(store: &Store, leases: &[Lease]) -> Result<Vec<(Lease, Assigned)>, Unreadable> {
    let (state, clock_ms) = (store.state().clone(), store.clock_ms());
    let (mut reader, mut assigned) = (RecordReader::new(store, &state), Vec::new());
    for lease in leases {
        let Some(subscription) = state.subscriptions.get(lease.subscription) else { continue };
        let id = RecordId::new(lease.topic, lease.offset);
        let is_live = |it: &Unsettled| {
            it.leases == lease.attempt && it.is_with_worker() && it.due_ms > clock_ms
        };
        if subscription.unsettled().get(&id).is_some_and(is_live)
            && let Some(found) = reader.record(id)?
        {
            let (partition, record) = restore_original(subscription, found)?;
            assigned
                .push((*lease, Assigned { worker: 0, id, partition, record, is_suspect: false }));
        }
    }
    assigned.sort_by_key(|(_, it)| it.id);
    Ok(assigned)
}
