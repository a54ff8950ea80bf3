//! How a command learns that it is to stop.
//!
//! A command with work in progress finishes that work after the first signal, and gives it up at
//! the second.

use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// `timeout` signals both a process and its group. A signal that follows the first so soon is such a
/// duplicate, and not a second request.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(200);

/// Completes on SIGINT or SIGTERM. The handlers are in place when this function returns.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Completes on a SIGINT or SIGTERM that follows the signal just received.
pub async fn second_stop_signal() -> Result<()> {
    tokio::time::sleep(DUPLICATE_WINDOW).await;
    stop_signal()?.await;
    Ok(())
}
