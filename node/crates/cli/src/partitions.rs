//! Turns a topic and `--partition` into the names of partitions, such as `orders` and `orders#1`.

use anyhow::Result;
use raftlog_client::{Client, partition_name};
use raftlog_runtime::config::UsageError;

/// The names of the partitions that a command is for: only `partition` if it is given, or else all.
pub async fn partition_names(
    client: &Client,
    topic: &str,
    partition: Option<u32>,
) -> Result<Vec<String>> {
    names_among(client.partition_count(topic).await?, topic, partition)
}

/// As [`partition_names`], for a topic that is known to have `count` partitions.
pub fn names_among(count: u32, topic: &str, partition: Option<u32>) -> Result<Vec<String>> {
    match partition {
        Some(number) if number >= count => Err(UsageError(format!(
            "--partition must be below {count}, the count that {topic} has"
        ))
        .into()),
        Some(number) => Ok(vec![partition_name(topic, number)]),
        None => Ok((0..count).map(|number| partition_name(topic, number)).collect()),
    }
}
