//! Pipelines of appends, on a node in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::{StreamExt, stream};
use raftlog_cluster::router::Consistency;
use raftlog_core::Offset;
use raftlog_proto::v1::AppendRequest;
use raftlog_state::Refusal;

use super::pipeline::MAX_UNANSWERED;
use super::*;
use crate::Broker;
use crate::test_support::{TOPIC, append_request};

fn plain() -> AppendRequest {
    append_request(TOPIC, &["value"])
}

/// Only the state can refuse this request, so it fails once it is in the log.
fn at_a_wrong_offset() -> AppendRequest {
    AppendRequest { expected_offset: Some(999), ..plain() }
}

fn is_offset_mismatch(answer: &Result<Option<Offset>, Error>) -> bool {
    matches!(answer, Err(Error::Refused { refusal: Refusal::OffsetMismatch { .. }, .. }))
}

async fn answers_in_order(
    broker: &Arc<Broker>,
    requests: Vec<AppendRequest>,
) -> Vec<Result<Option<Offset>, Error>> {
    let validator = broker.clone();
    let batches = stream::iter(requests).then(move |request| {
        let validator = validator.clone();
        async move { validator.validated(&request).await }
    });
    let answers = broker.appender.append_in_order(batches);
    answers.map(|answer| Ok(answer?.first_offset)).collect().await
}

async fn end_of_the_topic(broker: &Broker) -> u64 {
    let described = broker.topics.describe_partition(&Caller::Anonymous, TOPIC, Consistency::Local);
    described.await.unwrap().end.0
}

#[tokio::test]
async fn batches_get_their_offsets_in_the_order_of_their_stream() {
    let broker = Broker::for_test(1).await;
    let answers = answers_in_order(&broker, vec![plain(); 50]).await;
    assert_eq!(answers, Vec::from_iter((0..50).map(|offset| Ok(Some(Offset(offset))))));
}

#[tokio::test]
async fn a_stream_is_answered_no_further_than_its_first_refusal() {
    let broker = Broker::for_test(1).await;
    let answers = answers_in_order(&broker, vec![plain(), at_a_wrong_offset(), plain()]).await;
    assert_eq!(answers.len(), 2);
    assert!(is_offset_mismatch(&answers[1]), "{answers:?}");
}

#[tokio::test]
async fn an_invalid_batch_is_answered_after_those_before_it() {
    let broker = Broker::for_test(1).await;
    let answers = answers_in_order(&broker, vec![plain(), append_request(TOPIC, &[])]).await;
    assert!(matches!(answers[..], [Ok(Some(Offset(0))), Err(Error::Invalid(..))]), "{answers:?}");
}

#[tokio::test]
async fn nothing_behind_an_invalid_batch_is_appended() {
    let broker = Broker::for_test(1).await;
    answers_in_order(&broker, vec![append_request(TOPIC, &[]), plain()]).await;
    let later = broker.appender.append(broker.validated(&plain()).await.unwrap()).await.unwrap();
    assert_eq!(later.first_offset, Some(Offset(0)));
}

#[tokio::test]
async fn a_bare_pipeline_goes_on_after_a_refusal() {
    let broker = Broker::for_test(1).await;
    let (mut submitter, mut answers) = broker.appender.pipeline::<_, Error>();
    for (tag, request) in [("first", at_a_wrong_offset()), ("second", plain())] {
        submitter.submit(broker.validated(&request).await.unwrap(), || tag).await.unwrap();
    }
    let mut next = async || {
        let (answer, tag, _slot) = answers.next().await.unwrap();
        (tag, answer.map(|appended| appended.first_offset))
    };
    let (_tag, first_answer) = next().await;
    assert!(is_offset_mismatch(&first_answer));
    assert_eq!(next().await, ("second", Ok(Some(Offset(0)))));
}

#[tokio::test]
async fn a_stream_whose_answers_are_not_taken_is_read_no_further() {
    let broker = Broker::for_test(1).await;
    let batches_read = Arc::new(AtomicUsize::new(0));
    let batches = stream::repeat((broker.clone(), batches_read.clone())).then(
        |(broker, batches_read)| async move {
            batches_read.fetch_add(1, Ordering::Relaxed);
            broker.validated(&plain()).await
        },
    );
    let _untaken = broker.appender.append_in_order(batches);
    while end_of_the_topic(&broker).await < MAX_UNANSWERED as u64 {
        tokio::task::yield_now().await;
    }
    // This gives the pipeline the time of one more commit to read on.
    broker.appender.append(broker.validated(&plain()).await.unwrap()).await.unwrap();
    assert_eq!(batches_read.load(Ordering::Relaxed), MAX_UNANSWERED);
}
