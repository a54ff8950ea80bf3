//! `raftlog leader`: moves the lead.

use anyhow::Result;
use clap::Subcommand;
use raftlog_client::{Client, Role};

use crate::output::say;

#[derive(Subcommand)]
pub enum Action {
    /// Make a voter the leader, and wait until it is
    Transfer { name: String },
}

pub async fn run(client: Client, Action::Transfer { name }: Action) -> Result<()> {
    let members = client.members().await?;
    let was_leader =
        members.iter().any(|member| member.name == name && member.role() == Role::Leader);
    client.transfer_leader(&name).await?;
    say!("{name} leads{}", if was_leader { " already" } else { "" });
    Ok(())
}
