//! Keeps a stream of pages going through failures.
//!
//! Offsets are the same on every node. So after any failure, the stream is opened again on the next node, from
//! where its reader is.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::connection::PING_INTERVAL;
use crate::endpoints::Node;
use crate::{Client, Error, failover};

/// An idle stream gets a message every two seconds, so this much silence means a dead stream.
const SILENCE: Duration = Duration::from_secs(10);

/// A streaming call that knows where to begin again.
pub(super) trait Resumable {
    type Message;

    /// The node that the call is open on.
    fn node(&self) -> Option<&Arc<Node>>;

    /// Waits for the next message, and moves past it. A call that is closed is first opened on `node`.
    async fn receive(&mut self, node: &Arc<Node>) -> Result<Self::Message, Error>;

    fn close(&mut self);
}

/// Fails if no node can serve for the client's whole timeout. It is cancel-safe.
pub(super) async fn next_message<R: Resumable>(
    client: &Client,
    call: &mut R,
) -> Result<R::Message, Error> {
    // The timeout runs from the first failure. Waiting on a healthy stream is no failure.
    let mut retry = None;
    loop {
        let is_open = call.node().is_some();
        let node = call.node().cloned().unwrap_or_else(|| client.endpoints.current());
        let mut deadline = Instant::now() + SILENCE;
        if !is_open {
            deadline = deadline.min(retry.get_or_insert_with(|| client.retry()).attempt_deadline());
        }
        let silence = if is_open { PING_INTERVAL } else { Duration::ZERO };
        let message = node.connection.wait_for_page(deadline, call.receive(&node));
        let message =
            failover::unless_passed_over(&client.endpoints, &node, silence, message).await;
        match message.unwrap_or_else(|| Err(node.silent())) {
            Ok(message) => return Ok(message),
            Err(error) => {
                call.close();
                client.endpoints.failed(&node, &error);
                retry.get_or_insert_with(|| client.retry()).after(error).await?;
            }
        }
    }
}
