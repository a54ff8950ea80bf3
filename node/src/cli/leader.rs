//! `raftlog leader`: moves the lead.

use anyhow::Result;
use clap::Subcommand;
use raftlog_client::Client;

use super::output::say;

#[derive(Subcommand)]
pub enum Action {
    /// Make a voter the leader, and wait until it is
    Transfer { name: String },
}

pub async fn run(client: Client, Action::Transfer { name }: Action) -> Result<()> {
    client.transfer_leader(&name).await?;
    say!("{name} leads");
    Ok(())
}
