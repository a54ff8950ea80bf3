//! From a worker's tokens to the leases that they name.

use raftlog_cluster::router::{Consistency, ShardId};
use raftlog_runtime::auth::{Access, Caller};
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_state::stored::Lease;

use crate::subscriptions::{Subscriptions, require_worker};

impl Subscriptions {
    /// The lease that each token names. Fails if the caller may not work for its subscription.
    pub(crate) async fn open_leases(
        &self,
        caller: &Caller,
        tokens: &[&[u8]],
    ) -> Result<Vec<Option<Lease>>, Error> {
        let access = self.node.authenticate(caller)?;
        let known = self.router.for_read(ShardId::Catalog, Consistency::Local).await?;
        let leases = open_all(&known, &access, tokens)?;
        if leases.iter().all(Option::is_some) {
            return Ok(leases);
        }
        // This node may not have heard of the epoch yet.
        open_all(&*self.router.latest(ShardId::Catalog).await?, &access, tokens)
    }
}

fn open_all(shard: &Shard, access: &Access, tokens: &[&[u8]]) -> Result<Vec<Option<Lease>>, Error> {
    let signer = shard.token_signer();
    let subscriptions = shard.state().subscriptions.clone();
    let open = |token: &&[u8]| {
        let Some((subscription, lease)) = signer.open(&subscriptions, token) else {
            return Ok(None);
        };
        require_worker(access, &subscription.topic, &subscription.name)?;
        Ok(Some(lease))
    };
    tokens.iter().map(open).collect()
}
