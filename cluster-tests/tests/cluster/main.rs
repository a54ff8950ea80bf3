//! Tests on real processes that need neither root nor another build. They are one program, so that
//! they are linked once and share the cores to the end.

mod api;
mod backups;
mod bootstrap;
mod chaos;
mod checkpoints;
mod cleaner;
mod cli_append;
mod commands;
mod conditions;
mod delays;
mod deletion;
mod distance;
mod failover;
mod flush_modes;
mod greedy_clients;
mod groups;
mod grpc_spec;
mod kafka;
mod membership;
mod ops_endpoints;
mod partitions;
mod reads;
mod rejoin;
mod repair;
mod restart;
mod retention;
mod rocketmq;
mod security;
mod setup_mistakes;
mod subscriptions;
mod timings;
mod topics;
mod transactions;
mod versions;
mod workers;
