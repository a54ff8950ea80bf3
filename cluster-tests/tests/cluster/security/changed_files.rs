//! A node notices by itself that its tokens or certificates have changed.

use std::fs;
use std::os::unix::fs::symlink;

use cluster_tests::{Cluster, wait_until};
use raftlog_client::Reason;

use super::{READER, WRITER, client, https, read, start};

async fn is_refused(cluster: &Cluster, token: Option<&str>) -> bool {
    let refusal = client(cluster, 0, token).topics().await.err();
    refusal.is_some_and(|error| error.reason() == Some(Reason::Unauthenticated))
}

async fn wait_until_outdated_is(cluster: &Cluster, expected: f64) {
    wait_until("the gauge", async || {
        cluster.nodes[0].metric("raftlog_secrets_outdated").await == Some(expected)
    })
    .await;
}

/// As the kubelet does it: the content goes to a new file, and a link to that replaces the old
/// name.
fn swap_in(cluster: &Cluster, name: &str, content: &str) {
    let target = cluster.secret(&format!("{name}.{}", rand::random::<u32>()));
    fs::write(&target, content).unwrap();
    symlink(target, cluster.secret("link")).unwrap();
    fs::rename(cluster.secret("link"), cluster.secret(name)).unwrap();
}

async fn shown_certificate(cluster: &Cluster) -> Vec<u8> {
    https(cluster, "/healthz", None).await.1
}

#[tokio::test]
async fn a_token_is_revoked_while_a_new_certificate_waits_for_its_key() {
    let mut cluster = start(1).await;
    let old_certificate = shown_certificate(&cluster).await;
    let old_key = read(&cluster, "n1.key");
    cluster.nodes[0].pause();
    cluster.secure().await;
    let new_key = read(&cluster, "n1.key");
    swap_in(&cluster, "n1.key", &old_key);
    let tokens = read(&cluster, "tokens.toml").replace(READER, "another-secret-altogether");
    swap_in(&cluster, "tokens.toml", &tokens);
    cluster.nodes[0].resume();

    wait_until("the revocation", async || is_refused(&cluster, Some(READER)).await).await;
    wait_until_outdated_is(&cluster, 1.0).await;
    assert_eq!(shown_certificate(&cluster).await, old_certificate);
    assert!(!is_refused(&cluster, Some(WRITER)).await);

    swap_in(&cluster, "n1.key", &new_key);
    wait_until_outdated_is(&cluster, 0.0).await;
    assert_ne!(shown_certificate(&cluster).await, old_certificate);
}

#[tokio::test]
async fn a_missing_tokens_file_holds_no_new_certificate_back() {
    let mut cluster = start(1).await;
    let old_certificate = shown_certificate(&cluster).await;
    cluster.secure().await;
    fs::remove_file(cluster.secret("tokens.toml")).unwrap();
    wait_until_outdated_is(&cluster, 1.0).await;
    wait_until("the renewal", async || shown_certificate(&cluster).await != old_certificate).await;
}

#[tokio::test]
async fn a_missing_tokens_file_leaves_the_old_tokens_in_force() {
    let cluster = start(1).await;
    fs::remove_file(cluster.secret("tokens.toml")).unwrap();
    wait_until_outdated_is(&cluster, 1.0).await;
    assert!(is_refused(&cluster, None).await);
    assert!(!is_refused(&cluster, Some(READER)).await);
}

#[tokio::test]
async fn a_file_with_no_token_refuses_everyone_even_if_the_settings_have_a_mistake() {
    let mut cluster = start(1).await;
    fs::write(cluster.secret("tokens.toml"), "").unwrap();
    cluster.nodes[0].configure("no_such_key = 1").await;
    assert!(is_refused(&cluster, Some(READER)).await);
    assert!(is_refused(&cluster, None).await);
}

#[tokio::test]
async fn a_receive_that_waits_ends_with_its_token() {
    let mut cluster = start(1).await;
    let reader = client(&cluster, 0, Some(READER));
    let admin = cluster.client();
    let revoke_and_append = async {
        let is_waiting = async || admin.describe_subscription("orders.eu", "s").await.is_ok();
        wait_until("the receive", is_waiting).await;
        let tokens = read(&cluster, "tokens.toml").replace(READER, "another-secret-altogether");
        fs::write(cluster.secret("tokens.toml"), tokens).unwrap();
        cluster.nodes[0].configure("").await;
        cluster.run("append orders.eu", "private").await.ok();
    };
    let receive = reader.receive("orders.eu", "s", 1, cluster_tests::TEST_TIMEOUT);
    let (received, ()) = tokio::join!(receive, revoke_and_append);
    assert_eq!(received.unwrap_err().reason(), Some(Reason::Unauthenticated));
}
