//! openraft's own storage suite, and snapshots between replicas in one process.

use futures_util::stream;
use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use prost::Message;
use raftlog_core::simulation::{Call, SimulatedDisk};
use raftlog_core::{DataDir, Offset, PartitionId};
use raftlog_proto::v1::{AppendRequest, Producer, Record};
use raftlog_runtime::env::Instant;
use raftlog_runtime::stage::Stage;
use raftlog_state::entry::append::{AppendCommand, EntryBuffer};
use raftlog_state::entry::command::control_body;
use raftlog_state::stored::{self, Trim, control};
use raftlog_state::version::SharedVersion;
use raftlog_state::{Applied, ShardState};
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use super::types::{NodeInfo, Types};
use super::*;
use crate::peer_api::consensus_server::ConsensusServer;
use crate::raft::tracker::ProposalTracker;

const TIMEOUT: Duration = Duration::from_secs(60);

struct OnDisk;

impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<Types>> {
        let root = tempfile::tempdir().unwrap();
        let storage = Storage::for_test(&DataDir::open(root.path()).unwrap()).await;
        let repairer = Repairer::new(storage.clone(), Peers::for_test());
        let (store, resumed_from) =
            Store::open(storage.clone(), SharedVersion::default(), Arc::default()).unwrap();
        let machine = StateMachine::new(store, &resumed_from).unwrap();
        Ok((root, LogStore::new(storage, repairer), machine))
    }
}

#[tokio::test]
async fn the_stores_pass_openrafts_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}

async fn serve(node_id: u64, dir: &DataDir) -> (Arc<Replica>, Member) {
    let storage = Storage::for_test(dir).await;
    let peers = Peers::for_test();
    let repairer = Repairer::new(storage.clone(), peers.clone());
    let (store, resumed_from) =
        Store::open(storage, peers.active_version().clone(), Arc::default()).unwrap();
    let replica = Replica::start(node_id, store, &resumed_from, repairer, peers).await.unwrap();
    let incoming =
        TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap().with_nodelay(Some(true));
    let peer_address = incoming.local_addr().unwrap().to_string();
    let service = replica.consensus_service();
    // A leader asks a follower to describe itself before it sends a snapshot.
    let describe = async |request: axum::extract::Request| {
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        let answer = tower::service_fn(async |_| Ok(tonic::Response::new(())));
        tonic::server::Grpc::new(codec).unary(answer, request).await
    };
    let routes = tonic::service::Routes::new(ConsensusServer::new(service)).into_axum_router();
    let routes = routes.route("/raftlog.peer.Relay/Describe", axum::routing::post(describe));
    tokio::spawn(Server::builder().add_routes(routes.into()).serve_with_incoming(incoming));
    (replica, Member { node_id, name: node_id.to_string(), peer_address, ..Member::default() })
}

async fn shut_down(replica: &Replica) {
    replica.stop().await.unwrap();
    replica.storage().env.shut_down().await;
    replica.store.log().close().unwrap();
}

async fn append(leader: &Replica, sequence: u64) -> Applied {
    let request = AppendRequest {
        topic: "t".into(),
        records: vec![Record { value: format!("{sequence:500}").into(), ..Record::default() }],
        producer: Some(Producer { id: "p".into(), sequence }),
        ..AppendRequest::default()
    };
    let timestamp_ms = 0;
    commit(leader, EntryBuffer::of(&request.encode_to_vec()).finish(timestamp_ms, sequence)).await
}

async fn commit(leader: &Replica, body: Bytes) -> Applied {
    let tracker = ProposalTracker::new(Instant::now(), Stage::Apply, None);
    leader.submit(body, Flush::Now, None, [tracker.clone()].into_iter().collect()).await;
    tracker.settled().await;
    tracker.marks().applied.unwrap()
}

/// The entry that holds this offset of the only partition.
fn entry_of(replica: &Replica, offset: u64) -> LogIndex {
    let max_batches = 1;
    replica.store.index.find(PartitionId(0), Offset(offset), max_batches).unwrap()[0].batch.entry
}

/// The partition's first offset, and the sequence stored at each offset from there on.
fn retained(replica: &Replica) -> (u64, Vec<u64>) {
    let partition = replica.store.state().partition("t").cloned().unwrap();
    let sequence_at = |offset| {
        let body = replica.storage().entry(entry_of(replica, offset)).unwrap().unwrap().body;
        AppendCommand::parse(&body).unwrap().request.producer.unwrap().sequence
    };
    (partition.first.0, (partition.first.0..partition.end.0).map(sequence_at).collect())
}

async fn sole_leader(dir: &DataDir) -> Arc<Replica> {
    let (leader, founder) = serve(1, dir).await;
    leader.initialize(vec![founder]).await.unwrap();
    leader.watch_leader().wait_for(|state| state.leader == Leader::Local).await.unwrap();
    leader
}

/// Returns the index of the entry that adds the learner, without waiting for it to catch up.
async fn add_learner(leader: &Replica, node_id: u64, learner: NodeInfo) -> u64 {
    let waits_for_it = false;
    leader.raft.add_learner(node_id, learner, waits_for_it).await.unwrap().log_id.index
}

/// A leader that retains offsets 20 to 49, and a node that began blank after the leader's purge.
async fn caught_up_from_a_snapshot(dirs: &[DataDir; 2]) -> [Arc<Replica>; 2] {
    let leader = sole_leader(&dirs[0]).await;
    for sequence in 0..30 {
        append(&leader, sequence).await;
    }
    let trim = Trim {
        through: entry_of(&leader, 19).0,
        partitions: vec![0],
        first_offsets: vec![20],
        last_origin: None,
    };
    commit(&leader, control_body(control::Kind::Trim(trim))).await;
    let wait = leader.raft.wait(Some(TIMEOUT));
    wait.metrics(|metrics| metrics.purged.is_some(), "a purge").await.unwrap();
    assert_eq!(retained(&leader).0, 20);
    for sequence in 30..50 {
        append(&leader, sequence).await;
    }

    let (blank, member) = serve(2, &dirs[1]).await;
    let info = convert::node_infos(vec![member]).remove(&2).unwrap();
    let added = add_learner(&leader, 2, info).await;
    let wait = blank.raft.wait(Some(TIMEOUT));
    wait.applied_index_at_least(Some(added), "catching up").await.unwrap();
    [leader, blank]
}

#[tokio::test]
async fn a_node_that_begins_with_a_snapshot_gets_every_retained_record() {
    let dirs = [DataDir::in_memory(), DataDir::in_memory()];
    for replica in caught_up_from_a_snapshot(&dirs).await {
        assert_eq!(retained(&replica), (20, (20..50).collect()));
    }
}

#[tokio::test]
async fn a_restart_on_a_snapshot_loses_nothing() {
    let dirs = [DataDir::in_memory(), DataDir::in_memory()];
    let replicas = caught_up_from_a_snapshot(&dirs).await;
    let state = replicas[0].store.state().to_stored();
    for (node_id, (replica, dir)) in (1..).zip(replicas.into_iter().zip(&dirs)) {
        shut_down(&replica).await;
        let (restarted, _) = serve(node_id, dir).await;
        assert_eq!(retained(&restarted), (20, (20..50).collect()));
        assert_eq!(restarted.store.state().to_stored(), state, "producers outlive their records");
    }
}

#[tokio::test]
async fn dead_segments_are_purged_though_one_run_of_the_index_reaches_past_them() {
    let leader = sole_leader(&DataDir::in_memory()).await;
    for sequence in 0..30 {
        append(&leader, sequence).await;
    }
    let disk = SimulatedDisk::default();
    let dir = disk.open_data_dir("/data".as_ref()).unwrap();
    let (learner, member) = serve(2, &dir).await;
    let (release_writes, released) = std::sync::mpsc::channel::<()>();
    let released = Mutex::new(released);
    disk.intercept(move |call, path| {
        let is_segment = path.extension().is_some_and(|kind| kind == "seg" || kind == "spare");
        if is_segment && matches!(call, Call::Write) {
            released.lock().recv().ok();
        }
        Ok(())
    });
    let info = convert::node_infos(vec![member]).remove(&2).unwrap();
    let last_unwritten = add_learner(&leader, 2, info).await;
    let wait = learner.raft.wait(Some(TIMEOUT));
    wait.applied_index_at_least(Some(last_unwritten), "catching up").await.unwrap();
    drop(release_writes);
    learner.storage().flush_or_reopen().await.unwrap();

    let trim = Trim {
        through: entry_of(&leader, 19).0,
        partitions: vec![0],
        first_offsets: vec![20],
        last_origin: None,
    };
    commit(&leader, control_body(control::Kind::Trim(trim))).await;
    wait.metrics(|metrics| metrics.purged.is_some(), "a purge").await.unwrap();
    assert_eq!(learner.store.index.run_ends(), [LogIndex(last_unwritten)]);
    assert_eq!(retained(&learner), (20, (20..30).collect()));

    shut_down(&learner).await;
    assert_eq!(retained(&serve(2, &dir).await.0), (20, (20..30).collect()));
}

/// A follower that answers nothing. For each replication stream, it yields what closes with that stream.
fn stuck_follower() -> (NodeInfo, mpsc::UnboundedReceiver<oneshot::Receiver<()>>) {
    let (opened, streams) = mpsc::unbounded_channel();
    let replicate = async move |request: axum::extract::Request| {
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        let never_answer = tower::service_fn(move |requests: tonic::Request<_>| {
            let (is_open, closed) = oneshot::channel();
            opened.send(closed).ok();
            let answers = stream::once(async move {
                let _until_the_leader_hangs_up = (is_open, requests);
                std::future::pending().await
            });
            std::future::ready(Ok(tonic::Response::new(answers)))
        });
        tonic::server::Grpc::new(codec).streaming(never_answer, request).await
    };
    let path = "/raftlog.peer.Consensus/Replicate";
    let routes = axum::Router::new().route(path, axum::routing::post(replicate));
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let peer_address = incoming.local_addr().unwrap().to_string();
    tokio::spawn(Server::builder().add_routes(routes.into()).serve_with_incoming(incoming));
    (NodeInfo { peer_address, ..NodeInfo::default() }, streams)
}

/// A leader whose learner 2 is stuck, and what closes with the stream to that learner.
async fn leader_with_a_stuck_stream() -> (Arc<Replica>, oneshot::Receiver<()>) {
    let leader = sole_leader(&DataDir::in_memory()).await;
    let (follower, mut streams) = stuck_follower();
    add_learner(&leader, 2, follower).await;
    (leader, streams.recv().await.unwrap())
}

#[tokio::test]
async fn a_leader_whose_successor_never_stands_is_elected_again() {
    let (leader, _) = leader_with_a_stuck_stream().await;
    let mut changes = leader.watch_leader();
    let resigned_term = changes.borrow().term;
    leader.resign_for(&leader.peers.by_id(2).unwrap()).await;
    let leads_again =
        changes.wait_for(|state| state.term > resigned_term && state.leader == Leader::Local);
    tokio::time::timeout(TIMEOUT, leads_again).await.expect("a new term").unwrap();
    assert!(matches!(append(&leader, 0).await, Applied::New(..)));
}

#[tokio::test]
async fn a_stream_that_gets_no_answer_ends_when_its_follower_is_removed() {
    let (leader, closed) = leader_with_a_stuck_stream().await;
    assert!(leader.change_membership(MembershipChange::RemoveLearners([2].into())).await);
    tokio::time::timeout(TIMEOUT, closed).await.expect("the stream ends").unwrap_err();
}

#[tokio::test]
async fn a_stream_that_gets_no_answer_ends_when_its_leader_stops() {
    let (leader, closed) = leader_with_a_stuck_stream().await;
    leader.stop().await.unwrap();
    tokio::time::timeout(TIMEOUT, closed).await.expect("the stream ends").unwrap_err();
}

/// An encoded checkpoint with a member, a partition and a producer.
fn small_checkpoint() -> Vec<u8> {
    let batch = stored::RememberedBatch { entry: 3, records: 1, ..Default::default() };
    let producer = stored::Producer { id: "p".into(), batches: vec![batch], ..Default::default() };
    let partition = stored::Partition {
        name: "t".into(),
        end_offset: 1,
        last_timestamp_ms: 5,
        ..Default::default()
    };
    let state = stored::ShardState {
        partitions: vec![partition],
        producers: vec![producer],
        ..Default::default()
    };
    let membership = stored::Membership {
        members: vec![Member { node_id: 1, name: "n1".into(), ..Member::default() }],
        voters: vec![stored::Voters { node_ids: vec![1] }],
    };
    Checkpoint { membership: Some(membership), state: Some(state), ..Checkpoint::default() }
        .encode_to_vec()
}

proptest::proptest! {
    /// The envelope's checksum keeps such bytes out. Even so, they must not panic the node, and
    /// what the node makes of them must be a state that it can store and load again unchanged.
    #[test]
    fn a_checkpoint_with_any_bytes_changed_is_refused_or_loads_as_a_stable_state(
        changes in proptest::collection::vec(proptest::prelude::any::<(usize, u8)>(), 1..6),
    ) {
        let mut bytes = small_checkpoint();
        let length = bytes.len();
        for (at, byte) in changes {
            bytes[at % length] = byte;
        }

        if let Ok(checkpoint) = Checkpoint::decode(&bytes[..]) && convert::meta_of(&checkpoint).is_ok() {
            let loaded = ShardState::from_stored(checkpoint.state.unwrap_or_default()).to_stored();
            proptest::prop_assert_eq!(ShardState::from_stored(loaded.clone()).to_stored(), loaded);
        }
    }
}
