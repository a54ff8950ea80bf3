//! Who may use a group or a subscription.
//!
//! The right to read a topic must not let one team discard or take another's work. So each group and
//! each subscription belongs to the token that made it, by the token's name. Any other token needs to
//! list it among its `groups`, or to be an administrator's.
//!
//! One that was made without tokens, or before cluster version 3, has no owner. It goes to the first
//! token that works for it, and until then no stranger may reset or replace it.

use std::sync::Arc;

use super::Broker;
use crate::auth::{Access, Right};
use crate::state::ShardState;
use crate::types::error::Error;
use crate::types::pb::stored::{Ownership, control};
use crate::types::version::Version;

#[derive(Clone, Copy)]
pub(super) enum Consumers<'a> {
    Group(&'a str),
    Subscription { topic: &'a str, name: &'a str },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// To join, commit or receive.
    Work,
    /// To reset, replace or redrive.
    Manage,
}

enum Owner {
    /// There is no such group or subscription.
    Absent,
    Nobody,
    Token(Arc<str>),
}

impl<'a> Consumers<'a> {
    fn name(self) -> &'a str {
        let (Self::Group(name) | Self::Subscription { name, .. }) = self;
        name
    }

    fn owner(self, state: &ShardState) -> Owner {
        let owner = match self {
            Self::Group(name) => match state.positions.group(name) {
                Some(group) => Some(group.owner.clone()),
                None => state.generations.contains_key(name).then_some(None),
            },
            Self::Subscription { topic, name } => state
                .subscriptions
                .named(topic, name)
                .map(|subscription| subscription.owner.clone()),
        };
        owner.map_or(Owner::Absent, |owner| owner.map_or(Owner::Nobody, Owner::Token))
    }
}

impl Broker {
    /// The token that is to own what this caller makes. `None` if owners are not recorded.
    pub(super) fn owner_for<'a>(&self, access: &'a Access) -> Option<&'a str> {
        access.token_name().filter(|_| self.node.active_version() >= Version::THIRD)
    }

    /// The caller's other rights have been checked. It becomes the owner of a group that is new.
    pub(super) async fn require_owner(
        &self,
        access: &Access,
        consumers: Consumers<'_>,
        purpose: Purpose,
    ) -> Result<(), Error> {
        let Some(token) = self.owner_for(access) else { return Ok(()) };
        let is_trusted = access.allows(Right::Admin) || access.lists_group(consumers.name());
        let is_allowed_by = |owner: &Owner| match owner {
            Owner::Token(owner) => is_trusted || **owner == *token,
            Owner::Nobody => is_trusted && purpose == Purpose::Manage,
            Owner::Absent => false,
        };
        if self.node.shard().is_some_and(|shard| is_allowed_by(&consumers.owner(&shard.state()))) {
            return Ok(());
        }

        let latest_owner =
            async || Ok::<_, Error>(consumers.owner(&self.read_barrier().await?.state()));
        let mut owner = latest_owner().await?;
        let topic = match (&owner, consumers) {
            // The entry that creates a subscription names its owner.
            (Owner::Absent, Consumers::Subscription { .. }) => return Ok(()),
            (_, Consumers::Subscription { topic, .. }) => topic,
            (_, Consumers::Group(_)) => "",
        };
        if matches!((&owner, purpose), (Owner::Absent, _) | (Owner::Nobody, Purpose::Work)) {
            let name = consumers.name().to_owned();
            let ownership = Ownership { topic: topic.to_owned(), name, owner: token.to_owned() };
            self.administer(control::Kind::TakeOwnership(ownership)).await?;
            owner = latest_owner().await?;
        }
        if is_allowed_by(&owner) {
            return Ok(());
        }
        let kind = if topic.is_empty() { "group" } else { "subscription" };
        let action = format!(
            "use {kind} {:?}, which it has not made and does not list in its `groups`",
            consumers.name()
        );
        Err(Error::PermissionDenied { token_name: token.to_owned(), action })
    }
}
