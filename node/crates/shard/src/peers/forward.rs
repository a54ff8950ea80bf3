//! The calls by which a follower passes a client's request on to the leader.
//!
//! What matters most about a failed call is whether the leader may have acted on it.

use std::error::Error as _;

use bytes::Bytes;
use futures_util::Stream;
use raftlog_proto::limits::MESSAGE_BYTES;
use raftlog_proto::v1::{AppendResponse, TransactResponse};
use raftlog_proto::{Failure, Outcome, Reason};
use raftlog_runtime::error::Error;
use raftlog_state::stored::SentMessage;
use tonic::{Code, ConnectError, Status, Streaming};

use crate::peer_api::{
    Delivery, ForwardRequest, ForwardedAnswer, ForwardedAppend, GroupAnswer, GroupRequest,
    LeaseRequest, Sending, Settlements, forward_request,
};
use crate::peers::peer::Peer;

#[derive(Debug, PartialEq)]
pub enum ForwardError {
    /// No leader has acted on the request, so it may go to the next one.
    NotTaken,
    /// The leader's own answer.
    Refused(Error),
    /// The answer was lost, so the outcome is unknown.
    Lost,
}

impl From<Status> for ForwardError {
    fn from(status: Status) -> Self {
        if let Some(error) = Error::from_peer_status(&status) {
            let failure = Failure::from(error.clone());
            let no_longer_leads =
                failure.reason() == Reason::NoLeader && failure.outcome() == Outcome::NotWritten;
            return if no_longer_leads { Self::NotTaken } else { Self::Refused(error) };
        }
        let is_wrong_recipient = status.code() == Code::PermissionDenied;
        let mut causes = std::iter::successors(status.source(), |&cause| cause.source());
        if is_wrong_recipient || causes.any(|cause| cause.is::<ConnectError>()) {
            Self::NotTaken
        } else {
            Self::Lost
        }
    }
}

impl From<ForwardError> for Error {
    fn from(error: ForwardError) -> Self {
        match error {
            ForwardError::NotTaken => Self::NoLeader,
            ForwardError::Refused(error) => error,
            ForwardError::Lost => Self::LeaderChanged,
        }
    }
}

/// The leader's answers to a stream of appends, in order.
pub struct ForwardedAnswers(Streaming<ForwardedAnswer>);

impl ForwardedAnswers {
    /// The end of the stream counts as a lost answer.
    pub async fn next(&mut self) -> Result<AppendResponse, ForwardError> {
        match self.0.message().await {
            Ok(answer) => answer.and_then(|answer| answer.response).ok_or(ForwardError::Lost),
            // The stream was open, so only the leader's own word shows that it took nothing.
            Err(status) => {
                let refusal = Error::from_peer_status(&status);
                Err(refusal.map_or(ForwardError::Lost, ForwardError::Refused))
            }
        }
    }
}

impl Peer {
    pub async fn forward_append(
        &self,
        append: ForwardedAppend,
    ) -> Result<AppendResponse, ForwardError> {
        let answer = self.relay().append(append).await?;
        answer.into_inner().response.ok_or(ForwardError::Lost)
    }

    pub async fn forward_appends(
        &self,
        requests: impl Stream<Item = ForwardedAppend> + Send + 'static,
    ) -> Result<ForwardedAnswers, ForwardError> {
        Ok(ForwardedAnswers(self.relay().append_stream(requests).await?.into_inner()))
    }

    pub async fn forward_to_coordinator(
        &self,
        request: GroupRequest,
    ) -> Result<GroupAnswer, ForwardError> {
        let mut relay = self.relay().max_decoding_message_size(MESSAGE_BYTES);
        Ok(relay.coordinate(request).await?.into_inner())
    }

    pub async fn forward_messages(&self, sending: Sending) -> Result<SentMessage, ForwardError> {
        Ok(self.relay().send(sending).await?.into_inner())
    }

    pub async fn forward_lease_request(
        &self,
        request: LeaseRequest,
    ) -> Result<Vec<Delivery>, ForwardError> {
        let mut relay = self.relay().max_decoding_message_size(MESSAGE_BYTES);
        Ok(relay.receive(request).await?.into_inner().deliveries)
    }

    pub async fn forward_settlements(
        &self,
        settlements: Settlements,
    ) -> Result<Vec<bool>, ForwardError> {
        Ok(self.relay().settle(settlements).await?.into_inner().settled)
    }

    /// `request` is an encoded `TransactRequest`.
    pub async fn forward_transaction(
        &self,
        request: Bytes,
    ) -> Result<TransactResponse, ForwardError> {
        let mut relay = self.relay().max_decoding_message_size(MESSAGE_BYTES);
        Ok(relay
            .transact(ForwardedAppend { request, ..ForwardedAppend::default() })
            .await?
            .into_inner())
    }

    pub async fn forward_request(&self, kind: forward_request::Kind) -> Result<(), ForwardError> {
        self.urgent_relay().carry_out(ForwardRequest { kind: Some(kind) }).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_goes_to_another_leader_only_if_it_surely_had_no_effect() {
        let reworded =
            Failure::new(Reason::NoLeader, "any words").with_outcome(Outcome::NotWritten);
        assert_eq!(ForwardError::from(Status::from(reworded)), ForwardError::NotTaken);
        assert_eq!(ForwardError::from(Status::permission_denied("")), ForwardError::NotTaken);

        assert_eq!(ForwardError::from(Status::unavailable("reset")), ForwardError::Lost);
        let unknown = Error::LeaderChanged.into_peer_status();
        assert_eq!(ForwardError::from(unknown), ForwardError::Refused(Error::LeaderChanged));
    }
}
