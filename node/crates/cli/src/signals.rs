//! How a command learns that it is to stop.
//!
//! A command with work in hand finishes that work after the first signal, and gives it up at the second.

use anyhow::Result;

/// Completes on a SIGINT or SIGTERM that follows the one just received. `timeout` signals both the
/// process and its group, and such an echo is not a second request.
pub async fn second_stop_signal() -> Result<()> {
    const ECHO: std::time::Duration = std::time::Duration::from_millis(200);
    tokio::time::sleep(ECHO).await;
    stop_signal()?.await;
    Ok(())
}

/// Completes on SIGINT or SIGTERM. The handlers are in place when this returns.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
