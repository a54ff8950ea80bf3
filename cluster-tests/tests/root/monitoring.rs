//! The dashboard and the alert rules, against a real Prometheus that scrapes a secured cluster.

use std::fs;
use std::process::Command;

use cluster_tests::{Cluster, Process, run, wait_until};

fn deployed(name: &str) -> String {
    format!("{}/../deploy/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[tokio::test]
async fn every_query_of_the_dashboard_or_the_alert_rules_has_data() {
    // Only a node with a bucket has a series for it.
    let bucket = tempfile::tempdir().unwrap();
    let url = format!("bucket.url=file://{}", bucket.path().display());
    let mut cluster = Cluster::of(3).set(&url).build();
    cluster.secure().await;
    cluster.start_all().await;
    let targets: Vec<&str> = cluster.nodes.iter().map(|node| node.http_address.as_str()).collect();
    let config = serde_json::json!({
        "global": { "scrape_interval": "500ms" },
        "scrape_configs": [{
            "job_name": "raftlog", "scheme": "https", "static_configs": [{ "targets": targets }],
            "tls_config": { "ca_file": cluster.secret("ca.pem") },
            "authorization": { "credentials_file": cluster.secret("admin.token") },
        }],
    });
    fs::write(cluster.root.path().join("prometheus.yml"), config.to_string()).unwrap();
    let address = cluster.add().address.clone();
    cluster.nodes.pop();
    let mut command = Command::new("prometheus");
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=series",
        "--web.listen-address",
        &address,
    ]);
    let _prometheus = Process::spawn(command.current_dir(&cluster.root));

    let dashboard: serde_json::Value =
        serde_json::from_slice(&fs::read(deployed("grafana.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let mut queries: Vec<String> = panels
        .map(|panel| {
            panel["targets"][0]["expr"].as_str().unwrap().replace("$__rate_interval", "1m")
        })
        .collect();
    // A rule's expression, with a condition that always holds.
    let rules = fs::read_to_string(deployed("prometheus/alerts.yml")).unwrap();
    let conditions = rules.lines().filter_map(|line| line.trim().strip_prefix("expr: "));
    queries.extend(conditions.map(|expr| format!("{} >= 0", expr.rsplitn(3, ' ').last().unwrap())));
    assert_eq!(queries.len(), 38);
    cluster.run("subscription create t s", "").await.ok();
    // Only a group that has missed records has a series for that.
    cluster.run("append trimmed", "x").await.ok();
    cluster.run("group reset late trimmed --to earliest", "").await.ok();
    cluster.run("topic truncate trimmed --before 1 --yes", "").await.ok();

    for query in queries {
        wait_until(&query, async || {
            cluster.run("append t", "x").await.ok();
            cluster.run("read t --group g --count 1", "").await.ok();
            cluster.run("read absent", "").await.assert_failed(1, "TOPIC_NOT_FOUND");
            let mut promtool = Command::new("promtool");
            let answer =
                run(promtool.args(["query", "instant", &format!("http://{address}"), &query]), b"")
                    .await;
            String::from_utf8_lossy(&answer.stdout)
                .lines()
                .any(|line| line.contains("=>") && !line.contains("NaN"))
        })
        .await;
    }
}
