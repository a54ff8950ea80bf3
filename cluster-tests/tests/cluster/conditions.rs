//! Appends that expect an offset.

use cluster_tests::Cluster;
use cluster_tests::grpc::*;
use futures_util::future::join_all;
use raftlog_client::Reason;
use raftlog_proto::v1::AppendRequest;

#[tokio::test]
async fn of_many_racing_writers_exactly_one_wins() {
    let cluster = Cluster::of(3).start().await;
    let logs: Vec<Log> = cluster.nodes.iter().map(connect).collect();
    for round in 0..10 {
        let request = |writer: usize| {
            produced(
                &format!("{round}-{writer}"),
                0,
                AppendRequest { expected_offset: Some(round * 2), ..batch("t", "a b") },
            )
        };
        let answers =
            join_all((0..30).map(|writer| append(&logs[writer % 3], request(writer)))).await;
        let (won, lost): (Vec<_>, Vec<_>) =
            answers.into_iter().enumerate().partition(|(_, answer)| answer.is_ok());
        assert_eq!(won.len(), 1);
        for refusal in lost.into_iter().map(|(_, answer)| failure(answer)) {
            assert_eq!(
                (refusal.reason(), refusal.get("end_offset")),
                (Reason::OffsetMismatch, Some(&*(round * 2 + 2).to_string()))
            );
        }
        assert_eq!(
            append(&logs[0], request(won[0].0)).await.unwrap().first_offset,
            Some(round * 2)
        );
    }
}

#[tokio::test]
async fn the_append_command_writes_only_at_the_offset_that_it_expects() {
    let cluster = Cluster::of(1).start().await;
    cluster.run("append t", "x\n".repeat(20)).await.ok();
    cluster.run("append t --expect-offset 19", "").await.assert_failed(1, "is 20, and not 19");
    cluster.run("append t --expect-offset 19", "x").await.assert_failed(1, "OFFSET_MISMATCH");
    cluster.run("append t --expect-offset 20", "x\n".repeat(25_000)).await.ok();
    assert_eq!(cluster.client().describe_topic("t").await.unwrap().end_offset, 25_020);
}
