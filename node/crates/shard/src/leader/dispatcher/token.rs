//! The token by which a worker names a lease.
//!
//! ```text
//! subscription (4) | partition's id (4) | offset (8) | lease's number (4) | signature (8)
//! ```
//!
//! The signature is a hash of the rest, seeded by the subscription's epoch and the cluster's id. So a token
//! that is made up, or is from before a reset or a restore, names nothing. A token is no credential: the
//! caller's rights are checked as well.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use raftlog_state::stored::Lease;
use raftlog_state::subscriptions::{RecordId, Subscription, Subscriptions};
use raftlog_store::queue::Assigned;
use twox_hash::XxHash3_64;

use crate::Shard;
use crate::peer_api::Delivery;

const SIGNED_BYTES: usize = 20;
const TOKEN_BYTES: usize = SIGNED_BYTES + 8;

/// Makes and checks the tokens of one cluster. It holds a hash of the cluster's id.
#[derive(Clone, Copy)]
pub struct TokenSigner(u64);

impl TokenSigner {
    fn signature(self, epoch: u64, signed: &[u8]) -> u64 {
        XxHash3_64::oneshot_with_seed(self.0 ^ epoch, signed)
    }

    pub(super) fn delivery(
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
        token.put_u32_le(lease.partition);
        token.put_u64_le(lease.offset);
        token.put_u32_le(lease.attempt);
        token.put_u64_le(self.signature(lease.epoch, &token));
        token.into()
    }

    /// The lease that the token names, with its subscription.
    pub fn open<'a>(
        self,
        subscriptions: &'a Subscriptions,
        token: &[u8],
    ) -> Option<(&'a Arc<Subscription>, Lease)> {
        if token.len() != TOKEN_BYTES {
            return None;
        }
        let signed = &token[..SIGNED_BYTES];
        let mut fields = token;
        let subscription = subscriptions.get(fields.get_u32_le())?;
        let record = RecordId::new(fields.get_u32_le(), fields.get_u64_le());
        let lease = record.lease(subscription.id, subscription.epoch, fields.get_u32_le());
        let is_signed = fields.get_u64_le() == self.signature(lease.epoch, signed);
        is_signed.then_some((subscription, lease))
    }
}

impl Shard {
    pub fn token_signer(&self) -> TokenSigner {
        TokenSigner(XxHash3_64::oneshot(self.peers.cluster_id.as_str().as_bytes()))
    }
}
