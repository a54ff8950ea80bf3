//! How this node and the cluster are doing. All of it answers even if a disk or Raft is stuck.
//!
//! A status is plain figures with no rules attached, and nodes send it to each other. So it stays in
//! the public API's messages, and has no second set of types.
//!
//! Anyone may ask for the status page and the metrics, as often as they like. So callers share their
//! answers, and whatever goes through the state does so on another thread.

mod consumers;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use consumers::{MAX_GROUP_SERIES, MAX_RANKED_POSITIONS, Troubles, worst_lags};
use futures_util::future::{join, join_all};
use parking_lot::Mutex;
use raftlog_cluster::{Cluster, SeedNodes, Shutdown};
use raftlog_proto::v1::{NodeStatus, Role, StatusResponse};
use raftlog_runtime::auth::Caller;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_runtime::metrics::{FollowerGauges, Gauges, ShardGauges};
use raftlog_runtime::net::Meter;
use raftlog_shard::Shard;
use raftlog_shard::peer_api::{DescribeRequest, Description, Laggard};
use raftlog_shard::raft::Follower;
use raftlog_state::stored::Member;
use tokio::time::timeout;

use crate::Broker;
use crate::diagnosis::{Findings, diagnose};
use crate::turns::{SharedRuns, Turn};

/// The members answer on Raft's thread, so a node asks them no more often than this.
const STATUS_INTERVAL: Duration = Duration::from_millis(25);
/// Counting troubled consumers is followed by a pause that is so many times as long.
const COUNT_PAUSE_FACTOR: u32 = 4;
/// A status waits this long for a new count, and then makes do with the last one,
const COUNT_TIMEOUT: Duration = Duration::from_secs(1);
/// unless that is older than this.
const MAX_COUNT_AGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Reports {
    /// By whether they have the history.
    statuses: SharedRuns<bool, StatusResponse>,
    counts: SharedRuns<(), Troubles>,
    last_count: Mutex<Option<(Instant, Troubles)>>,
    scrapes: SharedRuns<Caller, Result<Bytes, std::fmt::Error>>,
}

impl Broker {
    fn shared(&self) -> Arc<Self> {
        self.itself.upgrade().expect("a broker that is borrowed is alive")
    }

    /// Ready means that a linearizable read would succeed now, that the node can count toward a
    /// majority, and that it is not stopping.
    pub async fn check_ready(&self) -> Result<(), Error> {
        if !self.read_barrier().await?.is_reached_by_leader() {
            return Err(Error::OutOfLeadersReach);
        }
        if self.node.has_reached(Shutdown::Leaving) { Err(Error::Stopping) } else { Ok(()) }
    }

    /// Asks every member about itself, and puts the answers side by side.
    pub async fn status(
        &self,
        caller: &Caller,
        with_history: bool,
    ) -> Result<StatusResponse, Error> {
        self.authenticate(caller)?;
        Ok(self.public_status(with_history).await)
    }

    /// The same for the status page, which is open to all because it names no topic.
    pub async fn public_status(&self, with_history: bool) -> StatusResponse {
        let broker = self.shared();
        let gather = move |turn: Turn| async move {
            // A member that does not answer must not hold up the next status too.
            turn.end_with_pause(STATUS_INTERVAL);
            broker.gather_status(DescribeRequest { history: with_history }).await
        };
        self.turns.reports.statuses.join(&self.env, with_history, gather).await
    }

    async fn gather_status(&self, request: DescribeRequest) -> StatusResponse {
        let (Some(cluster), Some(shard)) = (self.node.cluster(), self.node.shard()) else {
            let status = self.ask_seeds().await;
            return StatusResponse { verdict: diagnose(&status, &Findings::default()), ..status };
        };
        let ((status, findings), troubles) =
            join(self.ask_members(cluster, &shard, request), self.count_troubles()).await;
        let Troubles { overtaken_groups, overtaken_subscriptions, full_subscriptions } =
            troubles.unwrap_or_default();
        let findings =
            Findings { overtaken_groups, overtaken_subscriptions, full_subscriptions, ..findings };
        let mut verdict = diagnose(&status, &findings);
        if troubles.is_none() {
            verdict += "; groups and subscriptions are still being checked";
        }
        StatusResponse { verdict, ..status }
    }

    async fn count_troubles(&self) -> Option<Troubles> {
        let broker = self.shared();
        let count = move |turn: Turn| async move {
            let shard = broker.node.shard();
            let copy = shard.map(|shard| (shard.clock_ms(), shard.state().clone()));
            let count = move || copy.map(|(clock_ms, state)| Troubles::count(&state, clock_ms));
            let troubles = broker.env.blocking(count).await.unwrap_or_default();
            *broker.turns.reports.last_count.lock() = Some((Instant::now(), troubles));
            let pause = COUNT_PAUSE_FACTOR * turn.elapsed();
            turn.end_with_pause(pause);
            troubles
        };
        let Reports { counts, last_count, .. } = &self.turns.reports;
        timeout(COUNT_TIMEOUT, counts.join(&self.env, (), count)).await.ok().or_else(|| {
            let (counted_at, troubles) = (*last_count.lock())?;
            (counted_at.elapsed() < MAX_COUNT_AGE).then_some(troubles)
        })
    }

    /// This node's own answer.
    pub async fn describe(&self, request: DescribeRequest) -> Description {
        let node = &self.node;
        let versions = Some(node.versions());
        let Some(shard) = node.shard() else {
            let status = Some(bare_status(&node.member(), Role::Learner));
            return Description { status, is_unready: true, versions, ..Description::default() };
        };
        let has_quorum = shard.report().role == Role::Leader
            && timeout(self.timing().round_trip, shard.has_quorum()).await == Ok(true);
        // In this order, no figure can be ahead of one that it follows.
        let applied = shard.applied();
        let report = shard.report();
        let progress = shard.log_progress();
        let dynamic = node.dynamic().clone();
        let mut status = NodeStatus {
            is_async: shard.is_async(),
            is_damaged: shard.has_unrepaired_damage(),
            disk: Some(shard.disk()),
            written_index: progress.written.map(|index| index.0),
            flushed_index: progress.flushed.map(|index| index.0),
            committed_index: report.committed,
            applied_index: applied.map(|index| index.0),
            ..bare_status(shard.member(), report.role)
        };
        node.metrics().describe_appends(&mut status, request.history);
        let peers = shard.followers().into_iter().map(|follower| follower.peer);
        Description {
            status: Some(status),
            term: report.term,
            has_quorum,
            differing: peers.filter(|peer| peer.differs()).map(|peer| peer.id).collect(),
            is_unready: node.has_reached(Shutdown::Leaving),
            prefers_another: dynamic.prefers_another_to(&shard.member().name),
            versions,
            laggards: shard.laggards(),
            deleted_before: shard.deleted_before().0,
            short_of_room: if has_quorum { shard.short_of_room() } else { Vec::new() },
        }
    }

    /// That of a member that does not answer is empty.
    pub(crate) async fn describe_members(
        &self,
        shard: &Shard,
        members: &[Member],
        request: DescribeRequest,
    ) -> Vec<Description> {
        let ask = async |member: &Member| {
            if member.node_id == shard.member().node_id {
                return self.describe(request).await;
            }
            shard.peers().get(member).describe(request).await.unwrap_or_default()
        };
        join_all(members.iter().map(ask)).await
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
        let descriptions = self.describe_members(shard, &members, request).await;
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
        (
            StatusResponse {
                cluster_id: cluster.id.to_string(),
                ..combine(&members, descriptions)
            },
            findings,
        )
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
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let cluster_id =
            self.node.cluster().map(|cluster| cluster.id.to_string()).unwrap_or_default();
        StatusResponse { cluster_id, nodes, ..StatusResponse::default() }
    }

    /// The metrics, as OpenMetrics text. The groups of a topic are named only to a caller who may know
    /// of them. Scrapes that share a text count it once, on the `meter` of the first.
    pub async fn scrape(
        &self,
        caller: Caller,
        meter: Arc<Meter>,
    ) -> Result<Bytes, std::fmt::Error> {
        let broker = self.shared();
        let scrape = move |turn: Turn| async move {
            let env = broker.env.clone();
            let render = move || broker.node.metrics().counters.render(broker.gauges(&caller));
            let text = env.blocking(render).await;
            let pause = turn.elapsed();
            turn.end_with_pause(pause);
            Ok(meter.until_sent(text?.into()))
        };
        self.turns.reports.scrapes.join(&self.env, caller, scrape).await
    }

    fn gauges(&self, caller: &Caller) -> Gauges {
        let env = self.node.env();
        let certificate = self.node.security().tls();
        Gauges {
            page_faults: env.page_faults(),
            client_memory_bytes: self.memory.used_bytes(),
            certificate_valid_seconds: certificate.map(|tls| tls.expires_at - env.unix_ms() / 1000),
            has_outdated_secrets: self.node.security().is_outdated(),
            shard: self.node.shard().map(|shard| self.shard_gauges(caller, &shard)),
        }
    }

    fn shard_gauges(&self, caller: &Caller, shard: &Shard) -> ShardGauges {
        let access = self.authenticate(caller).ok();
        let state = shard.state().clone();
        let shown = access.iter().flat_map(|access| {
            let positions = state.positions_after(None).take(MAX_RANKED_POSITIONS);
            positions.filter(|position| access.shows_position(&position.group, &position.topic))
        });
        let (groups, omitted_positions) = worst_lags(shown, MAX_GROUP_SERIES);
        let producers = state.producer_counts();
        let open_transactions = state.schedule.held_count();
        let delayed_batches = state.schedule.len() - open_transactions;
        let report = shard.report();
        let is_leader = report.role == Role::Leader;
        let follower_gauges = |Follower { peer, lag, .. }| FollowerGauges {
            name: peer.name.clone(),
            lag_entries: lag,
            differs: peer.differs(),
            disk: peer.disk(),
        };
        ShardGauges {
            is_leader: is_leader && !shard.is_cut_off(),
            term: report.term,
            cluster_version: self.node.active_version(),
            oldest_unanswered: shard.oldest_unanswered(),
            delayed_batches,
            open_transactions,
            erasures: state.erasures.len(),
            positions: state.positions.len(),
            remembered_producers: producers.remembered,
            forgotten_producer_names: producers.forgotten_names,
            is_short_of_room: is_leader && !shard.short_of_room().is_empty(),
            log_bytes: shard.log_bytes(),
            disk: shard.disk(),
            groups,
            omitted_positions,
            subscriptions: access.map_or_else(Vec::new, |access| {
                self.subscription_gauges(&access, &state, shard.clock_ms())
            }),
            followers: shard
                .followers()
                .into_iter()
                .filter(|_| is_leader)
                .map(follower_gauges)
                .collect(),
        }
    }
}

fn bare_status(member: &Member, role: Role) -> NodeStatus {
    NodeStatus {
        name: member.name.clone(),
        address: member.client_address.clone(),
        role: role.into(),
        ..NodeStatus::default()
    }
}

pub(crate) fn leading(descriptions: &[Description]) -> Option<&Description> {
    descriptions.iter().filter(|it| it.has_quorum).max_by_key(|it| it.term)
}

/// Makes one status of each member's description. That of a member that did not answer is empty.
fn combine(members: &[Member], descriptions: Vec<Description>) -> StatusResponse {
    let leading = leading(&descriptions);
    let highest_term = descriptions.iter().map(|it| it.term).max().unwrap_or(0);
    let term = leading.map_or(highest_term, |leader| leader.term);
    let leader = leading.and_then(|leader| leader.status.as_ref());
    let is_async = leader.is_some_and(|leader| leader.is_async);
    let leader = leader.map(|leader| leader.name.clone());
    let differing: Vec<u64> = descriptions.iter().flat_map(|it| it.differing.clone()).collect();

    let row = |(member, description): (&Member, Description)| NodeStatus {
        differs: differing.contains(&member.node_id),
        ..description.status.unwrap_or_else(|| bare_status(member, Role::Unreachable))
    };
    let mut nodes: Vec<NodeStatus> = members.iter().zip(descriptions).map(row).collect();
    // A node that is replacing its former self is listed once.
    nodes.sort_by_key(|node| (node.name.clone(), node.role() == Role::Unreachable));
    nodes.dedup_by(|a, b| a.name == b.name);

    let count = |index: Option<u64>| index.map_or(0, |index| index + 1);
    let committed = nodes.iter().map(|node| count(node.committed_index)).max().unwrap_or(0);
    for node in nodes.iter_mut().filter(|node| node.role() != Role::Unreachable) {
        let held = if is_async { node.written_index } else { node.flushed_index };
        node.lag = Some(committed.saturating_sub(count(held)));
    }
    StatusResponse { leader, term, nodes, ..StatusResponse::default() }
}
