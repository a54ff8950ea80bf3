//! Room for an append, before it is read.

use std::time::Duration;

use raftlog_runtime::budgets::{ClientQuota, Permit, WhenFull};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_state::entry::command::EntryBuffer;

use crate::produce::Appender;

/// Room for one append. The front end fills it with an encoded `AppendRequest`, and that is the only
/// copy of the payload before the log's own write.
pub struct AdmittedRequest {
    pub(crate) buffer: EntryBuffer,
    /// `None` while its sender is too slow to be waited for.
    pub(crate) permit: Option<Permit>,
    /// The wait for room counts as this node's time. The request's own way here does not.
    pub(crate) waited: Duration,
}

impl AdmittedRequest {
    pub fn extend(&mut self, part: &[u8]) {
        self.buffer.extend(part);
    }

    /// How much of it has arrived.
    pub fn filled(&self) -> usize {
        self.buffer.request().len()
    }

    /// Gives its room to faster senders. The front end must count its memory until [`Appender::readmit`].
    pub fn release_permit(&mut self) {
        self.permit = None;
    }
}

impl Appender {
    /// Makes room for a request of `length` bytes. One that a peer has forwarded has no `quota`.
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

    /// The same for a request that a port has built from another protocol's.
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

    /// For a request that has stepped aside, and is now complete.
    pub async fn readmit(
        &self,
        quota: &ClientQuota,
        request: &mut AdmittedRequest,
    ) -> Result<(), Error> {
        let began = Instant::now();
        request.permit = Some(
            self.node
                .budgets()
                .admission
                .reserve(Some(quota), request.filled(), WhenFull::Wait)
                .await?,
        );
        request.waited += began.elapsed();
        Ok(())
    }
}
