//! `raftlog bucket release`: deletes the objects of a cluster that this one was restored from.

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Subcommand;
use raftlog_client::{Client, ReleaseClusterResponse};
use raftlog_runtime::format::counted;

use crate::consent::Consent;
use crate::output::say;

#[derive(Subcommand)]
pub enum Action {
    /// Delete the objects of a cluster that this one was restored from
    Release {
        /// The former cluster, as `raftlog status` names it
        cluster_id: String,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(client: Client, Action::Release { cluster_id, consent }: Action) -> Result<()> {
    let amount = client.measure_release(&cluster_id).await?;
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

fn in_words(amount: ReleaseClusterResponse) -> String {
    format!("{} of {}", counted(amount.objects, "object"), ByteSize(amount.bytes))
}
