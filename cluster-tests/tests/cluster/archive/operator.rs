//! What an operator sees of the archive, and can do about it.

use std::fs;
use std::path::Path;

use bytes::Bytes;
use cluster_tests::bucket::Minio;
use cluster_tests::faults::flip;
use cluster_tests::grpc::channel;
use cluster_tests::{Cluster, Finished, NO_LIMIT, Node, raftlog, run, wait_for, wait_until};
use raftlog_client::{ArchiveFile, Start};
use raftlog_proto::v1::ListArchiveFilesRequest;
use raftlog_proto::v1::cluster_service_client::ClusterServiceClient;
use raftlog_store::backup::{Part, Reader, Writer};

use super::{append_numbered, files};

/// Has ten records of each of the topics `t` and `u`, in one local file each.
async fn with_local_files(size: usize) -> Cluster {
    let cluster = Cluster::of(size).start().await;
    for topic in ["t", "u"] {
        append_numbered(&cluster, topic, 0..10, 100_000).await;
    }
    cluster.run("clean", "").await.ok();
    wait_until("every node's files", async || {
        cluster.nodes.iter().all(|node| files(node).len() == 2)
    })
    .await;
    cluster
}

/// Has ten records of the topic `t`, only in the bucket.
async fn with_an_object(minio: &Minio) -> Cluster {
    let cluster =
        Cluster::of(1).set("bucket.local_age=1s").with_bucket(&minio.access).start().await;
    append_numbered(&cluster, "t", 0..10, 0).await;
    wait_until("the upload", async || !cluster.nodes[0].holds("t.9.")).await;
    cluster
}

async fn file_of(cluster: &Cluster, topic: &str) -> ArchiveFile {
    cluster.client().archive_files(Some(topic)).await.unwrap().remove(0)
}

async fn wait_for_verdict(cluster: &Cluster, text: &str) -> String {
    wait_for(text, async || Some(cluster.verdict().await).filter(|verdict| verdict.contains(text)))
        .await
}

async fn recover(node: &Node) -> Finished {
    run(raftlog().args(["recover", "--yes", "--data-dir"]).arg(&node.data_dir), b"").await
}

#[track_caller]
fn assert_said(finished: &Finished, expected: &str) {
    assert!(finished.stderr.contains(expected), "{}", finished.stderr);
}

#[tokio::test]
async fn the_listing_the_status_and_the_metrics_agree_with_the_disk() {
    let cluster = with_local_files(1).await;
    let node = &cluster.nodes[0];
    let size = |name: &str| node.data_dir.join("archive").join(name).metadata().unwrap().len();
    let of_t = file_of(&cluster, "t").await.name;
    let of_u = file_of(&cluster, "u").await.name;
    let expected = serde_json::json!([{
        "name": of_u, "topic": "u", "partition": 0, "first_offset": 0, "end_offset": 10,
        "records": 10, "bytes": size(&of_u), "place": "local",
    }]);
    assert_eq!(cluster.run("archive list u --json", "").await.json(), expected);
    let by_path = format!("archive list --file archive/{of_u} --json");
    assert_eq!(cluster.run(&by_path, "").await.json(), expected);
    let table = cluster.run("archive list", "").await.ok();
    assert!(table.contains(&of_t) && table.contains(&of_u), "{table}");
    cluster.run("archive list absent", "").await.assert_failed(1, "TOPIC_NOT_FOUND");

    let bytes = size(&of_t) + size(&of_u);
    assert_eq!(cluster.run("status --json", "").await.json()["archive"]["local_bytes"], bytes);
    assert!(cluster.run("status", "").await.ok().contains("on each disk"));
    assert!(node.http("/").await.contains("on each disk"));
    assert_eq!(node.metric(r#"raftlog_archive_bytes{place="local"}"#).await, Some(bytes as f64));
    assert_eq!(node.metric("raftlog_bucket_up").await, None);
    assert_said(&cluster.run("clean", "").await, "of archive");
}

#[tokio::test]
async fn each_page_of_files_begins_after_the_last() {
    let cluster = with_local_files(1).await;
    let mut service = ClusterServiceClient::new(channel(&cluster.nodes[0]));
    let mut page = async |page_token| {
        let request = ListArchiveFilesRequest { page_size: 1, page_token, ..Default::default() };
        service.list_archive_files(request).await.map(tonic::Response::into_inner)
    };
    let first = page(String::new()).await.unwrap();
    let second = page(first.next_page_token).await.unwrap();
    assert_eq!(
        [first.files, second.files].concat(),
        cluster.client().archive_files(None).await.unwrap()
    );
    assert_eq!(second.next_page_token, "");
    assert_eq!(page("nonsense".into()).await.unwrap_err().code(), tonic::Code::InvalidArgument);
}

#[tokio::test]
async fn only_a_file_that_is_lost_can_be_given_up_and_then_readers_pass_it() {
    let cluster = with_local_files(3).await;
    append_numbered(&cluster, "t", 10..15, 0).await;
    let name = file_of(&cluster, "t").await.name;
    let give_up = format!("archive give-up {name} --yes");
    cluster.run(&give_up, "").await.assert_failed(1, "no node reports it as lost");

    for node in &cluster.nodes {
        fs::remove_file(node.data_dir.join("archive").join(&name)).unwrap();
    }
    let verdict = wait_for_verdict(&cluster, &name).await;
    assert!(verdict.starts_with("damaged"), "{verdict}");
    wait_until("the metric", async || {
        cluster.nodes[0].metric("raftlog_archive_lost_files").await == Some(1.0)
    })
    .await;
    let unconfirmed = cluster.run(&format!("archive give-up {name}"), "").await;
    unconfirmed.assert_failed(1, "give --yes");
    assert_said(&unconfirmed, r#"10 records at offsets 0 to 9 of topic "t", partition 0"#);

    cluster.run(&give_up, "").await.ok();
    let offsets = cluster.nodes[0].records("t").await.into_iter().map(|record| record.offset);
    assert_eq!(Vec::from_iter(offsets), Vec::from_iter(10..15));
    wait_until("the damage to go", async || !cluster.verdict().await.starts_with("damaged")).await;
    cluster.run(&give_up, "").await.assert_failed(1, "no such file");
}

#[tokio::test]
async fn a_bad_object_holds_a_cleaning_up_until_it_is_given_up() {
    let minio = Minio::start().await;
    let cluster = with_an_object(&minio).await;
    let name = file_of(&cluster, "t").await.name;
    let object = minio.objects().await.into_iter().find(|object| object.name.ends_with(&name));
    minio.delete(&object.unwrap().name).await;
    cluster.client().read("t", Start::Oldest, NO_LIMIT).await.unwrap_err();
    cluster.client().erase_key("t", "k4").await.unwrap();
    cluster
        .run("clean", "")
        .await
        .assert_failed(1, &format!("the bucket has no good copy of {name}"));
    assert_eq!(cluster.nodes[0].metric("raftlog_archive_bad_objects").await, Some(1.0));

    cluster.run(&format!("archive give-up {name} --yes"), "").await.ok();
    cluster.run("clean", "").await.ok();
}

#[tokio::test]
async fn an_object_that_one_node_misses_by_a_wrong_prefix_cannot_be_given_up() {
    let minio = Minio::start().await;
    let mut cluster =
        Cluster::of(3).set("bucket.local_age=1s").with_bucket(&minio.access).start().await;
    append_numbered(&cluster, "t", 0..10, 0).await;
    wait_until("the upload", async || cluster.nodes.iter().all(|node| !node.holds("t.9."))).await;
    let name = file_of(&cluster, "t").await.name;
    let typo = format!("{}-typo", minio.access.url);
    cluster.nodes[1].stop().await;
    cluster.nodes[1].settings.push(format!("bucket.url={typo}"));
    cluster.start_all().await;
    wait_for_verdict(&cluster, &format!("{typo} on n2")).await;

    let local_read = format!("--endpoints {} read t --local", cluster.nodes[1].address);
    run(raftlog().args(local_read.split(' ')), b"").await.assert_failed(1, "DATA_DAMAGED");
    let verdict = wait_for_verdict(&cluster, &name).await;
    assert!(verdict.contains("the setting bucket.url differs"), "{verdict}");
    let give_up = cluster.run(&format!("archive give-up {name} --yes"), "").await;
    give_up.assert_failed(1, "finds a good copy in the bucket");
    assert_eq!(cluster.nodes[0].records("t").await.len(), 10);
}

#[tokio::test]
async fn a_release_under_another_prefix_is_refused_until_the_objects_are_said_to_be_deleted() {
    let minio = Minio::start().await;
    let mut cluster = with_an_object(&minio).await;
    let former = cluster.client().status().await.unwrap().cluster_id;
    let backup = cluster.run("backup -", "").await.stdout;
    let node = &mut cluster.nodes[0];
    node.stop().await;
    fs::remove_dir_all(&node.data_dir).unwrap();
    run(raftlog().args(["restore", "-", "--data-dir"]).arg(&node.data_dir), &backup).await.ok();
    let url = format!("{}-new", minio.access.url);
    node.settings.push(format!("bucket.url={url}"));
    cluster.start_all().await;
    wait_for_verdict(&cluster, "once that cluster is gone for good").await;

    let release = format!("bucket release {former} --yes");
    cluster.run(&release, "").await.assert_failed(1, &format!("none is under {url}"));
    assert!(cluster.verdict().await.contains(&former));
    cluster.run(&format!("{release} --already-deleted"), "").await.ok();
    assert!(!cluster.verdict().await.contains(&former));
}

#[tokio::test]
async fn a_cleaning_that_the_bucket_holds_up_fails_and_goes_on_by_itself() {
    let mut minio = Minio::start().await;
    let cluster = with_an_object(&minio).await;
    assert_eq!(cluster.nodes[0].metric("raftlog_bucket_up").await, Some(1.0));
    cluster.client().erase_key("t", "k4").await.unwrap();
    minio.stop();
    let trouble = format!("trouble with the bucket ({}", minio.access.url);
    cluster.run("clean", "").await.assert_failed(1, &trouble);
    assert_eq!(cluster.nodes[0].metric("raftlog_bucket_up").await, Some(0.0));

    minio.start_again().await;
    wait_until("the erased record to go", async || !minio.holds("t.4.").await).await;
}

#[tokio::test]
async fn a_recovered_cluster_releases_the_objects_of_its_former_self() {
    let minio = Minio::start().await;
    let mut cluster = with_an_object(&minio).await;
    let former = cluster.client().status().await.unwrap().cluster_id;
    cluster.nodes[0].stop().await;
    assert_eq!(cluster.nodes[0].inspect().await.json()["bucket_files"], 1);
    assert_said(&recover(&cluster.nodes[0]).await, "the same bucket.url");
    cluster.start_all().await;
    wait_for_verdict(
        &cluster,
        &format!("once that cluster is gone for good, run `raftlog bucket release {former}`"),
    )
    .await;
    assert_said(&cluster.run("clean", "").await, &format!("{former} are not cleaned"));

    let own = cluster.client().status().await.unwrap().cluster_id;
    let release = async |id: &str| cluster.run(&format!("bucket release {id} --yes"), "").await;
    release(&own).await.assert_failed(1, "that is this cluster");
    release("another").await.assert_failed(1, "not restored from it");
    let has_objects =
        async || minio.objects().await.iter().any(|object| object.name.starts_with(&former));
    let unconfirmed = cluster.run(&format!("bucket release {former}"), "").await;
    unconfirmed.assert_failed(1, "give --yes");
    assert_said(&unconfirmed, "1 object of");
    assert!(has_objects().await);

    release(&former).await.ok();
    assert!(!has_objects().await);
    assert!(!cluster.verdict().await.contains(&former));
    assert_said(&release(&former).await, "deleted 0 objects");
    assert_eq!(cluster.nodes[0].records("t").await.len(), 10);
}

#[tokio::test]
async fn inspect_and_recover_name_missing_and_damaged_files_with_their_offsets() {
    let mut cluster = with_local_files(1).await;
    let missing = file_of(&cluster, "t").await.name;
    let damaged = file_of(&cluster, "u").await.name;
    let node = &mut cluster.nodes[0];
    node.stop().await;
    let whole = node.inspect().await;
    whole.ok();
    assert_eq!(whole.json()["archive_files"], 2);

    fs::remove_file(node.data_dir.join("archive").join(&missing)).unwrap();
    flip(&node.data_dir.join("archive").join(&damaged), 50);
    let problems = [
        format!(
            r#"the archive's file {missing}, which holds offsets 0 to 9 of topic "t", is missing"#
        ),
        format!(
            r#"the archive's file {damaged}, which holds offsets 0 to 9 of topic "u", is damaged"#
        ),
    ];
    let inspection = node.inspect().await;
    inspection.assert_failed(1, "is damaged");
    assert_eq!(inspection.json()["problems"], serde_json::json!(problems));
    let recovery = recover(node).await;
    problems.iter().for_each(|problem| assert_said(&recovery, problem));
}

/// A backup whose checksums hold, with each piece of a file changed or left out.
fn with_files_changed(backup: &[u8], change: fn(Bytes) -> Option<Bytes>) -> Bytes {
    let mut reader = Reader::new(backup, Path::new("the backup")).unwrap();
    let mut writer = Writer::new(&reader.cluster_id, reader.version);
    while let Some(part) = reader.next_part().unwrap() {
        match part {
            Part::File(id, piece) => {
                change(piece).into_iter().for_each(|piece| writer.file(id, piece))
            }
            Part::Snapshot(piece) => writer.snapshot(piece),
            Part::Entry(entry) => writer.entry(entry),
        }
    }
    writer.end();
    writer.take()
}

#[tokio::test]
async fn a_backup_is_restored_only_with_every_file_that_it_lists() {
    let cluster = with_local_files(1).await;
    let name = file_of(&cluster, "t").await.name;
    let backup = cluster.run("backup -", "").await;
    assert_said(&backup, "with 2 files of the archive");
    let folder = cluster.root.path().join("restored");
    let restore = async |change| {
        let backup = with_files_changed(&backup.stdout, change);
        run(raftlog().args(["restore", "-", "--data-dir"]).arg(&folder), &backup).await
    };
    restore(|_| None).await.assert_failed(1, &format!("the backup lacks {name}"));
    restore(|piece| Some(piece.slice(1..)))
        .await
        .assert_failed(1, &format!("damaged copy of {name}"));
    restore(Some).await.ok();
    let inspection = run(raftlog().args(["inspect", "--json"]).arg(&folder), b"").await;
    inspection.ok();
    assert_eq!(inspection.json()["archive_files"], 2);
}

#[tokio::test]
async fn a_backup_that_is_larger_than_the_disk_is_refused_before_anything_is_written() {
    let cluster = Cluster::of(1).start().await;
    let path = cluster.root.path().join("backup");
    cluster.run(&format!("backup {}", path.display()), "").await.ok();
    let sparse_bytes = 8 << 40;
    fs::File::options().write(true).open(&path).unwrap().set_len(sparse_bytes).unwrap();
    let folder = cluster.root.path().join("restored");
    let restore =
        run(raftlog().arg("restore").arg(&path).arg("--data-dir").arg(&folder), b"").await;
    restore.assert_failed(1, "is too small");
    assert!(!folder.join("commitlog").exists());
}
