//! `raftlog status`: the verdict, each node's progress, and the percentiles of each stage.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use raftlog_client::{Client, Error, StatusResponse, SubscriptionDetails};
use raftlog_proto::v1::{ArchiveStatus, NodeStatus, Role};
use raftlog_runtime::archive::{archive_sizes, latest_archive};
use raftlog_runtime::disk::flush_micros;
use raftlog_runtime::format::{
    NODE_COLUMNS, STAGE_COLUMNS, counted, millis, node_row, role, stage_rows,
};
use serde_json::{Value, json};

use crate::output::{TextColumns, print, table};
use crate::signals::stop_signal;
use crate::subscription;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const LISTING_TIMEOUT: Duration = Duration::from_secs(2);
/// The subscriptions with the oldest records are shown.
const MAX_SUBSCRIPTIONS_SHOWN: usize = 20;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Options {
    /// Show it anew every second, until Ctrl-C
    #[arg(long)]
    watch: bool,
    /// Print JSON, one line each time
    #[arg(long)]
    json: bool,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    if options.watch {
        return watch(&client, options.json).await;
    }
    let status = client.status().await;
    let subscriptions = subscriptions(&client, status.as_ref().ok()).await;
    match (&status, options.json) {
        (_, true) => print(as_json(&or_down(status.clone()), subscriptions))?,
        (Ok(status), false) => print(as_text(status, subscriptions))?,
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

async fn watch(client: &Client, json: bool) -> Result<()> {
    let mut stop = std::pin::pin!(stop_signal()?);
    let is_terminal = std::io::stdout().is_terminal();
    let before = if is_terminal { CLEAR_SCREEN } else { "" };
    let after = if is_terminal { "" } else { "\n" };
    let mut ticks = tokio::time::interval(WATCH_INTERVAL);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let status = tokio::select! {
            status = async { ticks.tick().await; client.status().await } => or_down(status),
            () = &mut stop => return Ok(()),
        };
        let subscriptions = subscriptions(client, Some(&status)).await;
        print(if json {
            as_json(&status, subscriptions).to_string()
        } else {
            format!("{before}{}{after}", as_text(&status, subscriptions))
        })?;
    }
}

/// `None` if the cluster cannot tell just now, which the verdict explains.
async fn subscriptions(
    client: &Client,
    status: Option<&StatusResponse>,
) -> Option<Vec<SubscriptionDetails>> {
    status?.leader.as_ref()?;
    tokio::time::timeout(LISTING_TIMEOUT, client.subscriptions(None)).await.ok()?.ok()
}

fn or_down(status: Result<StatusResponse, Error>) -> StatusResponse {
    let down = |error| format!("down: no node answers ({error})");
    status.unwrap_or_else(|error| StatusResponse {
        verdict: down(error),
        ..StatusResponse::default()
    })
}

fn node_as_json(node: &NodeStatus) -> Value {
    let stages = node.stages.iter().map(|stage| {
        let [p50, p99, p999] = [stage.p50_us, stage.p99_us, stage.p999_us].map(millis);
        (&stage.name, json!({ "p50_ms": p50, "p99_ms": p99, "p999_ms": p999 }))
    });
    json!({
        "name": node.name,
        "role": role(node.role()),
        "address": node.address,
        "written_index": node.written_index,
        "flushed_index": node.flushed_index,
        "committed_index": node.committed_index,
        "applied_index": node.applied_index,
        "lag": node.lag,
        "flush_ms": node.disk.as_ref().and_then(flush_micros).map(millis),
        "appends": node.appends,
        "stages": stages.collect::<Value>(),
        "archive": node.archive.as_ref().map(archive_troubles_as_json),
    })
}

fn archive_troubles_as_json(archive: &ArchiveStatus) -> Value {
    json!({
        "lacking_files": archive.lacking_files,
        "lost_files": archive.lost_files,
        "bad_objects": archive.bad_objects,
        "bucket_trouble": Some(&archive.bucket_trouble).filter(|trouble| !trouble.is_empty()),
    })
}

fn archive_as_json(archive: &ArchiveStatus) -> Value {
    json!({
        "local_bytes": archive.local_bytes,
        "bucket_bytes": archive.bucket_bytes,
        "inherited_files": archive.inherited_files,
        "unreleased_clusters": archive.unreleased_clusters,
    })
}

fn as_json(status: &StatusResponse, subscriptions: Option<Vec<SubscriptionDetails>>) -> Value {
    json!({
        "cluster_id": Some(&status.cluster_id).filter(|id| !id.is_empty()),
        "leader": status.leader,
        "term": status.term,
        "verdict": status.verdict,
        "nodes": status.nodes.iter().map(node_as_json).collect::<Value>(),
        "archive": latest_archive(&status.nodes).map(archive_as_json),
        "subscriptions": subscriptions.map(|all| all.iter().map(subscription::as_json).collect::<Value>()),
    })
}

fn as_text(
    StatusResponse { cluster_id, leader, term, nodes, verdict }: &StatusResponse,
    subscriptions: Option<Vec<SubscriptionDetails>>,
) -> String {
    let mut parts = vec![verdict.clone()];
    if !cluster_id.is_empty() {
        let leader = leader.as_deref().unwrap_or("none");
        parts.push(format!("cluster {cluster_id}, term {term}, leader {leader}"));
    }
    if !nodes.is_empty() {
        parts.push(table(NODE_COLUMNS, TextColumns(3), nodes.iter().map(node_row)));
    }
    parts.extend(archive_sizes(nodes).map(|sizes| format!("the archive takes {sizes}")));
    for node in nodes.iter().filter(|node| node.appends > 0) {
        let appends = counted(node.appends, "append");
        let stages = table(STAGE_COLUMNS, TextColumns(1), stage_rows(node));
        parts.push(format!("{appends} lately on {}:\n{stages}", node.name));
    }
    if let Some(mut shown) = subscriptions.filter(|all| !all.is_empty()) {
        shown.sort_by_key(|details| std::cmp::Reverse(details.oldest_age_ms));
        let others = shown.split_off(shown.len().min(MAX_SUBSCRIPTIONS_SHOWN)).len();
        parts.push(subscription::as_table(&shown));
        if others > 0 {
            parts.push(format!("`raftlog subscription list` has {others} more"));
        }
    }
    parts.join("\n\n")
}
