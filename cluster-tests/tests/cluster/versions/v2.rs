//! The fixture of version 2, which holds every kind of entry and every part of the state.

use std::collections::BTreeSet;
use std::fs;

use cluster_tests::wait_until;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::checks::{assert_replay_gives_the_newest_checkpoint, assert_whole, bodies};
use super::{delete_caches, fixture, on_the_fixture, restored_from};

const TRANSCRIPT: &str = "v2.jsonl";
const ENVELOPE_BYTES: usize = 16;

#[tokio::test]
async fn a_folder_of_version_2_opens_whole() {
    let mut cluster = on_the_fixture("v2").await;
    cluster.nodes[0].inspect().await.ok();
    cluster.start_all().await;
    assert_whole(&cluster, TRANSCRIPT).await;
}

#[tokio::test]
async fn a_backup_of_version_2_restores_whole() {
    let mut cluster = restored_from(&fixture("v2.backup")).await;
    cluster.start_all().await;
    assert_whole(&cluster, TRANSCRIPT).await;
}

#[tokio::test]
async fn a_folder_of_version_2_stays_whole_through_the_upgrade() {
    let mut cluster = on_the_fixture("v2").await;
    cluster.start_all().await;
    cluster.run("upgrade finish", "").await.ok();
    cluster.nodes[0].stop().await;
    delete_caches(&cluster.nodes[0]);
    cluster.start_all().await;
    assert_whole(&cluster, TRANSCRIPT).await;
}

#[tokio::test]
async fn the_log_of_version_2_replays_to_the_stored_state_and_digest() {
    assert_replay_gives_the_newest_checkpoint(&mut on_the_fixture("v2").await).await;
}

#[tokio::test]
async fn the_log_of_version_2_replays_the_same_after_the_upgrade() {
    // This goes on from the stored checkpoint, so each later one has its digest from that.
    let mut cluster = on_the_fixture("v2").await;
    cluster.start_all().await;
    cluster.run("upgrade finish", "").await.ok();
    let raised_by = cluster.nodes[0].own_status().await.unwrap().applied_index.unwrap();
    cluster.nodes[0].stop().await;
    cluster.start_all().await;
    let covering = cluster.nodes[0].data_dir.join(format!("checkpoints/{raised_by:020}.ckpt"));
    wait_until("a checkpoint after the raise", async || {
        cluster.nodes[0].files("checkpoints", "ckpt").last() >= Some(&covering)
    })
    .await;
    cluster.nodes[0].stop().await;
    assert_replay_gives_the_newest_checkpoint(&mut cluster).await;
}

/// The fields of a protobuf message, by number. A field that is a number has no bytes.
fn fields(mut message: &[u8]) -> Vec<(u32, &[u8])> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let (number, wire_type) = decode_key(&mut message).unwrap();
        let length = match wire_type {
            WireType::LengthDelimited => decode_varint(&mut message).unwrap() as usize,
            _ => {
                skip_field(wire_type, number, &mut message, DecodeContext::default()).unwrap();
                0
            }
        };
        fields.push((number, message.split_off(..length).unwrap()));
    }
    fields
}

/// The numbers of the fields inside those that `path` leads to, in any of the messages.
fn numbers_at(messages: Vec<&[u8]>, path: &[u32]) -> BTreeSet<u32> {
    let all = messages.into_iter().flat_map(fields);
    let Some((next, rest)) = path.split_first() else {
        return all.map(|(number, _)| number).collect();
    };
    numbers_at(all.filter(|(number, _)| number == next).map(|(_, inner)| inner).collect(), rest)
}

/// The numbers are those of `stored.proto` and `docs/format.md`.
#[tokio::test]
async fn the_fixtures_hold_every_kind_of_entry_and_every_part_of_the_state_of_version_2() {
    const CONTROL: u8 = 3;
    const CHANGE_TOPIC: u32 = 5;
    const CHANGE_SUBSCRIPTION: u32 = 11;
    const STATE: u32 = 4;
    // A snapshot of version 2 cannot come before the entry that raises the version to 2.
    let raised = bodies(&on_the_fixture("v1-raised").await.nodes[0].data_dir);
    let raises = raised.iter().filter(|body| body[..] == [CONTROL, 4 << 3, 2]);
    for cluster in [on_the_fixture("v2").await, restored_from(&fixture("v2.backup")).await] {
        let data_dir = &cluster.nodes[0].data_dir;
        let bodies = Vec::from_iter(bodies(data_dir).into_iter().chain(raises.clone().cloned()));
        assert_eq!(BTreeSet::from_iter(bodies.iter().map(|body| body[0])), (0..=10).collect());
        let controls = || bodies.iter().filter_map(|body| body.strip_prefix(&[CONTROL])).collect();
        assert_eq!(numbers_at(controls(), &[]), (1..=11).collect());
        assert_eq!(numbers_at(controls(), &[CHANGE_TOPIC]), (1..=7).collect());
        assert_eq!(numbers_at(controls(), &[CHANGE_SUBSCRIPTION]), (1..=10).collect());

        let snapshot = fs::read(data_dir.join("snapshot")).unwrap();
        assert_eq!(numbers_at(vec![&snapshot[ENVELOPE_BYTES..]], &[STATE]), (1..=14).collect());
    }
}
