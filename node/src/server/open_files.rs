//! Shares the limit on open files out, so that no crowd of connections can keep the log from its
//! files.

use anyhow::{Context, Result, bail};
use raftlog_runtime::config::{ConnectionLimits, UsageError};
use raftlog_runtime::env::Env;

/// With fewer, a node could not keep its files, its peers and a few clients open at once.
const MIN_OPEN_FILES: usize = 128;
/// There are three reserves of this size: one for the log's files and the calls to other nodes, one
/// for the peer port, and one for the HTTP port. Under a low limit, each is a quarter of the limit.
const MAX_RESERVE: usize = 256;

pub(super) struct PortLimits {
    pub(super) clients: ConnectionLimits,
    /// For the peer port, and the same again for the HTTP port.
    pub(super) others: ConnectionLimits,
}

/// Raises the limit on open files as far as it goes, and fits the `wanted` connections into it.
pub(super) fn fit(env: &Env, wanted: ConnectionLimits) -> Result<PortLimits> {
    let limit = env.raise_open_files_limit().context("cannot raise the limit on open files")?;
    let limit = limit.map_or(usize::MAX, |limit| limit as usize);
    let cure = "raise the hard limit, with `ulimit -n 65536` or LimitNOFILE in systemd";
    if limit < MIN_OPEN_FILES {
        bail!(UsageError(format!(
            "the limit on open files is {limit}, and a node needs {MIN_OPEN_FILES}: {cure}"
        )));
    }
    let reserve = MAX_RESERVE.min(limit / 4);
    let in_all = wanted.in_all.min(limit - 3 * reserve);
    if in_all < wanted.in_all {
        tracing::warn!("the limit on open files leaves room for only {in_all} connections: {cure}");
    }
    Ok(PortLimits {
        clients: ConnectionLimits { in_all, per_client: wanted.per_client.min(in_all / 2) },
        others: ConnectionLimits { in_all: reserve, per_client: reserve / 2 },
    })
}
