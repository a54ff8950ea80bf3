//! Who may use a group or a subscription.
//!
//! The right to read a topic must not let one team discard or take another's work. So a subscription
//! belongs to the token that made it, by the token's name. So do a group's positions in each topic, and
//! its membership. Any other token needs to list the name among its `groups`, or to be an administrator's.
//!
//! What was made without tokens, or before cluster version 3, has no owner. It goes to the first token
//! that works for it, other than an administrator's.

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
    Members { group: &'a str },
    Positions { group: &'a str, partitions: &'a [&'a str] },
    Subscription { topic: &'a str, name: &'a str },
}

impl<'a> Consumers<'a> {
    fn name(self) -> &'a str {
        match self {
            Self::Members { group } | Self::Positions { group, .. } => group,
            Self::Subscription { name, .. } => name,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To join, commit or receive.
    Work,
    /// To reset, replace or redrive.
    Manage,
}

enum Decision {
    Allowed,
    Refused,
    /// Allowed once this is in the log.
    TakeOwnership(Ownership),
}

/// One caller's wish to use what has one name.
struct OwnerCheck<'a> {
    access: &'a Access,
    token: &'a str,
    name: &'a str,
    purpose: Purpose,
}

impl OwnerCheck<'_> {
    fn decision(&self, state: &ShardState, consumers: Consumers<'_>) -> Decision {
        match consumers {
            Consumers::Members { .. } => self.for_members(state),
            Consumers::Positions { partitions, .. } => self.for_positions(state, partitions),
            Consumers::Subscription { topic, .. } => self.for_subscription(state, topic),
        }
    }

    fn is_trusted(&self) -> bool {
        self.access.allows(Right::Admin) || self.access.lists_group(self.name)
    }

    fn allowed_if(&self, is_its_own: bool) -> Decision {
        if is_its_own || self.is_trusted() { Decision::Allowed } else { Decision::Refused }
    }

    /// Whether it takes what exists and has no owner. An operator who looks in must not lock a team out.
    fn adopts(&self) -> bool {
        self.purpose == Purpose::Work && !self.access.allows(Right::Admin)
    }

    fn ownership(&self) -> Ownership {
        Ownership {
            name: self.name.to_owned(),
            owner: self.token.to_owned(),
            ..Ownership::default()
        }
    }

    fn for_subscription(&self, state: &ShardState, topic: &str) -> Decision {
        // The entry that creates a subscription names its owner.
        let Some(subscription) = state.subscriptions.named(topic, self.name) else {
            return Decision::Allowed;
        };
        match subscription.owner.as_deref() {
            None if self.adopts() => {
                Decision::TakeOwnership(Ownership { topic: topic.to_owned(), ..self.ownership() })
            }
            owner => self.allowed_if(owner == Some(self.token)),
        }
    }

    /// A topic that is new to a group with members is for their owner to add.
    fn for_positions(&self, state: &ShardState, partitions: &[&str]) -> Decision {
        let owner_of = |part| state.positions.owners.get(self.name, part);
        let topics = partitions.iter().filter_map(|name| Some(state.partition(name)?.topic.id));
        let mut in_use = None;
        let mut topic_ids = Vec::new();
        for topic in BTreeSet::from_iter(topics) {
            let owner = owner_of(GroupPart::Positions(topic));
            let is_taken = owner.is_none()
                && if in_use.get_or_insert_with(|| self.topics_in_use(state)).contains(&topic) {
                    self.adopts()
                } else {
                    owner_of(GroupPart::Membership).is_none_or(|owner| owner == self.token)
                };
            if is_taken {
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

    /// The first member's token also takes the positions that it may read. It must have some, or else
    /// the group none.
    fn for_members(&self, state: &ShardState) -> Decision {
        let owner_of = |part| state.positions.owners.get(self.name, part);
        if let Some(owner) = owner_of(GroupPart::Membership) {
            return self.allowed_if(owner == self.token);
        }
        let in_use = self.topics_in_use(state);
        let may_be_its_own = |&&topic: &&TopicId| match owner_of(GroupPart::Positions(topic)) {
            Some(owner) => owner == self.token,
            None => {
                let is_readable = |name| self.access.allows(Right::Read(name));
                self.adopts() && state.topics.topic(topic).is_some_and(|it| is_readable(&it.name))
            }
        };
        let topic_ids = Vec::from_iter(in_use.iter().filter(may_be_its_own).map(|topic| topic.0));
        if topic_ids.is_empty() && !in_use.is_empty() {
            return self.allowed_if(false);
        }
        Decision::TakeOwnership(Ownership { topic_ids, has_membership: true, ..self.ownership() })
    }

    /// Those in which the group has a position.
    fn topics_in_use(&self, state: &ShardState) -> BTreeSet<TopicId> {
        let partitions = state.positions.of_group(self.name).map(|(partition, _)| partition);
        partitions.filter_map(|partition| Some(state.topics.get(partition)?.topic.id)).collect()
    }
}

/// The token that is to own what this caller makes. `None` if owners are not recorded.
pub(crate) fn owner_for<'a>(node: &Node, access: &'a Access) -> Option<&'a str> {
    access.token_name().filter(|_| node.active_version() >= Version::THIRD)
}

/// The caller's other rights have been checked. It becomes the owner of what is new.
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
        knows(&state, consumers) && matches!(check.decision(&state, consumers), Decision::Allowed)
    });
    if is_allowed_here {
        return Ok(());
    }

    let latest_decision = async || {
        Ok::<_, Error>(check.decision(&router.latest(ShardId::Catalog).await?.state(), consumers))
    };
    let mut decision = latest_decision().await?;
    if let Decision::TakeOwnership(ownership) = decision {
        administer(router, ShardId::Catalog, control::Kind::TakeOwnership(ownership)).await?;
        decision = latest_decision().await?;
    }
    if !matches!(decision, Decision::Refused) {
        return Ok(());
    }
    let is_group = !matches!(consumers, Consumers::Subscription { .. });
    let action = format!(
        "use {} {:?}, which it has not made and does not list in its `groups`",
        if is_group { "group" } else { "subscription" },
        check.name
    );
    Err(Error::PermissionDenied { token_name: token.to_owned(), action })
}

fn knows(state: &ShardState, consumers: Consumers<'_>) -> bool {
    match consumers {
        Consumers::Members { .. } => true,
        Consumers::Positions { partitions, .. } => {
            partitions.iter().all(|name| state.partition(name).is_some())
        }
        Consumers::Subscription { topic, name } => state.subscriptions.named(topic, name).is_some(),
    }
}
