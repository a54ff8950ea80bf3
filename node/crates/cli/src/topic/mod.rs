//! `raftlog topic`: creates, changes, describes and deletes a topic.

mod describe;
mod losses;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::{Args, Subcommand, ValueEnum};
use raftlog_client::{Amount, Client, Compression, Reason, Selection, TopicDetails, TopicSettings};
use raftlog_proto::limits;
use raftlog_runtime::config::values::{duration, or_none};
use raftlog_runtime::config::{UsageError, retained_size};
use raftlog_runtime::format::{compression, counted, retention};

use crate::consent::Consent;
use crate::output::say;

#[derive(Subcommand)]
pub enum Action {
    /// Create a topic
    Create {
        name: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// Change the settings that are given
    Update {
        name: String,
        #[command(flatten)]
        settings: Settings,
        /// Stop compacting
        #[arg(long, conflicts_with_all = ["compact", "keep_tombstones"])]
        no_compact: bool,
        /// Go back to the nodes' retention, without compaction
        #[arg(long, conflicts_with_all = ["max_age", "max_size", "compact", "keep_tombstones"])]
        node_retention: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Show a topic's settings, and what each partition holds
    Describe {
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove the records below an offset
    Truncate {
        name: String,
        /// The first offset that stays
        #[arg(long, value_name = "OFFSET")]
        before: u64,
        /// Required if the topic has more than one
        #[arg(long, value_name = "P")]
        partition: Option<u32>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Remove every record that has a key, in all partitions and among the delayed batches
    Erase {
        name: String,
        /// The key
        #[arg(long)]
        key: OsString,
        #[command(flatten)]
        consent: Consent,
    },
    /// Remove a topic, with its positions, producers and delayed batches
    Delete {
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub struct Settings {
    /// How many partitions it has. They can be added, but not removed
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=limits::PARTITIONS as i64))]
    partitions: Option<u32>,
    /// Delete records that are older, such as 7d. With none, keep them for ever
    #[arg(long, value_name = "DURATION", value_parser = millis_or_none)]
    max_age: Option<u64>,
    /// Trim each partition to no less than this, such as 10GiB, or none for no limit
    #[arg(long, value_name = "SIZE", value_parser = max_size)]
    max_size: Option<u64>,
    /// Keep only the last record of each key
    #[arg(long)]
    compact: bool,
    /// How long a tombstone outlives the records that it deleted [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    keep_tombstones: Option<Duration>,
    /// Remove a superseded record within this time, such as 1h. With none, the nodes' cleaner.erase_within applies
    #[arg(long, value_name = "DURATION", value_parser = millis_or_none)]
    compact_within: Option<u64>,
    /// With a bucket, keep older records only there: such as 6h, or forever. With none, the nodes' bucket.local_age
    /// applies
    #[arg(long, value_name = "DURATION", value_parser = local_age)]
    local_age: Option<u64>,
    /// How new batches are stored. A new topic has `producer`
    #[arg(long, value_enum, value_name = "CODEC")]
    compression: Option<CompressionChoice>,
}

#[derive(Clone, Copy, ValueEnum)]
enum CompressionChoice {
    /// A Kafka producer's batch stays as it was packed, and other records stay plain
    Producer,
    /// Every batch is stored plain
    None,
    /// The node packs every batch with LZ4
    Lz4,
    /// The node packs every batch with Zstandard
    Zstd,
}

impl From<CompressionChoice> for Compression {
    fn from(choice: CompressionChoice) -> Self {
        match choice {
            CompressionChoice::Producer => Self::Producer,
            CompressionChoice::None => Self::None,
            CompressionChoice::Lz4 => Self::Lz4,
            CompressionChoice::Zstd => Self::Zstd,
        }
    }
}

/// `none` gives 0, which takes the topic's own time away.
fn millis_or_none(text: &str) -> Result<u64, String> {
    Ok(or_none(text, duration)?.map(millis).unwrap_or_default())
}

fn local_age(text: &str) -> Result<u64, String> {
    if text.trim() == "forever" { Ok(limits::FOR_EVER_MS) } else { millis_or_none(text) }
}

/// In bytes. `none` gives 0, which means no limit.
fn max_size(text: &str) -> Result<u64, String> {
    Ok(or_none(text, retained_size)?.unwrap_or_default())
}

/// Rounded up, since zero means no limit.
fn millis(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000) as u64
}

impl Settings {
    fn to_message(&self) -> TopicSettings {
        TopicSettings {
            partitions: self.partitions,
            max_age_ms: self.max_age,
            max_bytes: self.max_size,
            compact: self.compact.then_some(true),
            keep_tombstones_ms: self.keep_tombstones.map(millis),
            node_retention: false,
            compression: self.compression.map_or(Compression::Unspecified, Into::into).into(),
            compact_within_ms: self.compact_within,
            local_age_ms: self.local_age,
        }
    }
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    match action {
        Action::Create { name, settings } => {
            let settings = settings.to_message();
            client.create_topic(&name, settings).await?;
            let details = client.topic_details(&name).await?;
            say!("created {name}: {}", summary(&details));
            note_missing_bucket(&settings, &details);
            Ok(())
        }
        Action::Update { name, settings, no_compact, node_retention, consent } => {
            let given = settings.to_message();
            let compact = given.compact.or(no_compact.then_some(false));
            update(&client, &name, TopicSettings { compact, node_retention, ..given }, consent)
                .await
        }
        Action::Describe { name, json } => describe::run(&client, &name, json).await,
        Action::Truncate { name, before, partition, consent } => {
            truncate(&client, &name, partition, before, consent).await
        }
        Action::Erase { name, key, consent } => {
            erase(&client, &name, key.into_encoded_bytes(), consent).await
        }
        Action::Delete { name, consent } => delete(&client, &name, consent).await,
    }
}

async fn update(
    client: &Client,
    name: &str,
    settings: TopicSettings,
    consent: Consent,
) -> Result<()> {
    if settings == TopicSettings::default() {
        bail!(UsageError("give a setting to change: see `raftlog topic update --help`".into()));
    }
    let before = client.topic_details(name).await?;
    losses::confirm(client, &before, &settings, consent).await?;
    client.update_topic(name, settings).await?;
    let after = client.topic_details(name).await?;
    if after.settings == before.settings {
        say!("{name} is unchanged: {}", summary(&after));
    } else {
        say!("updated {name}: {}", summary(&after));
    }
    note_missing_bucket(&settings, &after);
    Ok(())
}

fn note_missing_bucket(given: &TopicSettings, details: &TopicDetails) {
    if given.local_age_ms() > 0 && !details.has_bucket {
        say!("The cluster has no bucket, so the local age has no effect until bucket.url is set.");
    }
}

async fn truncate(
    client: &Client,
    name: &str,
    partition: Option<u32>,
    before: u64,
    consent: Consent,
) -> Result<()> {
    let amount = client.measure_topic(name, selection(partition, Some(before))).await?;
    let place = match partition {
        Some(number) => format!("partition {number} of {name}"),
        None => name.to_owned(),
    };
    let details = client.topic_details(name).await?;
    let bounds = details.partitions.get(partition.unwrap_or_default() as usize);
    if let Some(bounds) = bounds
        && bounds.first_offset >= before
    {
        say!("{place} begins at offset {} already, so nothing was removed", bounds.first_offset);
        return Ok(());
    }
    say!("This deletes {} from {place}, which will begin at offset {before}.", records(&amount));
    consent.confirm().await?;
    client.truncate_topic(name, partition, before).await?;
    say!("truncated {place}");
    Ok(())
}

async fn erase(client: &Client, name: &str, key: Vec<u8>, consent: Consent) -> Result<()> {
    let mut with_key = Selection::default();
    with_key.key = Some(key.clone());
    let amount = match client.measure_topic(name, with_key).await {
        Ok(amount) => {
            let delayed =
                delayed(&amount).map(|batches| format!(", and any with that key in {batches}"));
            say!("This erases {} from {name}{}.", records(&amount), delayed.unwrap_or_default());
            Some(amount)
        }
        // The key must be hidden even while the bucket is down.
        Err(error)
            if matches!(error.reason(), Some(Reason::StorageFailed | Reason::DataDamaged)) =>
        {
            say!(
                "This erases all records with that key from {name}. They cannot be counted now: {error}"
            );
            None
        }
        Err(error) => return Err(error.into()),
    };
    consent.confirm().await?;
    client.erase_key(name, key).await?;
    if amount.is_none_or(|amount| amount.records > 0) {
        say!("erased the key. `raftlog clean` takes its records off the disks now");
    } else {
        say!(
            "{name} has no record with that key. If its delayed batches or dead letters had any, \
             those are gone"
        );
    }
    Ok(())
}

async fn delete(client: &Client, name: &str, consent: Consent) -> Result<()> {
    let mut everything = Selection::default();
    everything.is_rough = true;
    let amount = client.measure_topic(name, everything).await?;
    let delayed = delayed(&amount).map(|batches| format!(", {batches}")).unwrap_or_default();
    say!("This deletes {name} with {}{delayed} and all positions in it.", records(&amount));
    let subscriptions = client.subscriptions(Some(name)).await?;
    let with_dead_letters = subscriptions.iter().filter(|details| details.dead_letters > 0);
    for settings in with_dead_letters.filter_map(|details| details.settings.as_ref()) {
        say!("Its dead letters stay in {}.", settings.dead_letter_topic);
    }
    consent.confirm().await?;
    client.delete_topic(name).await?;
    say!("deleted {name}");
    Ok(())
}

/// The records of one partition or of all, and only those below the offset `before` if it is given.
fn selection(partition: Option<u32>, before: Option<u64>) -> Selection {
    let mut selection = Selection::default();
    selection.partition = partition;
    selection.before = before;
    selection
}

fn records(amount: &Amount) -> String {
    let about = if amount.is_estimate { "about " } else { "" };
    format!("{about}{} ({})", counted(amount.records, "record"), ByteSize(amount.bytes))
}

fn delayed(amount: &Amount) -> Option<String> {
    (amount.delayed_batches > 0).then(|| counted(amount.delayed_batches, "delayed batch"))
}

/// "4 partitions, kept for 7days, compression: lz4".
fn summary(details: &TopicDetails) -> String {
    let partitions = counted(details.partitions.len() as u64, "partition");
    let settings = details.settings.unwrap_or_default();
    format!("{partitions}, {}, compression: {}", retention(&settings), compression(&settings))
}
