//! The fixture of version 3, whose batches have headers, and are packed in every codec.

use std::collections::BTreeSet;
use std::fs;

use cluster_tests::Cluster;
use cluster_tests::kafka::{self, Codec, Connection};
use raftlog_client::Compression;
use raftlog_state::entry::batch::BatchView;
use raftlog_state::entry::batches::Batches;
use raftlog_state::entry::moves::Move;
use raftlog_state::stored;

use super::checks::{self, ERAS, assert_replay_gives_the_newest_checkpoint, bodies};
use super::{delete_caches, on_the_fixture, restored_from};

/// The words in values that are padded with dots.
fn words(values: &str) -> Vec<&str> {
    values.lines().map(|value| value.trim_end_matches('.')).collect()
}

async fn assert_kafka_batches_are_as_they_were_sent(cluster: &Cluster, era: &str) {
    let mut node = Connection::to(&cluster.nodes[0]).await;
    let topic = format!("{era}-codecs");
    for (offset, codec) in (0..).step_by(2).zip(Codec::ALL) {
        let fetched = node.fetch(&kafka::fetch_request(&topic, &[offset])).await.remove(0);
        assert_eq!(Codec::of(fetched.records.as_ref().unwrap()), codec);
        let sent = &kafka::records(&fetched)[..2];
        assert_eq!((sent[0].offset, sent[1].offset), (offset, offset + 1));
        assert_eq!(sent[1].value, Some(format!("{:.<80}", format!("{codec:?}")).into()));

        let retry = kafka::packed(&kafka::batch((8, 0, offset as i32), sent.to_vec()), codec);
        assert_eq!(node.produce(&topic, retry.into()).await, Ok(offset as u64));
    }
}

async fn assert_compacted_batches_keep_their_codecs(cluster: &Cluster) {
    let mut node = Connection::to(&cluster.nodes[0]).await;
    let partitions = node.fetch(&kafka::fetch_request("old-table", &[0, 0])).await;
    for (fetched, codec) in partitions.iter().zip([Codec::Gzip, Codec::Snappy]) {
        assert_eq!(Codec::of(fetched.records.as_ref().unwrap()), codec);
        let records = kafka::records(fetched);
        assert_eq!(Vec::from_iter(records.iter().map(|record| record.offset)), [1, 2]);
    }
}

async fn assert_packed_topics_go_on(cluster: &Cluster, era: &str) {
    let topic = format!("{era}-packed");
    let settings = cluster.client().topic_details(&topic).await.unwrap().settings.unwrap();
    assert_eq!(settings.compression(), Compression::Lz4);
    let values = cluster.run(&format!("read {topic}"), "").await.ok();
    assert_eq!(words(&values), ["first", "third", "transacted"]);
    let values = cluster.run(&format!("read {topic}-later --follow --count 2"), "").await.ok();
    assert_eq!(words(&values), ["delivered", "pending"]);
}

async fn start_and_assert_whole(mut cluster: Cluster) {
    assert_eq!(cluster.nodes[0].inspect().await.json()["format_version"], 3);
    cluster.nodes[0].inspect().await.ok();
    cluster.start_all().await;
    checks::assert_whole(&cluster, "v3.jsonl").await;
    assert_compacted_batches_keep_their_codecs(&cluster).await;
    for era in ERAS {
        assert_kafka_batches_are_as_they_were_sent(&cluster, era).await;
        assert_packed_topics_go_on(&cluster, era).await;
    }
}

#[tokio::test]
async fn a_folder_of_version_3_opens_whole_with_and_without_its_caches() {
    start_and_assert_whole(on_the_fixture("v3").await).await;
    let cluster = on_the_fixture("v3").await;
    delete_caches(&cluster.nodes[0]);
    start_and_assert_whole(cluster).await;
}

#[tokio::test]
async fn a_backup_of_version_3_restores_whole() {
    start_and_assert_whole(restored_from(&super::fixture("v3.backup")).await).await;
}

#[tokio::test]
async fn the_log_of_version_3_replays_to_the_stored_state_and_digest() {
    assert_replay_gives_the_newest_checkpoint(&mut on_the_fixture("v3").await).await;
}

/// The numbers are those of `docs/format.md`.
#[tokio::test]
async fn the_fixture_holds_packed_batches_in_every_kind_of_entry_of_version_3() {
    const APPENDS: u8 = 11;
    const MOVED_BATCHES: u8 = 15;
    const SECOND_INDEX_LAYOUT: &[u8] = b"RLOGINDX\x02\0\0\0";
    let cluster = on_the_fixture("v3").await;
    let mut bodies = bodies(&cluster.nodes[0].data_dir);
    bodies.push(fs::read(super::fixture("v3.move")).unwrap().into());
    let entries_of = |kind| -> Vec<Vec<BatchView<'_>>> {
        let bodies = bodies.iter().filter(|body| body[0] == kind);
        match kind {
            MOVED_BATCHES => bodies.map(|body| Move::parse(body).unwrap().batches).collect(),
            _ => bodies.map(|body| Batches::parse(body).unwrap().batches).collect(),
        }
    };
    let codecs_in = |kind, is_kafka| -> BTreeSet<stored::Codec> {
        let batches = entries_of(kind).into_iter().flatten();
        let batches = batches.filter(|batch| batch.summary().is_kafka == is_kafka);
        batches.map(|batch| batch.summary().codec()).collect()
    };
    let kafka_codecs_in = |kind| codecs_in(kind, true);
    let api_codecs_in = |kind| codecs_in(kind, false);
    for kind in APPENDS..=MOVED_BATCHES {
        assert!(api_codecs_in(kind).contains(&stored::Codec::Lz4), "kind {kind}");
    }
    for kind in [APPENDS, MOVED_BATCHES] {
        assert_eq!(kafka_codecs_in(kind), stored::Codec::ALL.into(), "kind {kind}");
        assert!(api_codecs_in(kind).contains(&stored::Codec::Zstd), "kind {kind}");
    }
    assert!(entries_of(APPENDS).iter().any(|batches| batches.len() > 1), "no entry is shared");

    assert!(cluster.nodes[0].files("archive", "arc").len() >= 10);
    let runs = cluster.nodes[0].files("index", "idx");
    assert!(runs.iter().any(|run| fs::read(run).unwrap().starts_with(SECOND_INDEX_LAYOUT)));
}
