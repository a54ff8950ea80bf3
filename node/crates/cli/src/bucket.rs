//! `raftlog bucket release`: deletes the objects of a cluster that this one was restored from.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Subcommand;
use raftlog_client::{Client, ReleaseClusterResponse};
use raftlog_runtime::archive::latest_archive;
use raftlog_runtime::format::counted;

use crate::consent::Consent;
use crate::output::say;

#[derive(Subcommand)]
pub enum Action {
    /// Delete the objects of a cluster that this one was restored from
    Release {
        /// The former cluster, as `raftlog status` names it
        cluster_id: String,
        /// Its objects were under another bucket.url, and you have deleted them yourself
        #[arg(long)]
        already_deleted: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    let Action::Release { cluster_id, already_deleted, consent } = action;
    let amount = client.measure_release(&cluster_id).await?;
    if amount.objects == 0 && !already_deleted {
        refuse_if_elsewhere(&client, &cluster_id).await?;
    }
    say!(
        "This deletes all that cluster {cluster_id} has in the bucket: {}.\n\
         That cluster must be gone for good. If it still runs, or is started again, its old records are LOST.",
        in_words(amount)
    );
    consent.confirm().await?;
    let deleted = client.release_cluster(&cluster_id).await;
    let deleted = deleted.context("the release is not finished, and is safe to repeat")?;
    say!("released cluster {cluster_id}, and deleted {}", in_words(deleted));
    Ok(())
}

/// A release ends the verdict's reminder, so it must not pass over objects that are under another URL.
async fn refuse_if_elsewhere(client: &Client, cluster_id: &str) -> Result<()> {
    let status = client.status().await?;
    let Some(archive) = latest_archive(&status.nodes) else { return Ok(()) };
    ensure!(
        archive.unreleased_clusters.iter().all(|id| id != cluster_id),
        "cluster {cluster_id} had objects, but none is under {}. If it had another bucket.url, \
         delete the folder {cluster_id} there. Then give --already-deleted",
        archive.bucket_url
    );
    Ok(())
}

fn in_words(amount: ReleaseClusterResponse) -> String {
    format!("{} of {}", counted(amount.objects, "object"), ByteSize(amount.bytes))
}
