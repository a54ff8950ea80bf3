//! A token that reads a topic cannot touch another team's groups and subscriptions there.

use std::fs;
use std::time::Duration;

use cluster_tests::Cluster;
use cluster_tests::queue::subscription;
use raftlog_client::{Client, Reason, Start, Transaction};

use super::{READER, client, read};

const TEAM: &str = "the-teams-own-secret";
const LISTING: &str = "the-listing-own-secret";

/// The tokens `team`, `stranger` and `listing` all read the topics that begin with `t`. Only the
/// last lists the name `s`.
fn add_tokens(cluster: &Cluster) {
    let grant = |name, secret, groups| {
        format!(
            "[[token]]\nname = '{name}'\nsecret = '{secret}'\nread = ['t']\ngroups = {groups}\n"
        )
    };
    let grants = [("team", TEAM, "[]"), ("stranger", READER, "[]"), ("listing", LISTING, "['s']")];
    let grants = grants.map(|(name, secret, groups)| grant(name, secret, groups)).concat();
    fs::write(cluster.secret("tokens.toml"), read(cluster, "tokens.toml") + &grants).unwrap();
}

/// Whether a token may do each of these with the name `s`: put, reset, redrive and receive from the
/// subscription; reset the group, commit for it, and commit in a transaction.
async fn may(client: &Client) -> [bool; 7] {
    let outcomes = [
        client.put_subscription(subscription(|_| {})).await.map(drop),
        client.reset_subscription("t", "s", None, Start::Oldest).await.map(drop),
        client.redrive("t", "s").await.map(drop),
        client.receive("t", "s", 1, Duration::ZERO).await.map(drop),
        client.reset_group("s", "t", None, Start::Oldest).await.map(drop),
        client.commit_offset("s", "t", 0).await,
        client.transact(Transaction::new().commit_offset("s", "t", 0)).await.map(drop),
    ];
    outcomes.map(|outcome| {
        outcome
            .inspect_err(|error| assert_eq!(error.reason(), Some(Reason::PermissionDenied)))
            .is_ok()
    })
}

#[tokio::test]
async fn a_group_or_subscription_is_open_only_to_its_maker_or_a_token_that_lists_it() {
    let mut cluster = Cluster::of(3).build();
    cluster.secure().await;
    add_tokens(&cluster);
    cluster.start_all().await;
    cluster.run("append t", "job").await.ok();
    let team = client(&cluster, 0, Some(TEAM));
    team.receive("t", "s", 1, Duration::ZERO).await.unwrap();
    team.commit_offset("s", "t", 1).await.unwrap();
    for is_restarted in [false, true] {
        if is_restarted {
            cluster.kill_all();
            cluster.start_all().await;
        }
        for (node, token, is_allowed) in [(1, READER, false), (2, TEAM, true), (0, LISTING, true)] {
            assert_eq!(may(&client(&cluster, node, Some(token))).await, [is_allowed; 7], "{token}");
        }
    }
}

#[tokio::test]
async fn a_group_or_subscription_from_before_the_tokens_goes_to_the_first_that_works_for_it() {
    let mut cluster = Cluster::of(1).start().await;
    cluster.run("append t", "job").await.ok();
    cluster.run("subscription create t s", "").await.ok();
    cluster.run("read t --group s", "").await.ok();
    cluster.nodes[0].stop().await;
    cluster.secure().await;
    add_tokens(&cluster);
    cluster.start_all().await;

    // An administrator who reads under the group's name takes nothing.
    cluster.client().commit_offset("s", "t", 0).await.unwrap();
    let team = client(&cluster, 0, Some(TEAM));
    assert_eq!(may(&team).await, [false, false, false, true, false, true, true]);
    assert_eq!(may(&team).await, [true; 7]);
    assert_eq!(may(&client(&cluster, 0, Some(READER))).await, [false; 7]);
}

#[tokio::test]
async fn teams_may_use_one_group_name_in_different_topics() {
    let mut cluster = Cluster::of(1).build();
    cluster.secure().await;
    add_tokens(&cluster);
    cluster.start_all().await;
    let owners = [("t1", TEAM), ("t2", READER)];
    for (topic, token) in owners {
        cluster.run(&format!("append {topic}"), "x").await.ok();
        client(&cluster, 0, Some(token)).commit_offset("reports", topic, 0).await.unwrap();
    }
    for (topic, owner) in owners {
        for token in [TEAM, READER] {
            let committed =
                client(&cluster, 0, Some(token)).commit_offset("reports", topic, 1).await;
            assert_eq!(committed.is_ok(), token == owner, "{token} in {topic}");
        }
    }
}
