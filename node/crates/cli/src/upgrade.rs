//! `raftlog upgrade`: shows the cluster version, or raises it.

use anyhow::{Result, bail};
use clap::Subcommand;
use raftlog_client::{Client, DescribeClusterResponse, MemberVersions};
use raftlog_runtime::format::listed;
use raftlog_state::version::Version;
use serde_json::{Value, json};

use crate::output::{TextColumns, print, say, table};

#[derive(Subcommand)]
pub enum Action {
    /// Show the cluster version, and what each member's binary supports
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Raise the cluster version. After this, the old binary cannot be put back
    Finish,
}

pub async fn run(client: Client, action: Action) -> Result<()> {
    match action {
        Action::Status { json: true } => print(as_json(&client.describe_cluster().await?))?,
        Action::Status { json: false } => print(as_text(&client.describe_cluster().await?))?,
        Action::Finish => {
            let finished = client.finish_upgrade().await?;
            let previous = finished.previous_version;
            let version = finished.cluster_version;
            // A node with an older binary takes its own version for the newest.
            if version < Version::MAX.number() {
                let step = next_step(&client.describe_cluster().await?);
                bail!("the cluster stays at version {version}, since a binary is too old. {step}");
            } else if previous == version {
                say!("the cluster is at version {version} already");
            } else {
                say!("raised the cluster version from {previous} to {version}");
            }
        }
    }
    Ok(())
}

fn as_json(cluster: &DescribeClusterResponse) -> Value {
    let member_json = |member: &MemberVersions| {
        json!({
            "name": member.name,
            "min_version": member.min_version,
            "max_version": member.max_version,
        })
    };
    let members: Value = cluster.members.iter().map(member_json).collect();
    json!({ "cluster_version": cluster.cluster_version, "members": members })
}

fn as_text(cluster: &DescribeClusterResponse) -> String {
    let shown =
        |version: Option<u32>| version.map_or("no answer".to_owned(), |number| number.to_string());
    let row = |member: &MemberVersions| {
        [member.name.clone(), shown(member.max_version), shown(member.min_version)]
    };
    let header = ["node", "binary supports", "folder needs"];
    let members = table(header, TextColumns(header.len()), cluster.members.iter().map(row));
    format!("cluster version {}\n\n{members}\n\n{}", cluster.cluster_version, next_step(cluster))
}

fn next_step(cluster: &DescribeClusterResponse) -> String {
    let supported = cluster.members.iter().filter_map(|member| member.max_version);
    let newest = supported.fold(Version::MAX.number(), u32::max);
    let names = |is_chosen: &dyn Fn(Option<u32>) -> bool| {
        let members = cluster.members.iter().filter(|member| is_chosen(member.max_version));
        listed(&members.map(|member| member.name.as_str()).collect::<Vec<_>>())
    };
    let silent = names(&|version| version.is_none());
    let too_old = names(&|version| version.is_some_and(|version| version < newest));
    let is_finished = cluster.cluster_version >= newest;

    let mut steps = Vec::new();
    if !silent.is_empty() {
        let cause = if is_finished { " A binary that is too old gives none." } else { "" };
        steps.push(format!(
            "There is no answer from {silent}: start or remove what is down.{cause}"
        ));
    }
    if !too_old.is_empty() {
        steps.push(format!("For version {newest}, run the new binary on {too_old}."));
    }
    match (is_finished, silent.is_empty() && too_old.is_empty()) {
        (true, true) => "There is nothing to upgrade.".to_owned(),
        (true, false) => steps.join(" "),
        (false, true) => format!(
            "Every member supports version {newest}. `raftlog upgrade finish` turns it on, and after \
             that the old binary cannot be put back."
        ),
        (false, false) => steps.join(" ") + " Then run `raftlog upgrade finish`.",
    }
}
