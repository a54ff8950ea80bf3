//! Consumer groups' positions.

use raftlog_core::Offset;
use raftlog_proto::{Failure, limits};

use super::forward::{LeaderRequest, Route};
use super::{Broker, Listing, WhenFull};
use crate::auth::{Caller, Right};
use crate::env::Instant;
use crate::shard::{Class, Proposal};
use crate::state::GroupPosition;
use crate::state::command::control_body;
use crate::transport::{ForwardError, Peer};
use crate::types::error::Error;
use crate::types::pb::peer::leader_request;
use crate::types::pb::stored::{CommittedOffset, control};
use crate::types::stage::Stage;

/// A position takes the same way as a batch, with the same bounds and deadlines.
impl LeaderRequest for CommittedOffset {
    type Response = ();

    async fn execute(self, broker: &Broker, route: Route) -> Result<(), Error> {
        let arrived = Instant::now();
        let topic = self.topic.clone();
        let body = control_body(control::Kind::Commit(self));
        let permit = Some(broker.admission.reserve(None, body.len(), WhenFull::Refuse).await?);
        let proposal = Proposal {
            class: Class::Position,
            producer_batch: None,
            body,
            topic,
            goal: Stage::Apply,
            arrived,
            permit,
        };
        route.shard.propose(proposal, route.leadership).await?.committed().await?;
        Ok(())
    }

    async fn forward(&self, leader: &Peer) -> Result<(), ForwardError> {
        leader.forward_request(leader_request::Kind::Commit(self.clone())).await
    }
}

impl Broker {
    pub async fn commit_offset(
        &self,
        caller: &Caller,
        position: CommittedOffset,
    ) -> Result<(), Error> {
        self.check_group(caller, &position.group, &position.topic)?;
        self.on_leader_in_time(position).await
    }

    pub async fn committed_offset(
        &self,
        caller: &Caller,
        group: &str,
        topic: &str,
    ) -> Result<Option<Offset>, Error> {
        self.check_group(caller, group, topic)?;
        Ok(self.read_barrier().await?.state().position(group, topic))
    }

    /// A page's token is its last group and topic, on two lines.
    pub async fn list_groups(
        &self,
        caller: &Caller,
        page_token: &str,
        page_size: u32,
    ) -> Result<Listing<GroupPosition>, Error> {
        let access = self.authenticate(caller)?;
        let shard = self.read_barrier().await?;
        let last = page_token
            .split_once('\n')
            .filter(|(_, topic)| access.shows_groups_of(topic))
            .and_then(|(group, topic)| Some((group.to_owned(), shard.state().topic(topic)?.id)));
        if last.is_none() && !page_token.is_empty() {
            return Err(
                Failure::invalid("page_token", "is not one that this call has returned").into()
            );
        }
        let list = move || {
            let state = shard.state().clone();
            let later = state
                .positions_after(last)
                .filter(|position| access.shows_groups_of(&position.topic));
            Listing::take(later, page_size, |last| format!("{}\n{}", last.group, last.topic))
        };
        Ok(self.compute(list).await)
    }

    fn check_group(&self, caller: &Caller, group: &str, topic: &str) -> Result<(), Error> {
        self.require(caller, Right::Read(topic))?;
        limits::check_name("group", group)?;
        Ok(limits::check_name("topic", topic)?)
    }
}
