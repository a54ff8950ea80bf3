//! `raftlog member`: lists the members, or removes one.

use anyhow::Result;
use clap::Subcommand;
use raftlog_client::Client;
use raftlog_runtime::format::role;
use serde_json::{Value, json};

use crate::output::{TextColumns, print, say, table};

#[derive(Subcommand)]
pub enum Action {
    /// List the members. `serve --join` adds one
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Take a member out, whether or not it runs
    Remove { name: String },
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    match action {
        Action::List { json } => {
            let members = client.members().await?.into_iter();
            let rows = members.map(|member| {
                [member.name.clone(), role(member.role()), member.address, member.peer_address]
            });
            if json {
                print(rows.map(as_json).collect::<Value>())?;
            } else {
                print(table(["name", "role", "address", "peer address"], TextColumns(4), rows))?;
            }
        }
        Action::Remove { name } => {
            client.remove_member(&name).await?;
            say!("removed {name}");
        }
    }
    Ok(())
}

fn as_json([name, role, address, peer_address]: [String; 4]) -> Value {
    json!({ "name": name, "role": role, "address": address, "peer_address": peer_address })
}
