//! The token by which a worker names a lease.
//!
//! ```text
//! subscription (4) | partition's id (4) | offset (8) | lease's number (4) | seal (8)
//! ```
//!
//! The seal is a hash of the rest, seeded by the subscription's epoch and the cluster's id. So a token
//! that is made up, or is from before a reset or a restore, names nothing. It is no credential: the
//! caller's rights are checked as well.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::error::Error;
use raftlog_shard::peer_api::Delivery;
use raftlog_state::stored::Lease;
use raftlog_state::subscriptions::{RecordId, Subscription, Subscriptions};
use raftlog_store::queue::Assigned;
use twox_hash::XxHash3_64;

use crate::queues::require_worker;
use crate::{Broker, Consistency};

const SEALED_BYTES: usize = 20;
const TOKEN_BYTES: usize = SEALED_BYTES + 8;

#[derive(Clone, Copy)]
pub(super) struct TokenSigner(u64);

impl TokenSigner {
    fn of(self, epoch: u64, sealed: &[u8]) -> u64 {
        XxHash3_64::oneshot_with_seed(self.0 ^ epoch, sealed)
    }

    pub fn delivery(
        self,
        subscription: &Subscription,
        lease: &Lease,
        Assigned { partition, record, is_suspect, .. }: Assigned,
    ) -> Delivery {
        Delivery {
            lease: self.token(lease),
            partition,
            offset: record.offset.0,
            timestamp_ms: record.timestamp_ms,
            record: record.encoded,
            attempt: subscription.attempt_of(lease),
            is_suspect,
            has_system_headers: record.has_system_headers,
        }
    }

    fn token(self, lease: &Lease) -> Bytes {
        let mut token = Vec::with_capacity(TOKEN_BYTES);
        token.put_u32_le(lease.subscription);
        token.put_u32_le(lease.topic);
        token.put_u64_le(lease.offset);
        token.put_u32_le(lease.attempt);
        token.put_u64_le(self.of(lease.epoch, &token));
        token.into()
    }

    fn open<'a>(
        self,
        subscriptions: &'a Subscriptions,
        token: &[u8],
    ) -> Option<(&'a Arc<Subscription>, Lease)> {
        let (sealed, mut fields) =
            (token.get(..SEALED_BYTES).filter(|_| token.len() == TOKEN_BYTES)?, token);
        let subscription = subscriptions.get(fields.get_u32_le())?;
        let record = RecordId::new(fields.get_u32_le(), fields.get_u64_le());
        let lease = record.lease(subscription.id, subscription.epoch, fields.get_u32_le());
        (fields.get_u64_le() == self.of(lease.epoch, sealed)).then_some((subscription, lease))
    }
}

impl Broker {
    pub(super) fn seal(&self) -> TokenSigner {
        TokenSigner(
            self.node.cluster().map_or(0, |it| XxHash3_64::oneshot(it.id.as_str().as_bytes())),
        )
    }

    /// The lease that each token names. Fails if the caller may not work for its subscription.
    pub(super) async fn open_leases(
        &self,
        caller: &Caller,
        tokens: &[&[u8]],
    ) -> Result<Vec<Option<Lease>>, Error> {
        let (access, seal) = (self.authenticate(caller)?, self.seal());
        let open_all = |subscriptions: Subscriptions| {
            let open = |token: &&[u8]| {
                let Some((subscription, lease)) = seal.open(&subscriptions, token) else {
                    return Ok(None);
                };
                require_worker(&access, &subscription.topic, &subscription.name)
                    .map(|()| Some(lease))
            };
            tokens.iter().map(open).collect::<Result<Vec<_>, _>>()
        };
        let known = self.shard_at(Consistency::Local).await?.state().subscriptions.clone();
        let leases = open_all(known)?;
        if leases.iter().all(Option::is_some) {
            return Ok(leases);
        }
        // This node may not have heard of the epoch yet.
        let latest = self.read_barrier().await?.state().subscriptions.clone();
        open_all(latest)
    }
}
