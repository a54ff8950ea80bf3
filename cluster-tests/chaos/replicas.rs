//! Takes each node's own copy of the topic, once the faults have ended.

use std::time::Duration;

use raftlog_client::{Client, Consistency, Error, Start};
use tokio::time::timeout;

use super::clients::{TOPIC, values};
use super::history::{Append, Fate, History, Value};
use crate::{TEST_TIMEOUT, grpc};

/// Each client in `nodes` knows just one node.
pub async fn take_replicas(nodes: &[Client], history: &mut History) -> Result<(), Error> {
    // Whatever was still on its way is committed before this, or never.
    let during = Duration::ZERO..Duration::MAX;
    history.appends.push(Append { during, values: vec![Value::of(b"")], fate: Fate::Unknown });
    nodes[0].producer(TOPIC)?.send(grpc::record("")).await?.await?;
    let end = nodes[0].describe_topic(TOPIC).await?.end_offset;
    for node in nodes {
        let first = node.describe_topic(TOPIC).await?.first_offset;
        let mut consumer =
            node.clone().with_consistency(Consistency::Local).consumer(TOPIC, Start::Oldest);
        let mut records = Vec::new();
        while records.last().map_or(first, |(offset, _)| offset + 1) < end {
            let Ok(page) = timeout(TEST_TIMEOUT, consumer.next_page()).await else {
                let name = history.replicas.len() + 1;
                let last = records.last();
                history.unrecovered.push(format!("n{name} served no record after {last:?}"));
                break;
            };
            records.extend(values(&page?));
        }
        // A request that its client had given up on may arrive even later.
        records.retain(|(offset, _)| *offset < end);
        history.add_replica(first, records);
    }
    Ok(())
}
