//! The one way in which a command gets permission to destroy data or settings.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use clap::Args;
use raftlog_runtime::env::Env;

use crate::output::say;

#[derive(Args, Clone, Copy)]
pub struct Consent {
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    /// Whether there is somebody to ask.
    pub fn can_ask() -> bool {
        io::stdin().is_terminal()
    }

    /// Asks whether to go on with what has just been described, unless `--yes` was given. A script's
    /// input is never taken for an answer. Blocks.
    pub fn confirm_offline(self) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        ensure!(
            Self::can_ask(),
            "not confirmed, and nothing was changed: with no terminal, give --yes"
        );
        say!("Type yes to go on:");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer).context("cannot read the answer")?;
        let agrees = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
        ensure!(agrees, "not confirmed, and nothing was changed: answer yes, or give --yes");
        Ok(())
    }

    /// As [`Self::confirm_offline`], but on another thread, so that open connections go on answering pings.
    pub async fn confirm(self) -> Result<()> {
        Env::os().blocking(move || self.confirm_offline()).await
    }
}
