//! openraft's own storage suite, and snapshots between replicas in one process.

use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use prost::Message;
use raftlog_core::{CommitLog, Offset, Options};
use raftlog_proto::v1::{AppendRequest, Producer, Record};
use tempfile::TempDir;
use tokio::sync::SetOnce;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use super::types::Types;
use super::*;
use crate::state::Applied;
use crate::state::command::{AppendCommand, EntryBuffer};
use crate::store::identity::IdentityFile;
use crate::types::pb::peer::consensus_server::ConsensusServer;
use crate::types::version::SharedVersion;

const PATIENCE: Duration = Duration::from_secs(60);

/// A few entries fill a segment, and so end a run of the index.
fn open(folder: &DataDir) -> Arc<Repairer> {
    let identity = IdentityFile::establish(folder, "n").unwrap();
    let mut options = Options::default();
    options.segment_bytes = 4096;
    options.cache_bytes = 1000;
    let log = Arc::new(CommitLog::open(folder, options).unwrap());
    Repairer::open(folder, identity, log, peers(), Arc::default()).unwrap()
}

fn peers() -> Arc<Peers> {
    Arc::new(Peers::new(&Default::default(), &Default::default(), Default::default()))
}

struct OnDisk;

impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<Types>> {
        let root = tempfile::tempdir().unwrap();
        let folder = DataDir::open(root.path()).unwrap();
        let repairer = open(&folder);
        let machine = StateMachine::open(
            &folder,
            repairer.log.clone(),
            ExitSignal::default(),
            SharedVersion::default(),
        )
        .unwrap();
        Ok((root, LogStore::new(repairer), machine))
    }
}

#[tokio::test]
async fn the_stores_pass_openrafts_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}

async fn serve(node_id: u64, folder: &DataDir) -> (Arc<Replica>, Member) {
    let replica = Replica::start(node_id, folder.clone(), open(folder), peers(), Arc::default());
    let replica = replica.await.unwrap();
    let incoming =
        TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap().with_nodelay(Some(true));
    let peer_address = incoming.local_addr().unwrap().to_string();
    let service = ConsensusService(Arc::new(SetOnce::from(replica.clone())));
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

async fn append(leader: &Replica, sequence: u64) -> Applied {
    let request = AppendRequest {
        topic: "t".into(),
        records: vec![Record { value: format!("{sequence:500}").into(), ..Record::default() }],
        producer: Some(Producer { id: "p".into(), sequence }),
        ..AppendRequest::default()
    };
    let tracker =
        ProposalTracker::new(std::time::Instant::now(), crate::types::trace::Stage::Apply, None);
    leader
        .propose(
            EntryBuffer::of(&request.encode_to_vec()).finish(0, sequence),
            Flush::Now,
            tracker.clone(),
        )
        .await;
    tracker.settled().await;
    tracker.marks().applied.unwrap()
}

/// The topic's first offset, and the sequence stored at each offset from there on.
fn retained(replica: &Replica) -> (u64, Vec<u64>) {
    let topic = replica.topics.state().topic("t").cloned().unwrap();
    let sequence_at = |offset| {
        let entry = replica.topics.index.find(topic.id, Offset(offset), 1).unwrap()[0].entry;
        let body = replica.topics.log.read(entry..entry.next(), 0).unwrap().remove(0).body;
        AppendCommand::parse(&body).unwrap().request.producer.unwrap().sequence
    };
    (topic.first.0, (topic.first.0..topic.end.0).map(sequence_at).collect())
}

#[tokio::test]
async fn a_blank_node_installs_the_snapshot_and_gets_every_retained_record() {
    let folders = [(); 2].map(|()| DataDir::in_memory());
    let (leader, founder) = serve(1, &folders[0]).await;
    leader.initialize(vec![founder]).await.unwrap();
    leader.view().wait_for(|view| view.route == Leader::Local).await.unwrap();
    for sequence in 0..30 {
        append(&leader, sequence).await;
    }
    let through =
        leader.topics.index.find(raftlog_core::TopicId(0), Offset(19), 1).unwrap()[0].entry.0;
    let trim = crate::types::pb::stored::Trim { through, topics: vec![0], first_offsets: vec![20] };
    leader.control(control::Kind::Trim(trim)).await.unwrap();
    leader.raft.wait(Some(PATIENCE)).metrics(|it| it.purged.is_some(), "a purge").await.unwrap();
    let first = retained(&leader).0;
    assert_eq!(first, 20);
    for sequence in 30..50 {
        append(&leader, sequence).await;
    }

    let (blank, member) = serve(2, &folders[1]).await;
    let seat = convert::seats(vec![member]).remove(&2).unwrap();
    let added = leader.raft.add_learner(2, seat, false).await.unwrap().log_id.index;
    blank
        .raft
        .wait(Some(PATIENCE))
        .applied_index_at_least(Some(added), "catching up")
        .await
        .unwrap();

    let state = leader.topics.state().to_stored();
    for (node_id, (replica, folder)) in (1..).zip([leader, blank].into_iter().zip(&folders)) {
        assert_eq!(retained(&replica), (first, (first..50).collect()));
        replica.stop().await.unwrap();
        let (restarted, _) = serve(node_id, folder).await;
        assert_eq!(retained(&restarted), (first, (first..50).collect()));
        assert_eq!(restarted.topics.state().to_stored(), state, "producers outlive their records");
    }
}

#[tokio::test]
async fn an_entry_of_a_newer_kind_is_refused_until_the_version_is_raised() {
    let (leader, founder) = serve(1, &DataDir::in_memory()).await;
    leader.initialize(vec![founder]).await.unwrap();
    leader.view().wait_for(|view| view.route == Leader::Local).await.unwrap();
    let last_before = leader.topics.log.last();

    let tracker = ProposalTracker::new(std::time::Instant::now(), Stage::Apply, None);
    let of_a_newer_kind = Bytes::from_static(&[200]);
    leader.propose(of_a_newer_kind, Flush::Now, tracker.clone()).await;
    assert!(matches!(tracker.marks().abort, Some(Abort::UpgradeRequired(Version::MAX))));
    assert_eq!(leader.topics.log.last(), last_before);

    assert!(leader.raise_version(Version::MAX).await);
    assert_eq!(leader.topics.state().version(), Version::MAX);
    assert_eq!(leader.peers.active_version().get(), Version::MAX);
}

proptest::proptest! {
    /// The envelope's checksum keeps such bytes out. Even so, they must do no harm.
    #[test]
    fn a_checkpoint_with_any_bytes_changed_is_refused_or_loads(
        changes in proptest::collection::vec(proptest::prelude::any::<(usize, u8)>(), 1..6),
    ) {
        use crate::state::ShardState;
        use crate::types::pb::stored::{self, Checkpoint};
        let batches = vec![stored::RememberedBatch { entry: 3, records: 1, ..Default::default() }];
        let producers = vec![stored::Producer { id: "p".into(), batches, ..Default::default() }];
        let topics = vec![stored::Topic { name: "t".into(), end_offset: 1, last_timestamp_ms: 5, first_offset: 0 }];
        let members = vec![Member { node_id: 1, name: "n1".into(), ..Member::default() }];
        let membership = Some(stored::Membership { members, voters: vec![stored::Voters { node_ids: vec![1] }] });
        let state = Some(stored::ShardState { topics, producers, ..Default::default() });
        let mut bytes = Checkpoint { membership, state, ..Checkpoint::default() }.encode_to_vec();
        let length = bytes.len();
        changes.into_iter().for_each(|(at, byte)| bytes[at % length] = byte);

        if let Ok(checkpoint) = Checkpoint::decode(&bytes[..]) && convert::meta_of(&checkpoint).is_ok() {
            let loaded = ShardState::from_stored(checkpoint.state.unwrap_or_default()).to_stored();
            proptest::prop_assert!(loaded.topics.len() + loaded.producers.len() <= length);
        }
    }
}
