//! The connections to one other node, and what is known of its health.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use raftlog_client::net::Traffic;
use raftlog_proto::v1::Disk;
use raftlog_runtime::env::{Env, Instant};
use raftlog_runtime::timing::Timing;
use raftlog_state::stored::ArchiveFile;
use raftlog_state::stored::Member;
use raftlog_state::version::Version;
use raftlog_store::snapshot::MAX_SNAPSHOT_BYTES;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::peer_api::consensus_client::ConsensusClient;
use crate::peer_api::discovery_client::DiscoveryClient;
use crate::peer_api::relay_client::RelayClient;
use crate::peer_api::{
    DescribeRequest, Description, Empty, FetchRequest, FetchResponse, FileRange, Introduction,
    Marker, NewFile, ProtocolAddresses, SharedSettings,
};
use crate::peers::dial::Dialer;
use crate::peers::header::{ClusterId, PeerHeader, VersionHeader};

pub type Discovery = DiscoveryClient<InterceptedService<Channel, VersionHeader>>;

impl Dialer {
    /// A client of whichever node is at an address.
    pub fn discovery(&self, address: &str) -> Discovery {
        let channel = self.channel(address, self.timing.control_stall, Arc::default());
        discovery_on(channel, VersionHeader(self.active_version.clone()))
    }
}

fn discovery_on(channel: Channel, versions: VersionHeader) -> Discovery {
    DiscoveryClient::with_interceptor(channel, versions)
        .max_decoding_message_size(MAX_SNAPSHOT_BYTES)
}

/// The innermost cause of a failed call. The outer ones say only "transport error".
fn cause_of(status: &Status) -> String {
    if status.code() == tonic::Code::Unimplemented {
        return "that is not a node's peer port".to_owned();
    }
    let causes = std::iter::successors(std::error::Error::source(status), |error| error.source());
    causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string)
}

/// A call's answer, or why there was none, in words for the log.
pub async fn answer_within<T>(
    timeout: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, String> {
    match tokio::time::timeout(timeout, call).await {
        Ok(answer) => answer.map(Response::into_inner).map_err(|status| cause_of(&status)),
        Err(_) => Err("no answer".to_owned()),
    }
}

type Addressed = InterceptedService<Channel, PeerHeader>;

/// One other member. Clones share the connections and all that is known of the member.
#[derive(Clone, Debug)]
pub struct Peer(Arc<Link>);

/// What the clones of a [`Peer`] share.
#[derive(Debug)]
pub struct Link {
    pub id: u64,
    pub name: String,
    header: PeerHeader,
    timing: Timing,
    /// The address that the membership last had for the peer.
    recorded: Mutex<String>,
    channels: Mutex<Channels>,
    /// The last call got an answer.
    in_reach: AtomicBool,
    /// The peer has been found to lack entries that it had flushed, so its node id counts no more.
    has_lost_data: AtomicBool,
    /// The peer's digest was not this node's, when they were last compared.
    differs: AtomicBool,
    /// When the peer last said that it was handing over leadership.
    resigned_at: Mutex<Option<Instant>>,
    /// From the latest answer to a heartbeat, with the time of that answer.
    disk: Mutex<Option<(Instant, Disk)>>,
    /// How far the peer's wall clock was ahead of this node's, if it answered the last greeting.
    clock_ahead_ms: Mutex<Option<i64>>,
    greeting: Mutex<Option<Greeting>>,
    /// From the latest answer to a heartbeat. It stays 0 for a peer of version 2.
    log_room_bytes: AtomicU64,
    /// `None` unless the peer answered the last greeting.
    protocols: Mutex<Option<ProtocolAddresses>>,
    /// When the peer was last sent a snapshot, unless it has caught up since.
    overtaken_at: Mutex<Option<Instant>>,
}

/// What a member said when it last answered a greeting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Greeting {
    /// `None` only from a peer of version 2.
    pub settings: Option<SharedSettings>,
}

#[derive(Debug)]
struct Channels {
    address: String,
    /// Two connections, so that a heartbeat or a vote never waits behind megabytes of entries.
    control: Channel,
    bulk: Channel,
    received_in_bulk: Arc<Traffic>,
}

impl Channels {
    fn to(dialer: &Dialer, address: &str) -> Self {
        let received_in_bulk = Arc::<Traffic>::default();
        Self {
            address: address.to_owned(),
            control: dialer.channel(address, dialer.timing.control_stall, Arc::default()),
            bulk: dialer.channel(address, dialer.timing.bulk_stall, received_in_bulk.clone()),
            received_in_bulk,
        }
    }
}

impl Peer {
    pub(super) fn new(
        dialer: &Dialer,
        cluster_id: &ClusterId,
        member: &Member,
        address: &str,
    ) -> Self {
        Self(Arc::new(Link {
            id: member.node_id,
            name: member.name.clone(),
            header: PeerHeader {
                cluster_id: cluster_id.to_header(),
                node_id: member.node_id,
                versions: VersionHeader(dialer.active_version.clone()),
            },
            timing: dialer.timing,
            recorded: Mutex::new(member.peer_address.clone()),
            channels: Mutex::new(Channels::to(dialer, address)),
            in_reach: AtomicBool::new(true),
            has_lost_data: AtomicBool::new(false),
            differs: AtomicBool::new(false),
            resigned_at: Mutex::default(),
            disk: Mutex::default(),
            clock_ahead_ms: Mutex::default(),
            greeting: Mutex::default(),
            log_room_bytes: AtomicU64::new(0),
            protocols: Mutex::default(),
            overtaken_at: Mutex::new(None),
        }))
    }

    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl std::ops::Deref for Peer {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.0
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Peer {}

impl Link {
    pub fn address(&self) -> String {
        self.channels.lock().address.clone()
    }

    /// Notes the address that the membership has for the peer, and returns whether it has changed.
    pub(super) fn record_address(&self, address: &str) -> bool {
        let mut recorded = self.recorded.lock();
        let is_news = *recorded != address;
        address.clone_into(&mut recorded);
        is_news
    }

    pub(super) fn move_to(&self, dialer: &Dialer, address: &str) {
        let mut channels = self.channels.lock();
        if channels.address != address {
            tracing::info!(peer = %self.name, %address, "peer has a new address");
            *channels = Channels::to(dialer, address);
        }
    }

    pub fn discovery(&self) -> Discovery {
        discovery_on(self.channels.lock().bulk.clone(), self.header.versions.clone())
    }

    async fn hello(&self) -> Result<Introduction, String> {
        let mut client =
            discovery_on(self.channels.lock().control.clone(), self.header.versions.clone());
        let answer = answer_within(self.timing.control_stall, client.hello(Empty {})).await;
        let introduction = answer.as_ref().ok();
        *self.protocols.lock() = introduction.and_then(|said| said.protocols.clone());
        answer
    }

    /// Asks the peer for the cluster's time.
    pub async fn unix_ms(&self) -> Option<i64> {
        let introduction = self.hello().await.ok()?;
        // A peer of version 2 tells only its wall clock, and goes by that.
        introduction.cluster_ms.or(introduction.unix_ms)
    }

    /// Where the peer serves other protocols. A peer that did not answer the last greeting is asked
    /// now, and gets `timeout` to answer.
    pub async fn protocols(&self, timeout: Duration) -> Option<ProtocolAddresses> {
        let known = self.protocols.lock().clone();
        match known {
            Some(known) => Some(known),
            None => {
                let answer = tokio::time::timeout(timeout, self.hello()).await.ok()?;
                answer.ok()?.protocols
            }
        }
    }

    /// Opens the control connection if it is not open, and learns the member's clock and settings.
    pub(crate) async fn greet(&self, env: &Env) {
        let earliest_ms = env.wall_clock_ms();
        // Any node at the address may answer.
        let is_the_member = |answer: &Introduction| {
            answer.member.as_ref().is_some_and(|member| member.name == self.name)
        };
        let answer = self.hello().await.ok().filter(is_the_member);
        let latest_ms = env.wall_clock_ms().max(earliest_ms);
        let peer_ms = answer.as_ref().and_then(|answer| answer.unix_ms);
        if let Some(peer_ms) = peer_ms {
            env.clock().note_reading(&self.name, peer_ms);
        }
        if let Some(Introduction { settings, .. }) = answer {
            *self.greeting.lock() = Some(Greeting { settings });
        }
        // The peer read its clock at some time during the call, so only a difference that lies
        // outside that span is certain.
        let ahead_ms = |peer_ms: i64| peer_ms.saturating_sub(peer_ms.clamp(earliest_ms, latest_ms));
        *self.clock_ahead_ms.lock() = peer_ms.map(ahead_ms);
    }

    pub(crate) fn greeting(&self) -> Option<Greeting> {
        *self.greeting.lock()
    }

    pub(super) fn clock_ahead_ms(&self) -> Option<i64> {
        *self.clock_ahead_ms.lock()
    }

    /// Asks the peer for entries. A late answer is waited for as long as it keeps arriving.
    pub(crate) async fn fetch(&self, request: FetchRequest) -> Option<FetchResponse> {
        let received = self.channels.lock().received_in_bulk.clone();
        let mut client = self.discovery();
        let answer = received.timeout_unless_flowing(self.timing.disk_call, client.fetch(request));
        answer.await?.ok().map(Response::into_inner)
    }

    /// Asks the peer about itself. `None` if it does not answer soon.
    pub async fn describe(&self, request: DescribeRequest) -> Option<Description> {
        let mut relay = self.urgent_relay();
        let answer = tokio::time::timeout(self.timing.describe, relay.describe(request)).await;
        answer.ok()?.ok().map(Response::into_inner)
    }

    /// Returns once no binary that is older than `version` can open the peer's directory.
    pub(crate) async fn store_marker(&self, version: Version) -> Result<(), String> {
        let marker = Marker { version: version.number() };
        answer_within(self.timing.disk_call, self.urgent_relay().store_marker(marker))
            .await
            .map(drop)
    }

    /// Returns once the peer has the file. That may take any time, on a slow link.
    pub(crate) async fn keep_file(&self, file: NewFile) -> Result<(), Status> {
        self.urgent_relay().keep_file(file).await.map(drop)
    }

    pub(crate) async fn check_object(&self, file: ArchiveFile) -> Result<(), Status> {
        self.urgent_relay().check_object(file).await.map(drop)
    }

    /// A late answer is waited for as long as anything keeps arriving.
    pub(crate) async fn read_file(&self, range: FileRange) -> Result<Bytes, Status> {
        let received = self.channels.lock().received_in_bulk.clone();
        let mut relay = self.relay();
        let answer =
            received.timeout_unless_flowing(self.timing.disk_call, relay.read_file(range)).await;
        Ok(answer
            .unwrap_or_else(|| Err(Status::deadline_exceeded("no answer")))?
            .into_inner()
            .content)
    }

    pub(crate) fn control(&self) -> ConsensusClient<Addressed> {
        ConsensusClient::with_interceptor(self.channels.lock().control.clone(), self.header.clone())
    }

    pub(crate) fn bulk(&self) -> ConsensusClient<Addressed> {
        ConsensusClient::with_interceptor(self.channels.lock().bulk.clone(), self.header.clone())
    }

    pub(super) fn relay(&self) -> RelayClient<Addressed> {
        RelayClient::with_interceptor(self.channels.lock().bulk.clone(), self.header.clone())
    }

    /// For small calls that must get through while the bulk connection is full.
    pub(super) fn urgent_relay(&self) -> RelayClient<Addressed> {
        RelayClient::with_interceptor(self.channels.lock().control.clone(), self.header.clone())
    }

    pub(crate) fn has_lost_data(&self) -> bool {
        self.has_lost_data.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_data_lost(&self) {
        self.has_lost_data.store(true, Ordering::Relaxed);
    }

    pub(crate) fn overtaken_at(&self) -> Option<Instant> {
        *self.overtaken_at.lock()
    }

    pub(crate) fn note_overtaken(&self) {
        if self.overtaken_at.lock().replace(Instant::now()).is_none() {
            tracing::warn!(peer = %self.name, "retention has overtaken the follower: sending it a snapshot");
        }
    }

    pub(crate) fn note_caught_up(&self) {
        *self.overtaken_at.lock() = None;
    }

    /// How long ago the peer last said that it was handing over leadership.
    pub fn resigned_ago(&self) -> Option<Duration> {
        self.resigned_at.lock().map(|at| at.elapsed())
    }

    pub fn mark_resigned(&self) {
        *self.resigned_at.lock() = Some(Instant::now());
    }

    /// Whether the peer's digest was not this node's, when they were last compared.
    pub fn differs(&self) -> bool {
        self.differs.load(Ordering::Relaxed)
    }

    pub(crate) fn set_differs(&self, differs: bool, entry: u64) {
        let differed_before = self.differs.swap(differs, Ordering::Relaxed);
        if differs && !differed_before {
            let advice = "keep both folders, and compare what the two nodes read with --local";
            tracing::error!(peer = %self.name, entry, "the replicas differ: {advice}");
        }
    }

    pub(crate) fn set_disk(&self, disk: Disk) {
        *self.disk.lock() = Some((Instant::now(), disk));
    }

    pub(crate) fn set_log_room_bytes(&self, bytes: u64) {
        self.log_room_bytes.store(bytes, Ordering::Relaxed);
    }

    /// What the peer's log can take without another segment.
    pub(crate) fn log_room_bytes(&self) -> u64 {
        self.log_room_bytes.load(Ordering::Relaxed)
    }

    /// What the peer said of its disk, if it is still answering heartbeats.
    pub fn disk(&self) -> Option<Disk> {
        let is_recent = |answered_at: &Instant| answered_at.elapsed() < self.timing.answer_lifetime;
        let (answered_at, disk) = self.disk.lock().filter(|(at, _)| is_recent(at))?;
        // The last known flush has grown older since, and must not pass for a recent one.
        let age_us = answered_at.elapsed().as_micros() as u64;
        Some(Disk {
            flushed_ago_us: disk.flushed_ago_us.map(|ago| ago.saturating_add(age_us)),
            ..disk
        })
    }

    /// Unwraps an answer, and logs when the peer goes out of reach or comes back.
    pub(crate) fn note<T>(&self, answer: Result<Response<T>, Status>) -> Result<T, Status> {
        let was_in_reach = self.in_reach.swap(answer.is_ok(), Ordering::Relaxed);
        if was_in_reach != answer.is_ok() {
            self.disk.lock().take_if(|_| answer.is_err());
            let peer = &self.name;
            let address = self.address();
            match answer.as_ref().map_err(cause_of) {
                Ok(_) => tracing::info!(%peer, %address, "peer is in reach"),
                Err(cause) => tracing::warn!(%peer, %address, cause, "peer is out of reach"),
            }
        }
        answer.map(Response::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer_that_has_just_flushed() -> Peer {
        let peer = crate::peers::Peers::for_test().get(&Member::default());
        peer.set_disk(Disk { flushed_ago_us: Some(7), ..Disk::default() });
        peer
    }

    #[tokio::test(start_paused = true)]
    async fn a_followers_last_flush_ages_with_the_report_of_it() {
        let peer = peer_that_has_just_flushed();
        tokio::time::advance(Duration::from_millis(50)).await;
        assert_eq!(peer.disk().unwrap().flushed_ago_us, Some(50_007));
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_followers_disk_is_unknown() {
        let peer = peer_that_has_just_flushed();
        tokio::time::advance(Timing::default().answer_lifetime).await;
        assert_eq!(peer.disk(), None);
    }
}
