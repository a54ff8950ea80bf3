//! The flags with which every client command reaches a cluster.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use raftlog_client::{Client, Credentials};
use raftlog_runtime::config::{UsageError, sources, values};

/// Where `raftlog dev` listens by default.
pub const DEV_ENDPOINTS: &str = "127.0.0.1:7400,127.0.0.1:7401,127.0.0.1:7402";

#[derive(Args)]
#[command(next_help_heading = "Options of the client commands")]
pub struct Connection {
    /// The nodes' client addresses
    #[arg(long, global = true, value_name = "ADDR,...", env = "RAFTLOG_ENDPOINTS")]
    #[arg(default_value = DEV_ENDPOINTS)]
    endpoints: String,
    /// How long each request may take, retrying through elections
    #[arg(long, global = true, value_name = "DURATION", env = "RAFTLOG_TIMEOUT")]
    #[arg(default_value = "30s", value_parser = values::duration)]
    timeout: Duration,
    /// Use TLS, and trust this certificate authority
    #[arg(long, global = true, value_name = "FILE", env = "RAFTLOG_CA")]
    ca: Option<PathBuf>,
    /// A file that holds the token. RAFTLOG_TOKEN may hold the token itself
    #[arg(long, global = true, value_name = "FILE", env = "RAFTLOG_TOKEN_FILE")]
    token_file: Option<PathBuf>,
}

impl Connection {
    fn credentials(&self) -> Result<Credentials> {
        let read = |path: &Path| {
            sources::read_text(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut credentials = Credentials::default();
        if let Some(path) = &self.ca {
            credentials = credentials.with_ca(read(path)?).context("--ca")?;
        }
        let token = match &self.token_file {
            Some(path) => Some(read(path)?),
            None => std::env::var("RAFTLOG_TOKEN").ok(),
        };
        if let Some(token) = token {
            credentials = credentials.with_token(&token)?;
        }
        Ok(credentials)
    }

    pub fn client(&self) -> Result<Client, UsageError> {
        let addresses = self.endpoints.split(',').filter(|address| !address.trim().is_empty());
        let credentials = self.credentials().map_err(|error| UsageError(format!("{error:#}")))?;
        let client = Client::with_credentials(addresses, credentials)
            .map_err(|error| UsageError(format!("--endpoints: {error}")))?;
        Ok(client.with_timeout(self.timeout))
    }
}
