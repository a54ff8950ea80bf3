//! Tests on real processes that need neither root nor another build. They are one program, so that
//! they are linked once and share the cores to the end.
//!
//! Each test checks the one promise that its name states, on the smallest cluster that the promise
//! needs: one node, two where a call must pass through a follower, and three where a node must
//! fail. A scenario with a slow set-up stays one test, which is named for its overall promise.

mod api;
mod archive;
mod backups;
mod bootstrap;
mod bucket_client;
mod chaos;
mod checkpoints;
mod cleaner;
mod cli_append;
mod cli_consent;
mod cli_follow;
mod cli_read_group;
mod commands;
mod compression_setting;
mod conditions;
mod console;
mod copies;
mod delays;
mod deletion;
mod failover;
mod flush_modes;
mod greedy_clients;
mod groups;
mod grpc_spec;
mod kafka;
mod keys;
mod many_partitions;
mod membership;
mod network_partitions;
mod odd_node;
mod ops_endpoints;
mod reads;
mod rejoin;
mod remade_topics;
mod repair;
mod restart;
mod retention;
mod rocketmq;
mod security;
mod setup_mistakes;
mod shared_entries;
mod size_limits;
mod slow_links;
mod subscriptions;
mod tables;
mod timings;
mod topic_storage;
mod topics;
mod transactions;
mod versions;
mod workers;

/// A line for each number.
fn numbers(range: std::ops::Range<u64>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}
