//! `raftlog archive`: lists the files that hold old records, or gives up one that is lost.

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Subcommand;
use raftlog_client::{ArchiveFile, Client, partition_name};
use raftlog_runtime::format::counted;
use serde_json::{Value, json};

use crate::consent::Consent;
use crate::output::{TextColumns, print, say, table};

#[derive(Subcommand)]
pub enum Action {
    /// List the files, with the offsets that each holds
    List {
        /// Only this topic's files
        topic: Option<String>,
        /// Only the file of this name
        #[arg(long, value_name = "FILE", conflicts_with = "topic")]
        file: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Accept that a file's records are lost, so that readers and cleaning go on past them
    GiveUp {
        /// As `raftlog status` names it
        file: String,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    match action {
        Action::List { topic, file, json } => {
            let files = match file.as_deref().map(file_name) {
                Some(name) => {
                    let file = client.archive_file(name).await?;
                    vec![file.with_context(|| format!("the archive has no file {name}"))?]
                }
                None => client.archive_files(topic.as_deref()).await?,
            };
            if json {
                print(files.iter().map(as_json).collect::<Value>())?;
            } else {
                let header = ["name", "partition", "place", "first", "last", "records", "size"];
                print(table(header, TextColumns(3), files.iter().map(as_row)))?;
            }
        }
        Action::GiveUp { file, consent } => give_up(&client, file_name(&file), consent).await?,
    }
    Ok(())
}

async fn give_up(client: &Client, name: &str, consent: Consent) -> Result<()> {
    let file = client.describe_lost_file(name).await?;
    say!(
        "This gives up {name}, with {} at offsets {} to {} of topic {:?}, partition {}.\n\
         They will be LOST, and readers will pass over those offsets. If there is a copy of the file, put that back instead.",
        counted(file.records, "record"),
        file.first_offset,
        last_offset(&file),
        file.topic,
        file.partition
    );
    consent.confirm().await?;
    client.give_up_file(name).await?;
    say!("gave up {name}");
    Ok(())
}

/// Errors name a file by its path or URL, and an operator may paste that.
fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn last_offset(file: &ArchiveFile) -> u64 {
    file.end_offset.saturating_sub(1)
}

fn place(file: &ArchiveFile) -> &'static str {
    if file.is_in_bucket { "bucket" } else { "local" }
}

fn as_row(file: &ArchiveFile) -> [String; 7] {
    [
        file.name.clone(),
        partition_name(&file.topic, file.partition),
        place(file).to_owned(),
        file.first_offset.to_string(),
        last_offset(file).to_string(),
        file.records.to_string(),
        ByteSize(file.bytes).to_string(),
    ]
}

fn as_json(file: &ArchiveFile) -> Value {
    json!({
        "name": file.name,
        "topic": file.topic,
        "partition": file.partition,
        "first_offset": file.first_offset,
        "end_offset": file.end_offset,
        "records": file.records,
        "bytes": file.bytes,
        "place": place(file),
    })
}
