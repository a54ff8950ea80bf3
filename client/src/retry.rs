//! One request's retries: jittered back-off within a deadline.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::Error;

const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
/// Stands in for a timeout that is too long to add to the clock.
const FOR_EVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

pub(crate) struct Retry {
    timeout: Duration,
    deadline: Instant,
    pause: Duration,
    /// So many other nodes are asked before a fault that may be one node's is reported.
    other_copies: usize,
    /// So many more attempts are cut short, so that a frozen node cannot use up the whole time.
    short_attempts: usize,
    short_attempt: Duration,
    /// The most telling error so far. A node's own word beats a refused connection.
    cause: Option<Error>,
}

impl Retry {
    pub(crate) fn new(timeout: Duration, nodes: usize) -> Self {
        let deadline = Instant::now() + timeout.min(FOR_EVER);
        let short_attempt = timeout.min(FOR_EVER) / (2 * nodes as u32);
        let (pause, other_copies, short_attempts) = (FIRST_BACKOFF, nodes - 1, nodes - 1);
        Self { timeout, deadline, pause, other_copies, short_attempts, short_attempt, cause: None }
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// When to give up on a node that has said nothing yet.
    pub(crate) fn attempt_deadline(&self) -> Instant {
        match self.short_attempts {
            0 => self.deadline,
            _ => self.deadline.min(Instant::now() + self.short_attempt),
        }
    }

    /// Waits until it is time for the next attempt, or returns the error to give up with.
    pub(crate) async fn after(&mut self, error: Error) -> Result<(), Error> {
        if error.is_node_local() && self.other_copies > 0 {
            self.other_copies -= 1;
        } else if !error.is_transient() {
            return Err(error);
        }
        self.short_attempts = self.short_attempts.saturating_sub(1);
        let expired = Instant::now() >= self.deadline;
        let cause = match self.cause.take() {
            Some(known) if error.reason().is_none() && (known.reason().is_some() || expired) => {
                known
            }
            _ => error,
        };
        let pause = self.pause.mul_f64(rand::random_range(0.5..1.0));
        self.pause = (self.pause * 2).min(MAX_BACKOFF);
        sleep_until(self.deadline.min(Instant::now() + pause)).await;
        if Instant::now() >= self.deadline {
            return Err(Error::TimedOut { timeout: self.timeout, last: Box::new(cause) });
        }
        self.cause = Some(cause);
        Ok(())
    }
}
