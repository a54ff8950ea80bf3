//! The status page, in a real browser.

use std::process::Command;
use std::time::Duration;

use cluster_tests::faults::Syncs;
use cluster_tests::{Cluster, run};

#[tokio::test]
async fn chromium_shows_the_whole_status_page_with_no_markup_from_a_name() {
    let mut cluster = Cluster::of(3).build();
    let name = "n3<img src onerror>&amp;";
    cluster.nodes[2].name = name.into();
    cluster.nodes.iter_mut().for_each(|node| node.founders = node.founders.replace("n3", name));
    cluster.start_all().await;
    let mut faults = Vec::new();
    for node in &mut cluster.nodes {
        faults.push(Syncs::delay(node, Duration::from_millis(60)).await);
    }
    cluster.run("bench --writers 1 --records 20", "").await.ok();
    let mut load = cluster.command("bench --writers 1 --seconds 100");
    let _load = cluster_tests::Process::spawn(&mut load);

    let profile = cluster.root.path().join("profile");
    let url = &cluster.nodes[2].http_address;
    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
    ]);
    chromium.args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"]);
    chromium.arg(format!("--user-data-dir={}", profile.display())).arg("--dump-dom");
    // This is the document as the browser understood it, and not as it was sent.
    let document = run(chromium.arg(format!("http://{url}/")), b"").await.ok();

    let as_text = "n3&lt;img src onerror&gt;&amp;amp;";
    assert!(
        document.contains(&format!(r#"<h1 class="slow">slow: n1, n2 and {as_text} take "#)),
        "{document}"
    );
    assert!(document.contains(&format!("<td>{as_text}</td>")) && !document.contains("<img"));
    assert!(
        document.contains(r#"<path class="flush" d="M"#) && document.contains("<td>quorum</td>")
    );
    assert!(
        ["<script", "http://", "https://", "url("].iter().all(|asset| !document.contains(asset))
    );
}
