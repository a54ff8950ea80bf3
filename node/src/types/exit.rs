//! The one way for any thread to stop the node.

use std::sync::Arc;

use tokio::sync::SetOnce;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Exit {
    /// The process exits with status 1.
    #[error("{0}")]
    Fail(String),
    /// The process starts afresh from its directory, because what it has in memory is no longer true.
    #[error("{0}")]
    Restart(String),
}

/// The first cause is kept. Later ones are usually its consequences.
#[derive(Clone, Default)]
pub struct ExitSignal(Arc<SetOnce<Exit>>);

impl ExitSignal {
    pub fn raise(&self, cause: impl ToString) {
        self.0.set(Exit::Fail(cause.to_string())).ok();
    }

    pub fn restart(&self, cause: impl ToString) {
        self.0.set(Exit::Restart(cause.to_string())).ok();
    }

    pub fn cause(&self) -> Option<Exit> {
        self.0.get().cloned()
    }

    pub async fn raised(&self) -> Exit {
        self.0.wait().await.clone()
    }
}

/// Adds the cure to damage that a node can neither repair nor do without.
pub fn with_next_step(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    if !error.downcast_ref().is_some_and(raftlog_core::Error::is_damage) {
        return error;
    }
    let advice = "If a majority of the nodes is whole, move this data folder aside and start again";
    anyhow::anyhow!("{error:#}. {advice}: the node then refills from the others")
}
