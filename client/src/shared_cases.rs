//! Holds the crate to `tests/cases.toml`, which the Python package is held to as well.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use cluster_tests::{Cluster, wait_until};
use raftlog_proto::CLUSTER_ID_KEY;
use serde::Deserialize;
use tonic::{Code, Response, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::{Client, Error, Failure, Record, Start, TopicSettings, Transaction, partition_name};

#[derive(Deserialize)]
struct Cases {
    retries: Vec<RetryCase>,
    partitioning: Vec<PartitioningCase>,
}

#[derive(Debug, Deserialize)]
struct RetryCase {
    answers: Vec<String>,
    outcome: Option<String>,
}

#[derive(Debug, Deserialize)]
struct PartitioningCase {
    partitions: u32,
    #[serde(default)]
    suffix: String,
    keys: Vec<String>,
    to: Vec<u32>,
}

fn cases() -> Cases {
    toml::from_str(include_str!("../tests/cases.toml")).unwrap()
}

fn answer(text: &str) -> Result<Response<()>, Status> {
    let mut status = if let Some(name) = text.strip_prefix("code:") {
        let is_named =
            |code: &Code| format!("{code:?}").eq_ignore_ascii_case(&name.replace('_', ""));
        Status::new((1..17).map(Code::from).find(is_named).unwrap(), "")
    } else if let Some((reason, outcome)) = text.split_once(' ') {
        let metadata = [("outcome".to_owned(), outcome.to_owned())];
        let details = ErrorDetails::with_error_info(reason, "raftlog", metadata);
        Status::with_error_details(Code::Aborted, "", details)
    } else {
        return Ok(Response::new(()));
    };
    status.metadata_mut().insert(CLUSTER_ID_KEY, "cluster".parse().unwrap());
    Err(status)
}

#[tokio::test(start_paused = true)]
async fn calls_are_retried_as_the_table_says() {
    for case in cases().retries {
        let client = Client::new(["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"]).unwrap();
        let attempts = AtomicUsize::new(0);
        let send = |_, ()| {
            std::future::ready(answer(&case.answers[attempts.fetch_add(1, Ordering::Relaxed)]))
        };
        let result = client.call((), send).await;
        assert_eq!(attempts.into_inner(), case.answers.len(), "{case:?}");
        let last = answer(&case.answers[case.answers.len() - 1]).err();
        assert_eq!(result.is_err(), last.is_some(), "{case:?}");
        let expected = last.as_ref().and_then(Failure::from_status).map(|failure| failure.reason());
        assert_eq!(result.as_ref().err().and_then(Error::reason), expected, "{case:?}");
        if let Err(Error::Refused(failure)) = result {
            assert_eq!(failure.get("outcome"), case.outcome.as_deref(), "{case:?}");
        }
    }
}

/// The partition of each record, by its value.
async fn places(client: &Client, topic: &str, partitions: u32) -> Vec<u32> {
    let mut places = Vec::new();
    for partition in 0..partitions {
        let page = client.read(&partition_name(topic, partition), Start::Oldest, 0).await.unwrap();
        places.extend(
            page.records.into_iter().map(|stored| (stored.record.unwrap().value, partition)),
        );
    }
    places.sort();
    places.into_iter().map(|(_, partition)| partition).collect()
}

#[tokio::test]
async fn every_call_divides_records_as_the_table_says() {
    let cluster = Cluster::of(1).start().await;
    let client = Client::new(cluster.endpoints()).unwrap();
    for (number, case) in cases().partitioning.iter().enumerate() {
        let record = |(place, key): (u8, &String)| Record {
            key: key.clone().into(),
            value: vec![place].into(),
            ..Record::default()
        };
        let records = Vec::from_iter((0..).zip(&case.keys).map(record));
        for call in ["append", "append_at", "transact", "send_batch"] {
            let topic = format!("{call}-{number}");
            let settings =
                TopicSettings { partitions: Some(case.partitions), ..TopicSettings::default() };
            client.create_topic(&topic, settings).await.unwrap();
            let name = format!("{topic}{}", case.suffix);
            let records = records.clone();
            let appended = match call {
                "append" => client.append(&name, records).await,
                "append_at" => client.append_at(&name, SystemTime::now(), records).await,
                "transact" => {
                    let transaction = Transaction::new().append(&name, records);
                    client.transact(transaction).await.map(|mut appended| appended.remove(0))
                }
                _ => client.producer(&name).unwrap().send_batch(records).await.unwrap().await,
            };
            assert_eq!(appended.unwrap().partition, case.to[0], "{call}: {case:?}");
            let stored = async || places(&client, &topic, case.partitions).await;
            wait_until("the records", async || stored().await.len() >= case.to.len()).await;
            assert_eq!(stored().await, case.to, "{call}: {case:?}");
        }
    }
}
