//! The only code that finds a shard, or its leader.
//!
//! Any node takes any request, so a client need not know who leads. The caller says what the
//! request is about, as a [`Target`], and the [`Router`] knows which shard holds that. A node has
//! one shard, but no code above this crate may rely on that.
//!
//! | To | Call | It waits for |
//! | --- | --- | --- |
//! | See this node's copy as it is | [`Router::local`] | Nothing |
//! | Read | [`Router::for_read`] | The shard to open, and for a linearizable read, the leader's commit index |
//! | Find something that is usually known here | [`Router::look_up`] | The leader, only if nothing is found here |
//! | Change anything | [`Router::on_leader`] | A leader, to which it forwards if that is another node |

mod forward;
mod stream;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use forward::{LeaderRequest, Routes};
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::raft::LeaderState;
use raftlog_shard::repair::Repairer;
use raftlog_shard::{Route, Shard};
use raftlog_state::ShardState;
pub use stream::ForwardStream;
use tokio::time::{timeout, timeout_at};

use crate::{Node, Shutdown};

/// One of the cluster's Raft groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardId {
    /// The shard that holds what is about the cluster as a whole: the members, the version, and
    /// which topics exist.
    Catalog,
}

/// What a request is about.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// The partition of this name. A topic's name is that of its partition 0.
    Partition(&'a str),
    /// The members of the consumer group of this name.
    Group(&'a str),
    Shard(ShardId),
}

impl From<ShardId> for Target<'_> {
    fn from(shard: ShardId) -> Self {
        Self::Shard(shard)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Consistency {
    /// The read sees everything that was acknowledged before it began.
    Linearizable,
    /// The read sees what this node has applied, and needs no leader.
    Local,
}

#[derive(Clone)]
pub struct Router {
    node: Arc<Node>,
}

/// Finding a shard.
impl Router {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node }
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn shard_of<'a>(&self, target: impl Into<Target<'a>>) -> ShardId {
        match target.into() {
            Target::Partition(_) | Target::Group(_) => ShardId::Catalog,
            Target::Shard(shard) => shard,
        }
    }

    /// This node's copy as it is now. `None` while the shard is being opened.
    pub fn local<'a>(&self, target: impl Into<Target<'a>>) -> Option<Arc<Shard>> {
        let (_node_id, shard) = self.recipient(self.shard_of(target));
        shard
    }

    /// Every shard that is open on this node.
    pub fn local_shards(&self) -> impl Iterator<Item = Arc<Shard>> + use<> {
        self.node.shard().into_iter()
    }

    /// The node id under which the shard runs here, and the shard if it is open. They are read
    /// together, so that a peer's call for a former id cannot reach the shard of the next.
    pub fn recipient(&self, shard: ShardId) -> (u64, Option<Arc<Shard>>) {
        match shard {
            ShardId::Catalog => self.node.id_and_shard(),
        }
    }

    /// What serves other nodes' repairs. It exists before the shard has opened.
    pub fn repairer(&self, shard: ShardId) -> Option<Arc<Repairer>> {
        match shard {
            ShardId::Catalog => self.node.repairer(),
        }
    }

    /// This may wait for ever, so the caller needs a deadline.
    async fn opened(&self, shard: ShardId) -> Arc<Shard> {
        match shard {
            ShardId::Catalog => self.node.wait_for_shard().await,
        }
    }

    fn check_not_stopping(&self) -> Result<(), Error> {
        if self.node.has_reached(Shutdown::Draining) { Err(Error::Stopping) } else { Ok(()) }
    }
}

/// Reading.
impl Router {
    /// The shard, once it is fit for a read of this consistency.
    pub async fn for_read<'a>(
        &self,
        target: impl Into<Target<'a>>,
        consistency: Consistency,
    ) -> Result<Arc<Shard>, Error> {
        self.check_not_stopping()?;
        let id = self.shard_of(target);
        let limit = self.node.timing().leader_wait;
        if consistency == Consistency::Local {
            return timeout(limit, self.opened(id)).await.map_err(|_| Error::Starting);
        }
        loop {
            let shard = timeout(limit, self.opened(id)).await.map_err(|_| Error::NoLeader)?;
            tokio::select! {
                biased;
                caught_up = shard.read_barrier() => return caught_up.map(|()| shard.clone()),
                // The shard is being reopened.
                () = shard.ended() => {}
            }
        }
    }

    /// The shard, for a linearizable read.
    pub async fn latest<'a>(&self, target: impl Into<Target<'a>>) -> Result<Arc<Shard>, Error> {
        self.for_read(target, Consistency::Linearizable).await
    }

    /// What `find` finds in this node's copy of the state. The node may be behind, so `None` is
    /// believed only after a linearizable read.
    pub async fn look_up<T>(
        &self,
        target: Target<'_>,
        find: impl Fn(&ShardState) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        if let Some(found) = self.local(target).and_then(|shard| find(&shard.state())) {
            return Ok(Some(found));
        }
        // Boxed, so that no append carries this future's size.
        let shard = Box::pin(self.latest(target)).await?;
        Ok(find(&shard.state()))
    }
}

/// Finding the leader.
impl Router {
    /// The leaders to try for one request.
    pub fn routes(&self, shard: ShardId) -> impl Routes + use<'_> {
        let deadline = Instant::now() + self.node.timing().leader_wait;
        Leaders { router: self, shard, deadline, tried: None }
    }

    /// Has the shard's leader execute a request.
    pub fn on_leader<R: LeaderRequest>(
        &self,
        shard: ShardId,
        request: R,
    ) -> impl Future<Output = Result<R::Response, Error>> {
        forward::deliver(self.routes(shard), request, self.node.timing().leader_wait)
    }

    /// Like [`Self::on_leader`], with a time limit. For a request that has no deadlines of its own,
    /// and is safe to repeat.
    pub async fn on_leader_in_time<R: LeaderRequest>(
        &self,
        shard: ShardId,
        request: R,
    ) -> Result<R::Response, Error> {
        let limit = self.node.timing().leader_request;
        timeout(limit, self.on_leader(shard, request)).await.unwrap_or(Err(Error::LeaderChanged))
    }
}

struct Leaders<'a> {
    router: &'a Router,
    shard: ShardId,
    deadline: Instant,
    /// The leader that was returned last.
    tried: Option<LeaderState>,
}

impl Routes for Leaders<'_> {
    async fn next(&mut self) -> Result<Route, Error> {
        self.router.check_not_stopping()?;
        let found = async {
            loop {
                let shard = self.router.opened(self.shard).await;
                tokio::select! {
                    biased;
                    found = shard.wait_for_leader(self.tried.as_ref()) => return found,
                    // The shard is being reopened.
                    () = shard.ended() => {}
                }
            }
        };
        let (state, route) = timeout_at(self.deadline, found).await.map_err(|_| Error::NoLeader)?;
        self.tried = Some(state);
        Ok(route)
    }
}
