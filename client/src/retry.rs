//! One request's retries: jittered back-off within a deadline.
//!
//! A large request gets more time for its way to the node, and again for its way to a quorum, at the
//! slowest supported rate. No other wait earns the request anything.
//!
//! The error that a request ends with speaks for all its attempts. If one attempt went unanswered and the next
//! is refused with "not written", the first may still take effect, so the caller is told "unknown".

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::{Error, Outcome, Reason, net};

const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
/// Stands in for a timeout that is too long to add to the clock.
const FOR_EVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

pub(crate) struct Retry {
    timeout: Duration,
    deadline: Instant,
    /// The time that the request has been given for its way to a quorum, which `deadline` includes.
    replication: Option<Duration>,
    /// What the request may need to cross one link.
    transfer: Duration,
    pause: Duration,
    /// So many other nodes are asked before a fault that may be one node's is reported.
    other_copies: usize,
    /// So many more attempts are cut short, so that a frozen node cannot use up the whole time.
    short_attempts: usize,
    short_attempt: Duration,
    /// The most telling error so far. A node's own word beats a refused connection.
    cause: Option<Error>,
    /// An attempt may have taken effect, whatever later attempts are told.
    is_in_doubt: bool,
}

impl Retry {
    pub(crate) fn new(timeout: Duration, nodes: usize) -> Self {
        let bounded = timeout.min(FOR_EVER);
        Self {
            timeout,
            deadline: Instant::now() + bounded,
            replication: None,
            transfer: Duration::ZERO,
            pause: FIRST_BACKOFF,
            other_copies: nodes - 1,
            short_attempts: nodes - 1,
            short_attempt: bounded / (2 * nodes as u32),
            cause: None,
            is_in_doubt: false,
        }
    }

    pub(crate) fn for_request_of(self, bytes: usize) -> Self {
        Self { transfer: net::transfer_time(bytes), ..self }
    }

    /// Gives back time that does not count.
    pub(crate) fn extend(&mut self, time: Duration) {
        self.deadline += time;
    }

    /// When to give up on the answer to a request that is sent now, to a node that is known to be up.
    pub(crate) fn answer_deadline(&self) -> Instant {
        self.deadline + self.transfer
    }

    /// The same for a node that has said nothing yet.
    pub(crate) fn call_deadline(&self) -> Instant {
        self.attempt_deadline() + self.transfer
    }

    /// When to give up on opening a stream.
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
            return Err(self.over_all_attempts(error));
        }
        self.pause_after(error).await
    }

    /// The same for an error that the caller knows to be worth another attempt.
    pub(crate) async fn pause_after(&mut self, error: Error) -> Result<(), Error> {
        self.short_attempts = self.short_attempts.saturating_sub(1);
        self.allow_for_replication(&error);
        self.is_in_doubt |=
            !matches!(&error, Error::Refused(failure) if failure.outcome() == Outcome::NotWritten);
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
            let last = Box::new(self.over_all_attempts(cause));
            return Err(Error::TimedOut { timeout: self.timeout, last });
        }
        self.cause = Some(cause);
        Ok(())
    }

    fn over_all_attempts(&self, error: Error) -> Error {
        match error {
            Error::Refused(failure)
                if self.is_in_doubt && failure.outcome() == Outcome::NotWritten =>
            {
                failure.with_outcome(Outcome::Unknown).into()
            }
            error => error,
        }
    }

    /// A batch gets more time only while a leader with a quorum is sending it to its followers.
    fn allow_for_replication(&mut self, error: &Error) {
        let is_on_its_way = matches!(error, Error::Refused(failure)
            if failure.reason() == Reason::QuorumTimeout && failure.outcome() == Outcome::Unknown);
        if !is_on_its_way {
            self.deadline -= self.replication.take().unwrap_or_default();
        } else if self.replication.is_none() {
            // Its way to the leader may have used the whole timeout.
            let time = (Instant::now() - self.deadline) + self.transfer;
            self.deadline += *self.replication.insert(time);
        }
    }
}
