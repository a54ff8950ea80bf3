//! Shares the limit on open files out, so that no crowd of connections can keep the log from its files.

use anyhow::{Context, Result, bail};
use raftlog_runtime::config::{ConnectionLimits, UsageError};
use raftlog_runtime::env::Env;

/// With fewer, a node could not keep its files, its peers and a few clients open at once.
const MIN_OPEN_FILES: usize = 128;
/// For the log's files and the calls to other nodes, for the peer port, and for the HTTP port. Under
/// a low limit, each gets a quarter of that.
const MAX_RESERVE: usize = 256;

pub struct PortLimits {
    pub clients: ConnectionLimits,
    /// On the peer port, and on the HTTP port.
    pub others: ConnectionLimits,
}

pub fn fit(env: &Env, wanted: ConnectionLimits) -> Result<PortLimits> {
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
