//! How this node and the cluster are doing.
//!
//! An operator asks when something is wrong, so all of this answers even if a disk or Raft is
//! stuck. The node asks every member about itself, puts the answers side by side, and adds a
//! verdict (`diagnosis`).
//!
//! A status is plain figures with no rules attached, and nodes send it to each other. So it stays
//! in the public API's messages, and has no second set of types.
//!
//! Anyone may ask for the status page and the metrics, as often as they like. So callers share
//! their answers (`shared_runs.rs`), and whatever goes through the state does so on another thread.

mod diagnosis;
mod scrape;
mod shared_runs;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub(crate) use diagnosis::obstacles;
use diagnosis::{ConsumerTroubles, Findings, diagnose};
use futures_util::future::join;
use parking_lot::Mutex;
use raftlog_cluster::router::{Router, ShardId};
use raftlog_cluster::{Cluster, Node, SeedNodes, Shutdown};
use raftlog_proto::v1::{NodeStatus, Role, StatusResponse};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::{DescribeRequest, Description, Laggard};
use raftlog_state::stored::Member;
use shared_runs::{SharedRuns, Turn};
use tokio::time::timeout;

use crate::descriptions::{bare_status, describe_members, leading};
use crate::subscriptions::Subscriptions;

/// The members answer on Raft's thread, so a node asks them no more often than this.
const STATUS_INTERVAL: Duration = Duration::from_millis(25);
/// Counting troubled consumers is followed by a pause that is so many times as long.
const COUNT_PAUSE_FACTOR: u32 = 4;
/// A status waits this long for a new count of troubled consumers, and then makes do with the last.
const COUNT_TIMEOUT: Duration = Duration::from_secs(1);
/// An older count is of no use to a status.
const MAX_COUNT_AGE: Duration = Duration::from_secs(60);

pub struct Status {
    node: Arc<Node>,
    router: Router,
    subscriptions: Arc<Subscriptions>,
    /// Keyed by whether the caller wants the history.
    reports: SharedRuns<bool, StatusResponse>,
    trouble_counts: SharedRuns<(), ConsumerTroubles>,
    last_trouble_count: Mutex<Option<(Instant, ConsumerTroubles)>>,
    scrapes: SharedRuns<Caller, Result<Bytes, std::fmt::Error>>,
}

impl Status {
    pub(crate) fn new(node: Arc<Node>, subscriptions: Arc<Subscriptions>) -> Arc<Self> {
        Arc::new(Self {
            router: Router::new(node.clone()),
            node,
            subscriptions,
            reports: SharedRuns::default(),
            trouble_counts: SharedRuns::default(),
            last_trouble_count: Mutex::default(),
            scrapes: SharedRuns::default(),
        })
    }

    /// Ready means that a linearizable read would succeed now, that the node can count toward a
    /// majority, and that it is not stopping.
    pub async fn check_ready(&self) -> Result<(), Error> {
        if !self.router.latest(ShardId::Catalog).await?.is_reached_by_leader() {
            return Err(Error::OutOfLeadersReach);
        }
        if self.node.has_reached(Shutdown::Leaving) { Err(Error::Stopping) } else { Ok(()) }
    }

    /// Asks every member about itself, and puts the answers side by side.
    pub async fn report(
        self: &Arc<Self>,
        caller: &Caller,
        with_history: bool,
    ) -> Result<StatusResponse, Error> {
        self.node.authenticate(caller)?;
        Ok(self.public_report(with_history).await)
    }

    /// Like [`Self::report`], for the status page. That page is open to all, because it names no
    /// topic.
    pub async fn public_report(self: &Arc<Self>, with_history: bool) -> StatusResponse {
        let status = self.clone();
        let gather = move |turn: Turn| async move {
            // A member that does not answer must not hold up the next status too.
            turn.end_with_pause(STATUS_INTERVAL);
            status.gather(DescribeRequest { history: with_history }).await
        };
        self.reports.join(self.node.client_env(), with_history, gather).await
    }

    async fn gather(self: &Arc<Self>, request: DescribeRequest) -> StatusResponse {
        let Some((cluster, shard)) = self.node.cluster().zip(self.router.local(ShardId::Catalog))
        else {
            let status = self.ask_seeds().await;
            return StatusResponse { verdict: diagnose(&status, &Findings::default()), ..status };
        };
        let ((status, mut findings), troubles) =
            join(self.ask_members(cluster, &shard, request), self.count_troubles()).await;
        findings.consumers = troubles.unwrap_or_default();
        let mut verdict = diagnose(&status, &findings);
        if troubles.is_none() {
            verdict += "; groups and subscriptions are still being checked";
        }
        StatusResponse { verdict, ..status }
    }

    /// `None` if a new count takes too long, and there is no recent one.
    async fn count_troubles(self: &Arc<Self>) -> Option<ConsumerTroubles> {
        let status = self.clone();
        let count = move |turn: Turn| async move {
            let shard = status.router.local(ShardId::Catalog);
            let copy = shard.map(|shard| (shard.clock_ms(), shard.state().clone()));
            let count =
                move || copy.map(|(clock_ms, state)| ConsumerTroubles::count(&state, clock_ms));
            let troubles = status.node.client_env().blocking(count).await.unwrap_or_default();
            *status.last_trouble_count.lock() = Some((Instant::now(), troubles));
            let pause = COUNT_PAUSE_FACTOR * turn.elapsed();
            turn.end_with_pause(pause);
            troubles
        };
        let counting = self.trouble_counts.join(self.node.client_env(), (), count);
        if let Ok(troubles) = timeout(COUNT_TIMEOUT, counting).await {
            return Some(troubles);
        }
        let (counted_at, troubles) = (*self.last_trouble_count.lock())?;
        (counted_at.elapsed() < MAX_COUNT_AGE).then_some(troubles)
    }

    async fn ask_members(
        &self,
        cluster: &Cluster,
        shard: &Shard,
        request: DescribeRequest,
    ) -> (StatusResponse, Findings) {
        let mut members = shard.report().members;
        if members.is_empty() {
            members.clone_from(&cluster.record.initial_members);
        }
        let descriptions = describe_members(&self.router, shard, &members, request).await;
        let named = |laggard: &Laggard| {
            let member = members.iter().find(|member| member.node_id == laggard.node_id)?;
            Some((member.name.clone(), laggard.cause()))
        };
        let laggards = leading(&descriptions).into_iter().flat_map(|leader| &leader.laggards);
        let findings = Findings {
            laggards: laggards.filter_map(named).collect(),
            stray_clocks: shard.peers().stray_clocks(&shard.member().name),
            differing_settings: shard.differing_settings(),
            is_short_of_positions: shard.state().is_short_of_positions(),
            ..Findings::default()
        };
        let cluster_id = cluster.id.to_string();
        (StatusResponse { cluster_id, ..combine(&members, descriptions) }, findings)
    }

    /// Before Raft runs there are no members, only the nodes that the flags list.
    async fn ask_seeds(&self) -> StatusResponse {
        let mut nodes = vec![bare_status(&self.node.member(), Role::Learner)];
        for (name, answer) in SeedNodes::of(&self.node).ask().await {
            nodes.push(match answer {
                Ok(seed) => bare_status(&seed.member, Role::Learner),
                Err(_) => bare_status(&Member { name, ..Member::default() }, Role::Unreachable),
            });
        }
        nodes.sort_by(|left, right| left.name.cmp(&right.name));
        let cluster_id =
            self.node.cluster().map(|cluster| cluster.id.to_string()).unwrap_or_default();
        StatusResponse { cluster_id, nodes, ..StatusResponse::default() }
    }
}

/// Makes one status of the members' descriptions. A member that did not answer has an empty one.
fn combine(members: &[Member], descriptions: Vec<Description>) -> StatusResponse {
    let leading = leading(&descriptions);
    let highest_term = descriptions.iter().map(|description| description.term).max().unwrap_or(0);
    let term = leading.map_or(highest_term, |leader| leader.term);
    let leader_status = leading.and_then(|leader| leader.status.as_ref());
    let is_async = leader_status.is_some_and(|leader| leader.is_async);
    let leader = leader_status.map(|leader| leader.name.clone());
    let differing: Vec<u64> =
        descriptions.iter().flat_map(|description| &description.differing).copied().collect();

    let row = |(member, description): (&Member, Description)| NodeStatus {
        differs: differing.contains(&member.node_id),
        ..description.status.unwrap_or_else(|| bare_status(member, Role::Unreachable))
    };
    let mut nodes: Vec<NodeStatus> = members.iter().zip(descriptions).map(row).collect();
    // A node that is replacing its former self is listed once, as the self that answers.
    nodes.sort_by_key(|node| (node.name.clone(), node.role() == Role::Unreachable));
    nodes.dedup_by(|later, earlier| later.name == earlier.name);

    let entries_through = |index: Option<u64>| index.map_or(0, |index| index + 1);
    let committed =
        nodes.iter().map(|node| entries_through(node.committed_index)).max().unwrap_or(0);
    for node in nodes.iter_mut().filter(|node| node.role() != Role::Unreachable) {
        let stored = if is_async { node.written_index } else { node.flushed_index };
        node.lag = Some(committed.saturating_sub(entries_through(stored)));
    }
    StatusResponse { leader, term, nodes, ..StatusResponse::default() }
}
