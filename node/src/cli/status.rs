//! `raftlog status`: each node's role and progress.

use anyhow::{Result, ensure};
use clap::Args;
use raftlog_client::{Client, StatusResponse};
use raftlog_proto::v1::{NodeStatus, Role};
use serde_json::{Value, json};

use super::output::{print, table};

#[derive(Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let status = client.status().await;
    match (&status, options.json) {
        (Ok(status), true) => print(as_json(status))?,
        (Err(_), true) => print(as_json(&StatusResponse::default()))?,
        (Ok(status), false) => print(as_text(status))?,
        (Err(_), false) => {}
    }
    let StatusResponse { leader, nodes, cluster_id, .. } = status?;
    let up = nodes.iter().filter(|node| node.role() != Role::Unreachable).count();
    let needs =
        if cluster_id.is_empty() { "founding a cluster takes all" } else { "it takes a majority" };
    ensure!(
        leader.is_some(),
        "no leader has a quorum: {up} of {} nodes answer, and {needs}",
        nodes.len()
    );
    Ok(())
}

fn role(node: &NodeStatus) -> String {
    node.role().as_str_name().trim_start_matches("ROLE_").to_lowercase()
}

fn as_json(status: &StatusResponse) -> Value {
    let nodes = status.nodes.iter().map(|node| {
        json!({
            "name": node.name,
            "role": role(node),
            "address": node.address,
            "written_index": node.written_index,
            "flushed_index": node.flushed_index,
            "committed_index": node.committed_index,
            "applied_index": node.applied_index,
            "lag": node.lag,
        })
    });
    json!({
        "cluster_id": Some(&status.cluster_id).filter(|id| !id.is_empty()),
        "leader": status.leader,
        "term": status.term,
        "nodes": nodes.collect::<Value>(),
    })
}

fn as_text(StatusResponse { cluster_id, leader, term, nodes }: &StatusResponse) -> String {
    let rows = nodes.iter().map(|node| {
        let [written, flushed, committed, applied, lag] = [
            node.written_index,
            node.flushed_index,
            node.committed_index,
            node.applied_index,
            node.lag,
        ]
        .map(|number| number.map_or_else(|| "-".to_owned(), |number| number.to_string()));
        [
            node.name.clone(),
            role(node),
            node.address.clone(),
            written,
            flushed,
            committed,
            applied,
            lag,
        ]
    });
    let header = ["NODE", "ROLE", "ADDRESS", "WRITTEN", "FLUSHED", "COMMITTED", "APPLIED", "LAG"];
    let cluster = if cluster_id.is_empty() { "not founded yet" } else { cluster_id };
    let leader = leader.as_deref().unwrap_or("none");
    format!("cluster {cluster}, term {term}, leader {leader}\n\n{}", table(header, 3, rows))
}
