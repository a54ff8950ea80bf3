//! Gives a request's records a header, and packs them in their topic's codec.

use std::ops::Range;

use raftlog_proto::{Failure, limits};
use raftlog_runtime::budgets::WorkLimiter;
use raftlog_state::entry::batch::{Payload, Summary};
use raftlog_state::entry::request::AppendView;
use raftlog_state::limits::MAX_KEY_BYTES;
use raftlog_state::stored::{BatchAppend, Codec, PayloadSummary};

/// More than this is packed on another thread.
const QUICK_BYTES: usize = 4 << 10;

/// A request whose records have been checked, as a batch's header has it.
pub(crate) struct Summarised {
    pub append: BatchAppend,
    pub summary: PayloadSummary,
    /// Where the records are in the request.
    pub records: Range<usize>,
}

impl Summarised {
    /// Checks each record against the limits. This is the only time that they are gone through.
    pub fn of(request: &AppendView<'_>) -> Result<Self, Failure> {
        // Another protocol's key is held only to a higher limit.
        let max_key_bytes =
            if request.partition_id.is_some() { MAX_KEY_BYTES } else { limits::KEY_BYTES };
        let mut summary = Summary::new(request.producer.is_some());
        for record in request.records() {
            summary.add(record)?.check(max_key_bytes)?;
        }
        let (summary, sums) = summary.finish();
        let mut append = request.to_header();
        append.producer.iter_mut().for_each(|producer| producer.add_sums(&sums));
        Ok(Self { append, summary, records: request.records_range() })
    }

    /// Zero if there is no producer to need one.
    pub fn fingerprint(&self) -> u64 {
        self.append.producer.as_ref().map_or(0, |producer| producer.fingerprint)
    }

    /// `request` is the one that was summarised.
    pub fn into_batch(self, request: &[u8], codec: Codec) -> (BatchAppend, Payload<'_>) {
        let plain = Payload { summary: self.summary, bytes: request[self.records].into() };
        (self.append, plain.packed(codec))
    }
}

/// Runs work that packs so many bytes, on another thread unless they are few.
pub(crate) async fn pack<T: Send + 'static>(
    limiter: &WorkLimiter,
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    // Boxed, so that no plain append carries this future's size.
    if bytes <= QUICK_BYTES { work() } else { Box::pin(limiter.spawn_cpu(work)).await }
}
