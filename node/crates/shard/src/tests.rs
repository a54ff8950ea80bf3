//! A shard of one member, in this process.

use std::pin::pin;

use bytes::Bytes;
use futures_util::FutureExt;
use prost::Message;
use raftlog_core::{DataDir, Offset};
use raftlog_proto::v1::{AppendRequest, Producer, Record};
use raftlog_runtime::config::Config;
use raftlog_runtime::exit::Exit;
use raftlog_state::Applied;
use raftlog_state::entry::append::EntryBuffer;
use raftlog_state::entry::command::Command;
use raftlog_state::entry::kind::{BLANK, MEMBERSHIP};
use raftlog_state::stored::{
    Checkpoint, GroupMember, GroupProtocol, Membership, SubscriptionChange, SubscriptionSettings,
    Voters, control, subscription_change,
};
use raftlog_state::version::{SharedVersion, Version};
use raftlog_store::read::page::{Limits, Query, Scan};
use raftlog_store::unreadable::Unreadable;

use super::*;
use crate::peer_api::{
    Delivery, GroupAnswer, GroupRefusal, GroupRequest, LeaseRequest, group_request,
};

const TIMEOUT: Duration = Duration::from_secs(60);

async fn leading(dir: &DataDir) -> Arc<Shard> {
    leading_from(Version::OLDEST_SERVED, dir).await
}

/// The shard raises its log to `version` before it serves.
async fn leading_from(version: Version, dir: &DataDir) -> Arc<Shard> {
    let config = Config::default();
    let storage = Storage::for_test(dir).await;
    let peers = Peers::for_test();
    peers.active_version().raise_to(version);
    let member = Member { node_id: 1, name: "n1".into(), ..Member::default() };
    let parts = ShardParts {
        bucket: None,
        budgets: Budgets::start(&storage.env, 1, &storage.metrics),
        client_env: storage.env.clone(),
        member: member.clone(),
        repairer: Repairer::new(storage.clone(), peers.clone()),
        storage,
        peers,
        dynamic: watch::channel(config.dynamic).1,
        scrub: config.scrub,
        in_memory: true,
    };
    let shard = Shard::open(parts).await.unwrap();
    shard.initialize(vec![member]).await.unwrap();
    shard.wait_for_leader(None).await;
    shard
}

async fn commit(shard: &Arc<Shard>, class: Class, body: Bytes) -> Result<Committed, Error> {
    shard.propose(Proposal::of_job(class, body), shard.watch_leader())?.committed().await
}

fn append_body(request: &AppendRequest, fingerprint: u64) -> Bytes {
    let timestamp_ms = 0;
    EntryBuffer::of(&request.encode_to_vec()).finish(timestamp_ms, fingerprint)
}

fn one_record() -> Bytes {
    let request =
        AppendRequest { topic: "t".into(), records: vec![Record::default()], ..Default::default() };
    let no_fingerprint = 0;
    append_body(&request, no_fingerprint)
}

fn entries_in(shard: &Shard) -> Vec<raftlog_core::Entry> {
    let log = &shard.storage.log;
    let first = log.purged().map_or(LogIndex(0), |purged| purged.index.next());
    log.read(first..LogIndex(u64::MAX), usize::MAX).unwrap()
}

async fn until(is_done: impl Fn() -> bool) {
    let done = async {
        while !is_done() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(TIMEOUT, done).await.unwrap();
}

/// Ends the shard and so its term, but leaves its tasks running.
fn end(shard: &Shard) {
    shard.storage.exit.raise(Exit::Reopen(String::new()));
}

async fn end_for_reopening(shard: &Shard) {
    end(shard);
    shard.abort().await.unwrap();
    shard.env().shut_down().await;
}

#[tokio::test]
async fn a_reopened_shard_has_every_committed_record() {
    let dir = DataDir::in_memory();
    for records in 1..=3 {
        let shard = leading(&dir).await;
        commit(&shard, Class::Append, one_record()).await.unwrap();
        assert_eq!(shard.partition("t").unwrap().end, Offset(records));
        end_for_reopening(&shard).await;
    }
}

#[tokio::test]
async fn a_page_that_is_late_ends_after_its_first_batch() {
    let shard = leading(&DataDir::in_memory()).await;
    for _ in 0..3 {
        commit(&shard, Class::Append, one_record()).await.unwrap();
    }
    let usual_limit = 0;
    let page_within = |time, tags: &[&str]| {
        let scan = Scan {
            partition: shard.partition("t").unwrap(),
            from: Offset(0),
            query: Query::Tagged(Arc::new(tags.iter().map(|tag| tag.to_string()).collect())),
            limits: Limits::new(usual_limit, usual_limit),
            size_of: |record| record.encoded.len(),
        };
        let waits_for_bucket = false;
        let mut builder = shard.begin_page(scan, waits_for_bucket);
        builder.end_at(raftlog_runtime::env::Instant::now() + time);
        assert!(builder.fill_from_disk(Default::default()).is_ok());
        let page = builder.finish();
        (page.records.len(), page.next)
    };
    assert_eq!(page_within(Duration::from_secs(3600), &[]), (3, Offset(3)));
    assert_eq!(page_within(Duration::ZERO, &[]), (1, Offset(1)));
    assert_eq!(page_within(Duration::ZERO, &["absent"]), (0, Offset(1)));
}

#[tokio::test]
async fn no_key_is_looked_up_while_some_records_are_still_to_come() {
    let storage = Storage::for_test(&DataDir::in_memory()).await;
    let (store, _) = Store::open(storage, SharedVersion::default(), Arc::default()).unwrap();
    let look_up = || store.locate_key(raftlog_core::PartitionId(0), b"key", Offset(9), 1);
    assert!(look_up().is_ok());
    let snapshot = Checkpoint { last: Some(Default::default()), ..Checkpoint::default() };
    store.install_snapshot(&snapshot.encode_to_vec()).unwrap();
    assert!(matches!(look_up(), Err(Unreadable::NotHere)));
}

#[tokio::test]
async fn a_shard_that_has_ended_takes_nothing_more() {
    let shard = leading(&DataDir::in_memory()).await;
    end_for_reopening(&shard).await;
    let last_before = shard.storage.log.last();
    assert!(commit(&shard, Class::Append, one_record()).await.is_err());
    assert_eq!(shard.leader(), Leader::Unknown);
    assert_eq!(shard.storage.log.last(), last_before);
}

#[tokio::test]
async fn nothing_keeps_a_shard_that_has_ended_in_memory() {
    let shard = leading(&DataDir::in_memory()).await;
    commit(&shard, Class::Append, one_record()).await.unwrap();
    end_for_reopening(&shard).await;
    let storage = Arc::downgrade(&shard.storage);
    drop(shard);
    until(|| storage.strong_count() == 0).await;
}

#[tokio::test]
async fn an_entry_of_a_newer_kind_is_refused_until_its_version_is_active() {
    let shard = leading(&DataDir::in_memory()).await;
    let last_before = shard.storage.log.last();
    let of_a_newer_kind = Bytes::from_static(&[200]);
    let refusal = commit(&shard, Class::Control, of_a_newer_kind).await;
    assert!(matches!(refusal, Err(Error::UpgradeRequired(Version::MAX))));
    assert_eq!(shard.storage.log.last(), last_before);
}

#[tokio::test]
async fn raising_the_version_stores_the_marker_too() {
    let shard = leading(&DataDir::in_memory()).await;
    shard.raise_version(Version::MAX).await.unwrap();
    assert_eq!(shard.state().version(), Version::MAX);
    assert_eq!(shard.peers.active_version().get(), Version::MAX);
    assert_eq!(shard.storage.identity.marker(), Version::MAX);
}

#[tokio::test]
async fn a_transfer_holds_jobs_back() {
    let shard = leading(&DataDir::in_memory()).await;
    shard.transfer_in_progress.send_replace(true);
    assert!(matches!(commit(&shard, Class::Delivery, one_record()).await, Err(Error::NoLeader)));
}

#[tokio::test]
async fn a_transfer_lets_control_entries_through() {
    let shard = leading(&DataDir::in_memory()).await;
    shard.transfer_in_progress.send_replace(true);
    shard.commit_control(control::Kind::Tick(1)).await.unwrap();
}

const PAYLOAD_BYTES: usize = 1000;

/// Commits one batch, a retry while that is in flight, and a later retry. Returns what each came to.
async fn commit_with_two_retries(shard: &Arc<Shard>) -> [Option<Applied>; 3] {
    let propose = async || {
        let request = AppendRequest {
            topic: "t".into(),
            records: vec![Record { value: vec![7; PAYLOAD_BYTES].into(), ..Record::default() }],
            producer: Some(Producer { id: "p".into(), sequence: 0 }),
            ..AppendRequest::default()
        };
        let fingerprint = 42;
        let batch = ProducerBatch { producer: "p".into(), sequence: 0, epoch: None, fingerprint };
        let proposal = Proposal {
            subject: "t".into(),
            producer_batch: Some(batch),
            ..Proposal::of_job(Class::Append, append_body(&request, fingerprint))
        };
        shard.propose(proposal, shard.watch_leader()).unwrap()
    };
    let outcome_of = async |pending: Pending| pending.committed().await.unwrap().applied;
    let original = propose().await;
    let while_in_flight = propose().await;
    let of_original = outcome_of(original).await;
    let afterwards = propose().await;
    [of_original, outcome_of(while_in_flight).await, outcome_of(afterwards).await]
}

#[tokio::test]
async fn a_retry_gets_the_originals_offset() {
    let shard = leading(&DataDir::in_memory()).await;
    let [original, retries @ ..] = commit_with_two_retries(&shard).await;
    assert!(matches!(original, Some(Applied::New(..))));
    for retry in retries {
        assert_eq!(retry, Some(Applied::Duplicate(Offset(0))));
    }
}

#[tokio::test]
async fn a_retrys_payload_is_not_logged_again() {
    let shard = leading(&DataDir::in_memory()).await;
    commit_with_two_retries(&shard).await;
    let entries = entries_in(&shard);
    assert_eq!(entries.iter().filter(|entry| entry.body.len() > PAYLOAD_BYTES).count(), 1);
}

/// Writes a log of version 1 with three records, and returns its shard, which has ended.
async fn write_log_of_version_1(dir: &DataDir) -> Arc<Shard> {
    let shard = leading_from(Version::FIRST, dir).await;
    for _ in 0..3 {
        commit(&shard, Class::Append, one_record()).await.unwrap();
    }
    end_for_reopening(&shard).await;
    assert_eq!(shard.state().version(), Version::FIRST);
    assert_eq!(shard.storage.identity.marker(), Version::FIRST);
    shard
}

#[tokio::test]
async fn a_log_of_version_1_is_raised_with_its_marker_before_the_shard_serves() {
    let dir = DataDir::in_memory();
    write_log_of_version_1(&dir).await;
    let shard = leading(&dir).await;
    assert_eq!(shard.state().version(), Version::SECOND);
    assert_eq!(shard.storage.identity.marker(), Version::SECOND);
    let partition = shard.partition("t").unwrap();
    assert_eq!(partition.first..partition.end, Offset(0)..Offset(3));
}

/// Opens a log of version 1 whose snapshot covers all three of its records, and which has no trim.
async fn leading_on_a_rescued_log() -> Arc<Shard> {
    let dir = DataDir::in_memory();
    let old = write_log_of_version_1(&dir).await;
    let (last, digest) = old.store.digests.latest().unwrap();
    let membership = Membership {
        members: vec![old.member.clone()],
        voters: vec![Voters { node_ids: vec![old.member.node_id] }],
    };
    let snapshot = Checkpoint {
        last: Some(last),
        membership_entry: Some(last),
        membership: Some(membership),
        state: Some(old.state().to_stored()),
        digest,
    };
    assert_eq!(old.state().retention.trimmed(), None);
    old.storage.checkpoints.store_snapshot(&snapshot.encode_to_vec()).unwrap();
    leading(&dir).await
}

/// The first entry that is still in the log and has such a command.
fn first_entry_with(shard: &Shard, is_wanted: impl Fn(Command<'_>) -> bool) -> Option<LogIndex> {
    let mut entries = entries_in(shard);
    entries.retain(|entry| ![BLANK, MEMBERSHIP].contains(&entry.body[0]));
    let wanted = entries.iter().find(|entry| is_wanted(Command::parse(&entry.body).unwrap()));
    wanted.map(|entry| entry.id.index)
}

#[tokio::test]
async fn a_rescued_log_of_version_1_gets_its_missing_trim_before_the_raise() {
    let shard = leading_on_a_rescued_log().await;
    let trim = first_entry_with(&shard, |command| {
        matches!(command, Command::Control(control::Kind::Trim(_)))
    });
    let raise = LogIndex(shard.state().cleaning.raised_at);
    assert!(trim.expect("a trim is logged") < raise);
    assert_eq!(shard.partition("t").unwrap().first, Offset(3));
}

#[tokio::test]
async fn the_expired_records_of_a_rescued_log_are_not_declared_lost() {
    let shard = leading_on_a_rescued_log().await;
    // The cleaner declares a loss only while the store is incomplete, and that completes the store.
    until(|| shard.store.is_complete()).await;
    assert!(!shard.partition("t").unwrap().has_gaps);
    let loss = first_entry_with(
        &shard,
        |command| matches!(command, Command::Move(moved) if moved.is_loss),
    );
    assert_eq!(loss, None);
}

/// Far longer than any test waits.
const HALF_AN_HOUR_MS: u32 = 30 * 60 * 1000;

async fn local_leader(shard: &Shard) -> LocalLeader {
    match shard.wait_for_leader(None).await {
        (_, Route::Local(leader)) => leader,
        (_, Route::Remote(_)) => unreachable!("the shard has one member"),
    }
}

async fn join_as_new_member(leader: LocalLeader) -> Result<GroupAnswer, Error> {
    let member = GroupMember {
        session_timeout_ms: HALF_AN_HOUR_MS,
        rebalance_timeout_ms: HALF_AN_HOUR_MS,
        protocols: vec![GroupProtocol { name: "range".into(), ..GroupProtocol::default() }],
        ..GroupMember::default()
    };
    let join = group_request::Join {
        member: Some(member),
        protocol_type: "consumer".into(),
        can_retry_with_id: false,
    };
    let kind = Some(group_request::Kind::Join(join));
    leader.coordinate(GroupRequest { group: "g".into(), identity: None, kind }).await
}

#[tokio::test]
async fn the_end_of_a_term_sends_away_a_member_that_waits_in_the_coordinator() {
    let shard = leading(&DataDir::in_memory()).await;
    let first = join_as_new_member(local_leader(&shard).await).await.unwrap();
    assert_eq!(first.refusal(), GroupRefusal::None);
    // The second member waits for the first to join again.
    let mut second = pin!(join_as_new_member(local_leader(&shard).await));
    assert!(second.as_mut().now_or_never().is_none());

    end(&shard);
    assert_eq!(timeout(TIMEOUT, second).await.unwrap(), Err(Error::NoLeader));
}

/// Gives the topic `t` one record and a subscription, and returns the subscription's id.
async fn subscribe_to_one_record(shard: &Arc<Shard>) -> u32 {
    commit(shard, Class::Append, one_record()).await.unwrap();
    let settings = SubscriptionSettings {
        lease_ms: HALF_AN_HOUR_MS,
        max_attempts: 5,
        dead_letter_topic: "dead".into(),
        ..SubscriptionSettings::default()
    };
    let change = SubscriptionChange {
        topic: "t".into(),
        name: "s".into(),
        kind: Some(subscription_change::Kind::Put(settings)),
        ..SubscriptionChange::default()
    };
    shard.administer("t".into(), control::Kind::ChangeSubscription(change)).await.unwrap();
    shard.state().subscriptions.named("t", "s").unwrap().id
}

#[tokio::test]
async fn the_end_of_a_term_sends_away_a_worker_that_waits_in_a_dispatcher() {
    let shard = leading(&DataDir::in_memory()).await;
    let subscription = subscribe_to_one_record(&shard).await;
    let long_poll = LeaseRequest { subscription, wait_ms: HALF_AN_HOUR_MS, ..Default::default() };
    let first = local_leader(&shard).await.lease(long_poll).await.unwrap();
    assert_eq!(first.unwrap().len(), 1);
    let mut second = pin!(local_leader(&shard).await.lease(long_poll));
    assert!(second.as_mut().now_or_never().is_none());
    // Once a later request has been answered, the second has left the inbox for the dispatcher.
    let short_poll = LeaseRequest { wait_ms: 0, ..long_poll };
    assert_eq!(local_leader(&shard).await.lease(short_poll).await, Ok(Some(Vec::new())));
    assert!(second.as_mut().now_or_never().is_none());

    end(&shard);
    let try_the_next_leader: Option<Vec<Delivery>> = None;
    assert_eq!(timeout(TIMEOUT, second).await.unwrap(), Ok(try_the_next_leader));
}
