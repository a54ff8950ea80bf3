//! `raftlog topic describe`: a topic's settings, and what each partition holds.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use bytesize::ByteSize;
use futures_util::{StreamExt, TryStreamExt, stream};
use raftlog_client::{Amount, Client, TopicDetails};
use raftlog_runtime::format::compression;
use serde_json::{Value, json};

use crate::output::{TextColumns, print, say, table};
use crate::topic::{note_missing_bucket, selection, summary};

const CONCURRENT_MEASUREMENTS: usize = 8;

pub async fn run(client: &Client, name: &str, json: bool) -> Result<()> {
    let details = client.topic_details(name).await?;
    let amounts = measure_partitions(client, &details).await?;
    if json {
        return Ok(print(as_json(&details, &amounts))?);
    }
    print(as_text(&details, &amounts))?;
    note_missing_bucket(&details.settings.unwrap_or_default(), &details);
    if amounts.iter().any(|amount| amount.is_estimate) {
        say!("Figures with ~ are estimates: a count needs the bucket, which is failing or slow.");
    }
    Ok(())
}

/// Once one partition has waited for the bucket in vain, the later ones do not wait for it.
async fn measure_partitions(client: &Client, details: &TopicDetails) -> Result<Vec<Amount>> {
    let has_estimated = &AtomicBool::new(false);
    let measure = |number| async move {
        let mut partition = selection(Some(number), None);
        partition.with_stored_bytes = true;
        partition.is_rough = has_estimated.load(Ordering::Relaxed);
        let amount = client.measure_topic(&details.name, partition).await?;
        has_estimated.fetch_or(amount.is_estimate, Ordering::Relaxed);
        Ok(amount)
    };
    let numbers = stream::iter(0..details.partitions.len() as u32);
    numbers.map(measure).buffered(CONCURRENT_MEASUREMENTS).try_collect().await
}

/// `amounts` has what each partition holds.
fn as_text(details: &TopicDetails, amounts: &[Amount]) -> String {
    let partitions = details.partitions.iter().zip(amounts).enumerate();
    let rows = partitions.map(|(number, (partition, amount))| {
        let about = if amount.is_estimate { "~" } else { "" };
        [
            number.to_string(),
            format!("{about}{}", amount.records),
            format!("{about}{}", ByteSize(amount.bytes)),
            partition.first_offset.to_string(),
            partition.end_offset.to_string(),
            amount.delayed_batches.to_string(),
            ByteSize(amount.local_bytes).to_string(),
            ByteSize(amount.bucket_bytes).to_string(),
        ]
    });
    let header = ["partition", "records", "size", "first", "end", "delayed", "local", "bucket"];
    let rows = table(header, TextColumns(1), rows);
    let local = ByteSize(amounts.iter().map(|amount| amount.local_bytes).sum());
    let bucket = ByteSize(amounts.iter().map(|amount| amount.bucket_bytes).sum());
    format!(
        "{}: {}\n\n{rows}\n\nIn all, {local} on each node's disk and {bucket} in the bucket.",
        details.name,
        summary(details)
    )
}

fn as_json(details: &TopicDetails, amounts: &[Amount]) -> Value {
    let settings = details.settings.unwrap_or_default();
    let partitions = details.partitions.iter().zip(amounts).enumerate();
    let partitions = partitions.map(|(number, (partition, amount))| {
        json!({
            "partition": number,
            "name": partition.name,
            "first_offset": partition.first_offset,
            "end_offset": partition.end_offset,
            "records": amount.records,
            "bytes": amount.bytes,
            "is_estimate": amount.is_estimate,
            "local_bytes": amount.local_bytes,
            "bucket_bytes": amount.bucket_bytes,
            "delayed_batches": amount.delayed_batches,
        })
    });
    json!({
        "name": details.name,
        "id": details.id,
        "node_retention": settings.node_retention,
        "max_age_ms": settings.max_age_ms.filter(|&limit| limit > 0),
        "max_size_bytes": settings.max_bytes.filter(|&limit| limit > 0),
        "compact": settings.compact,
        "keep_tombstones_ms": settings.keep_tombstones_ms,
        "compact_within_ms": settings.compact_within_ms,
        "local_age_ms": settings.local_age_ms,
        "compression": compression(&settings),
        "partitions": partitions.collect::<Value>(),
    })
}
