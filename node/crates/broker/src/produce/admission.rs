//! Room for an append, before it is read.
//!
//! A request's length is known before its bytes are. So the node reserves that much of its budget
//! first, and the batch keeps its share until it has been flushed and answered. However many
//! clients send at once, their appends take no more memory than the budget.

use std::time::Duration;

use raftlog_proto::limits;
use raftlog_runtime::budgets::{ClientQuota, Permit, WhenFull};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_state::entry::append::EntryBuffer;

use crate::produce::Appender;

/// Room for one append. The front end fills it with an encoded `AppendRequest`, which is the only
/// copy of the payload before the log's own write.
pub struct AdmittedRequest {
    pub(crate) buffer: EntryBuffer,
    /// `None` while the sender is too slow to be waited for.
    pub(crate) permit: Option<Permit>,
    /// The wait for room, which counts as this node's time. The time that the request takes to
    /// arrive does not.
    pub(crate) waited: Duration,
}

impl AdmittedRequest {
    pub fn extend(&mut self, part: &[u8]) {
        self.buffer.extend(part);
    }

    /// How many bytes have arrived.
    pub fn filled(&self) -> usize {
        self.buffer.request().len()
    }

    /// Gives the room to faster senders. The front end must count the request's memory itself until
    /// [`Appender::readmit`].
    pub fn release_permit(&mut self) {
        self.permit = None;
    }
}

impl Appender {
    /// Makes room for a request of `length` bytes. A request that a peer has forwarded has no
    /// `quota`.
    pub async fn admit(
        &self,
        quota: Option<&ClientQuota>,
        length: usize,
        when_full: WhenFull,
    ) -> Result<AdmittedRequest, Error> {
        let began = Instant::now();
        let permit = self.node.budgets().admission.reserve(quota, length, when_full).await?;
        Ok(AdmittedRequest {
            buffer: EntryBuffer::with_capacity(length),
            permit: Some(permit),
            waited: began.elapsed(),
        })
    }

    /// Makes room for a request that a port has built from another protocol's.
    pub(super) async fn admit_built(
        &self,
        quota: &ClientQuota,
        buffer: EntryBuffer,
        when_full: WhenFull,
    ) -> Result<AdmittedRequest, Error> {
        let began = Instant::now();
        let admission = &self.node.budgets().admission;
        let permit = admission.reserve(Some(quota), buffer.request().len(), when_full).await?;
        Ok(AdmittedRequest { buffer, permit: Some(permit), waited: began.elapsed() })
    }

    /// Makes room for a batch that has been held to the limits already. Its header or its codec may have taken it
    /// a little past them.
    pub(super) async fn reserve_for_batch(
        &self,
        quota: Option<&ClientQuota>,
        bytes: usize,
        when_full: WhenFull,
    ) -> Result<Permit, Error> {
        self.node
            .budgets()
            .admission
            .reserve(quota, bytes.min(limits::BATCH_BYTES), when_full)
            .await
    }

    /// Makes room again for a request that has released its permit, and is now complete.
    pub async fn readmit(
        &self,
        quota: &ClientQuota,
        request: &mut AdmittedRequest,
    ) -> Result<(), Error> {
        let began = Instant::now();
        let admission = &self.node.budgets().admission;
        let permit = admission.reserve(Some(quota), request.filled(), WhenFull::Wait).await?;
        request.permit = Some(permit);
        request.waited += began.elapsed();
        Ok(())
    }
}
