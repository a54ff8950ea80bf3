//! Who may use a group or a subscription.
//!
//! The right to read a topic must not let one team discard or take another's work. So a
//! subscription belongs to the token that made it, by the token's name. So do a group's positions
//! in each topic, and the group's membership. Any other token must list the name among its
//! `groups`, or be an administrator's.
//!
//! For example, the tokens `billing` and `audit` may both read `orders`. `billing` commits a
//! position there for the group `invoices`, and so becomes the owner. `audit` can no longer move
//! that position.
//!
//! What was made without tokens, or before cluster version 3, has no owner. The first token that
//! works for it adopts it, unless that token is an administrator's.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use raftlog_cluster::Node;
use raftlog_cluster::router::{Router, ShardId};
use raftlog_runtime::auth::{Access, Right};
use raftlog_runtime::error::Error;
use raftlog_state::stored::{Ownership, control};
use raftlog_state::version::Version;
use raftlog_state::{GroupPart, ShardState, TopicId};

use crate::changes::administer;

/// What a caller wants to use.
#[derive(Clone, Copy)]
pub(crate) enum Consumers<'a> {
    /// Only a join makes a group. A member's other requests need one that exists.
    Members {
        group: &'a str,
        is_joining: bool,
    },
    Positions {
        group: &'a str,
        partitions: &'a [&'a str],
    },
    Subscription {
        topic: &'a str,
        name: &'a str,
    },
}

impl<'a> Consumers<'a> {
    fn name(self) -> &'a str {
        match self {
            Self::Members { group, .. } | Self::Positions { group, .. } => group,
            Self::Subscription { name, .. } => name,
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Members { .. } | Self::Positions { .. } => "group",
            Self::Subscription { .. } => "subscription",
        }
    }

    fn are_known_to(self, state: &ShardState) -> bool {
        match self {
            Self::Members { group, is_joining } => is_joining || has_group(state, group),
            Self::Positions { partitions, .. } => {
                partitions.iter().all(|name| state.partition(name).is_some())
            }
            Self::Subscription { topic, name } => state.subscriptions.named(topic, name).is_some(),
        }
    }
}

fn has_group(state: &ShardState, group: &str) -> bool {
    state.positions.owners.get(group, GroupPart::Membership).is_some()
        || state.generations.contains_key(group)
        || state.positions.of_group(group).next().is_some()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To join, commit or receive.
    Work,
    /// To reset, replace or redrive.
    Manage,
}

/// The token that is to own what this caller makes. `None` if owners are not recorded.
pub(crate) fn owner_for<'a>(node: &Node, access: &'a Access) -> Option<&'a str> {
    access.token_name().filter(|_| node.active_version() >= Version::THIRD)
}

/// Fails if `consumers` belong to another token. The caller becomes the owner of what is new. Its
/// other rights must have been checked.
pub(crate) async fn require_owner(
    router: &Router,
    access: &Access,
    consumers: Consumers<'_>,
    purpose: Purpose,
) -> Result<(), Error> {
    let Some(token) = owner_for(router.node(), access) else { return Ok(()) };
    let check = OwnerCheck { access, token, name: consumers.name(), purpose };
    // This node's copy will do, unless it lacks something that the caller names.
    let is_allowed_here = router.local(ShardId::Catalog).is_some_and(|shard| {
        let state = shard.state();
        consumers.are_known_to(&state)
            && matches!(check.decide(&state, consumers), Decision::Allowed)
    });
    if is_allowed_here {
        return Ok(());
    }

    let latest_decision = async || {
        let shard = router.latest(ShardId::Catalog).await?;
        Ok::<_, Error>(check.decide(&shard.state(), consumers))
    };
    let mut decision = latest_decision().await?;
    if let Decision::TakeOwnership(ownership) = decision {
        administer(router, ShardId::Catalog, control::Kind::TakeOwnership(ownership)).await?;
        // Another token may have come first.
        decision = latest_decision().await?;
    }
    if !matches!(decision, Decision::Refused) {
        return Ok(());
    }
    let action = format!(
        "use {} {:?}, which it has not made and does not list in its `groups`",
        consumers.noun(),
        check.name
    );
    Err(Error::PermissionDenied { token_name: token.to_owned(), action })
}

enum Decision {
    Allowed,
    Refused,
    /// Allowed once this ownership is in the log.
    TakeOwnership(Ownership),
}

/// Decides whether one token may use one group or subscription.
struct OwnerCheck<'a> {
    access: &'a Access,
    token: &'a str,
    /// The name of the group or the subscription.
    name: &'a str,
    purpose: Purpose,
}

impl OwnerCheck<'_> {
    fn decide(&self, state: &ShardState, consumers: Consumers<'_>) -> Decision {
        match consumers {
            Consumers::Members { group, is_joining: false } if !has_group(state, group) => {
                Decision::Allowed
            }
            Consumers::Members { .. } => self.for_members(state),
            Consumers::Positions { partitions, .. } => self.for_positions(state, partitions),
            Consumers::Subscription { topic, .. } => self.for_subscription(state, topic),
        }
    }

    fn for_subscription(&self, state: &ShardState, topic: &str) -> Decision {
        // The entry that creates a subscription names its owner.
        let Some(subscription) = state.subscriptions.named(topic, self.name) else {
            return Decision::Allowed;
        };
        match subscription.owner.as_deref() {
            None if self.may_adopt() => {
                Decision::TakeOwnership(Ownership { topic: topic.to_owned(), ..self.ownership() })
            }
            owner => self.for_owner(owner),
        }
    }

    fn for_positions(&self, state: &ShardState, partitions: &[&str]) -> Decision {
        let owner_of = |part| state.positions.owners.get(self.name, part);
        let topics_in_use = LazyCell::new(|| self.topics_in_use(state));
        let may_take = |topic| {
            if topics_in_use.contains(&topic) {
                self.may_adopt()
            } else {
                // If the group's membership has an owner, only that token may add a topic.
                owner_of(GroupPart::Membership).is_none_or(|owner| owner == self.token)
            }
        };
        let topics = partitions.iter().filter_map(|name| Some(state.partition(name)?.topic.id));
        let mut topic_ids = Vec::new();
        for topic in BTreeSet::from_iter(topics) {
            let owner = owner_of(GroupPart::Positions(topic));
            if owner.is_none() && may_take(topic) {
                topic_ids.push(topic.0);
            } else if owner != Some(self.token) && !self.is_trusted() {
                return Decision::Refused;
            }
        }
        if topic_ids.is_empty() {
            return Decision::Allowed;
        }
        Decision::TakeOwnership(Ownership { topic_ids, ..self.ownership() })
    }

    /// The first member's token takes the membership, and with it the ownerless positions in the
    /// topics that the token may read. If the group has positions, at least one must end up as this
    /// token's.
    fn for_members(&self, state: &ShardState) -> Decision {
        let owner_of = |part| state.positions.owners.get(self.name, part);
        if let Some(owner) = owner_of(GroupPart::Membership) {
            return self.for_owner(Some(owner));
        }
        let is_readable = |id| {
            let topic = state.topics.topic(id);
            topic.is_some_and(|topic| self.access.allows(Right::Read(&topic.name)))
        };
        let may_own = |topic: TopicId| match owner_of(GroupPart::Positions(topic)) {
            Some(owner) => owner == self.token,
            None => self.may_adopt() && is_readable(topic),
        };
        let topics_in_use = self.topics_in_use(state);
        let own_topics = topics_in_use.iter().filter(|&&topic| may_own(topic));
        let topic_ids = Vec::from_iter(own_topics.map(|topic| topic.0));
        if topic_ids.is_empty() && !topics_in_use.is_empty() {
            return if self.is_trusted() { Decision::Allowed } else { Decision::Refused };
        }
        Decision::TakeOwnership(Ownership { topic_ids, has_membership: true, ..self.ownership() })
    }

    /// For something whose owner stays as it is.
    fn for_owner(&self, owner: Option<&str>) -> Decision {
        if owner == Some(self.token) || self.is_trusted() {
            Decision::Allowed
        } else {
            Decision::Refused
        }
    }

    /// Whether the token may use the name whoever owns it.
    fn is_trusted(&self) -> bool {
        self.access.allows(Right::Admin) || self.access.lists_group(self.name)
    }

    /// Whether the token takes what exists and has no owner. An operator who looks in must not lock
    /// a team out.
    fn may_adopt(&self) -> bool {
        self.purpose == Purpose::Work && !self.access.allows(Right::Admin)
    }

    /// Names the token as the owner, but of no part yet.
    fn ownership(&self) -> Ownership {
        Ownership {
            name: self.name.to_owned(),
            owner: self.token.to_owned(),
            ..Ownership::default()
        }
    }

    /// The topics in which the group has a position.
    fn topics_in_use(&self, state: &ShardState) -> BTreeSet<TopicId> {
        let partitions = state.positions.of_group(self.name).map(|(partition, _)| partition);
        partitions.filter_map(|partition| Some(state.topics.get(partition)?.topic.id)).collect()
    }
}
