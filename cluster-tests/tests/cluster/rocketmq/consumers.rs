//! Filters, and the leases of push consumers.

use std::time::Duration;

use cluster_tests::Cluster;
use cluster_tests::rocketmq::pb::{self, Code};
use cluster_tests::rocketmq::{RocketMq, code, message, poll};

use super::{bodies, plain, send, start, system};

/// A poll for one message that the filter selects.
fn filtered(kind: pb::filter::Type, expression: &str) -> pb::Poll {
    let filter = pb::Filter { r#type: kind.into(), expression: expression.into() };
    pb::Poll { filter_expression: Some(filter), batch_size: 1, ..poll("t", "g") }
}

#[tokio::test]
async fn a_new_filter_applies_from_the_groups_position() {
    let (_cluster, ports) = start(1).await;
    for (id, tag) in [("1", "blue"), ("2", "red"), ("3", "red"), ("4", "blue")] {
        send(&ports[0], message("t", id, id, |system| system.tag = Some(tag.into()))).await;
    }
    let receive = async |tags| ports[0].receive(filtered(pb::filter::Type::Tag, tags)).await;
    assert_eq!(bodies(&receive(" red ").await.1), "2");
    assert_eq!(bodies(&receive("green||blue").await.1), "4");
    assert_eq!(receive("*").await.0.code(), Code::MessageNotFound);
}

#[tokio::test]
async fn an_sql_filter_is_refused() {
    let (_cluster, ports) = start(1).await;
    let (refusal, _) = ports[0].receive(filtered(pb::filter::Type::Sql, "a > 1")).await;
    assert_eq!(refusal.code(), Code::IllegalFilterExpression);
    assert!(refusal.message.contains("no SQL filters"), "{refusal:?}");
}

/// A push consumer's poll. Its retry has the same `attempt_id`.
fn pushed(attempt_id: &str) -> pb::Poll {
    pb::Poll { auto_renew: true, attempt_id: Some(attempt_id.into()), ..poll("t", "g") }
}

/// A leader and a follower. A push consumer has got the messages `a`, `b` and `c` from the first
/// node.
async fn with_pushed_messages() -> (Cluster, Vec<RocketMq>, Vec<pb::Message>) {
    let (cluster, ports) = start(2).await;
    ports[0].send(["a", "b", "c"].map(plain).into()).await.unwrap();
    cluster.run("subscription create t g --max-attempts 1", "").await.ok();
    let (_, held) = ports[0].receive(pushed("1")).await;
    assert_eq!(bodies(&held), "a b c");
    (cluster, ports, held)
}

fn handle(message: &pb::Message) -> String {
    system(message).receipt_handle().to_owned()
}

async fn ack(port: &RocketMq, handles: &[String]) -> pb::AckResults {
    let entry =
        |handle: &String| pb::acks::Ack { receipt_handle: handle.clone(), ..Default::default() };
    let acks = pb::Acks { entries: handles.iter().map(entry).collect() };
    port.service.clone().ack_message(acks).await.unwrap().into_inner()
}

async fn postpone_by_an_hour(port: &RocketMq, message: &pb::Message) -> pb::Postponed {
    let postponement = pb::Postponement {
        receipt_handle: handle(message),
        invisible_duration: Duration::from_secs(3600).try_into().ok(),
    };
    port.service.clone().change_invisible_duration(postponement).await.unwrap().into_inner()
}

#[tokio::test]
async fn a_push_consumer_gets_a_lost_answer_again_from_any_node() {
    let (_cluster, ports, held) = with_pushed_messages().await;
    for port in &ports {
        assert_eq!(port.receive(pushed("1")).await.1, held);
    }
    assert_eq!(ports[0].receive(pushed("2")).await.1, []);
}

#[tokio::test]
async fn a_new_leader_gives_a_repeated_receive_the_leases_that_the_last_one_granted() {
    let (mut cluster, ports) = start(3).await;
    ports[0].send(["a", "b"].map(plain).into()).await.unwrap();
    let leader = cluster.leader().await;
    let (_, first) = ports[leader].receive(pushed("1")).await;
    assert_eq!(bodies(&first), "a b");
    cluster.nodes[leader].kill();
    assert_eq!(ports[(leader + 1) % 3].receive(pushed("1")).await.1, first);
}

#[tokio::test]
async fn each_acknowledgement_of_a_request_gets_its_own_code() {
    let (_cluster, ports, held) = with_pushed_messages().await;
    let results = ack(&ports[1], &[handle(&held[0]), "made up".into()]).await;
    let statuses = [&results.status, &results.entries[0].status, &results.entries[1].status];
    assert_eq!(
        statuses.map(code),
        [Code::InvalidReceiptHandle, Code::Ok, Code::InvalidReceiptHandle]
    );
}

#[tokio::test]
async fn a_postponed_message_keeps_its_handle() {
    let (_cluster, ports, held) = with_pushed_messages().await;
    let postponed = postpone_by_an_hour(&ports[1], &held[1]).await;
    assert_eq!((code(&postponed.status), postponed.receipt_handle), (Code::Ok, handle(&held[1])));
}

#[tokio::test]
async fn a_push_consumer_that_leaves_gives_up_the_messages_that_it_has_not_settled() {
    let (_cluster, ports, held) = with_pushed_messages().await;
    ack(&ports[1], &[handle(&held[0])]).await;
    postpone_by_an_hour(&ports[1], &held[1]).await;
    let farewell = ports[0].request(pb::Presence::default());
    ports[0].service.clone().notify_client_termination(farewell).await.unwrap();
    assert_eq!(bodies(&ports[1].receive(poll("t", "g")).await.1), "c");
}
