//! The requests of a consumer group's members, and the requests that list, describe and delete groups.
//!
//! The rules of a rebalance are in the leader's group coordinator. These handlers only translate.

use std::collections::BTreeSet;

use prost::Message;
use raftlog_broker::types::group_request::{Join, Kind, Sync};
use raftlog_broker::types::{
    Empty, GroupAnswer, GroupMember, GroupPhase, GroupProtocol, MemberIdentity,
};
use raftlog_runtime::error::Error;

use crate::kafka::codes::{Code, Context};
use crate::kafka::metadata::{OPERATIONS_NOT_TOLD, brokers};
use crate::kafka::wire::{Malformed, Reader, Writer};
use crate::kafka::{Call, Request};

const NO_GENERATION: i32 = -1;

/// Reads a generation, a member id and, from version `instance_since` on, an instance id.
pub fn read_identity(
    body: &mut Reader<'_>,
    instance_since: i16,
) -> Result<MemberIdentity, Malformed> {
    Ok(MemberIdentity {
        generation: body.i32()?,
        member_id: body.string()?,
        instance_id: body.since(instance_since, Reader::nullable_string)?,
    })
}

fn with_code(call: &Call, answer: Result<GroupAnswer, Error>) -> (Code, GroupAnswer) {
    match answer {
        Ok(answer) => (answer.refusal().into(), answer),
        Err(error) => (call.code(Context::Group, error), GroupAnswer::default()),
    }
}

async fn group_request(
    call: &Call,
    group: String,
    identity: MemberIdentity,
    kind: Kind,
) -> (Code, GroupAnswer) {
    with_code(call, call.broker.groups.group_request(&call.caller, group, identity, kind).await)
}

/// The member's metadata for the protocol that the group has chosen.
fn protocol_metadata(member: &GroupMember) -> &[u8] {
    member.protocols.first().map_or(b"", |protocol| &protocol.metadata)
}

pub struct JoinGroup {
    group: String,
    identity: MemberIdentity,
    member: GroupMember,
    protocol_type: String,
}

impl Request for JoinGroup {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let group = body.string()?;
        let session_timeout_ms = body.amount()?;
        let rebalance_timeout_ms = if body.version >= 1 { body.i32()? } else { -1 };
        let rebalance_timeout_ms = rebalance_timeout_ms.try_into().unwrap_or(session_timeout_ms);
        let member_id = body.string()?;
        let instance_id = body.since(5, Reader::nullable_string)?;
        let protocol_type = body.string()?;
        let protocols = body.array(|body| {
            Ok(GroupProtocol { name: body.string()?, metadata: body.copied_bytes()? })
        })?;
        Ok(Self {
            group,
            identity: MemberIdentity { member_id, instance_id, generation: NO_GENERATION },
            member: GroupMember {
                session_timeout_ms,
                rebalance_timeout_ms,
                protocols,
                ..GroupMember::default()
            },
            protocol_type,
        })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let Self { group, identity, member, protocol_type } = self;
        let member = GroupMember {
            client_id: call.client_id.clone(),
            host: format!("/{}", call.meter.client_address()),
            ..member
        };
        let join =
            Join { member: Some(member), protocol_type, can_retry_with_id: out.version >= 4 };
        let given_id = identity.member_id.clone();
        let (code, answer) = group_request(call, group, identity, Kind::Join(join)).await;
        out.throttle_time_since(2);
        out.code(code);
        out.i32(answer.generation.as_ref().map_or(NO_GENERATION, |generation| generation.number));
        let generation = answer.generation.unwrap_or_default();
        out.string(&generation.protocol);
        out.string(&generation.leader);
        out.string(if answer.member_id.is_empty() { &given_id } else { &answer.member_id });
        out.array(&generation.members, |out, member| {
            out.string(&member.id);
            out.since(5, |out| out.nullable_string(member.instance_id.as_deref()));
            out.bytes(protocol_metadata(member));
        });
        Ok(())
    }
}

pub struct SyncGroup {
    group: String,
    identity: MemberIdentity,
    sync: Sync,
}

impl Request for SyncGroup {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let instance_since = 3;
        let group = body.string()?;
        let identity = read_identity(body, instance_since)?;
        let assignments = body.array(|body| Ok((body.string()?, body.copied_bytes()?)))?;
        Ok(Self { group, identity, sync: Sync { assignments: assignments.into_iter().collect() } })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let (code, answer) =
            group_request(call, self.group, self.identity, Kind::Sync(self.sync)).await;
        out.throttle_time_since(1);
        out.code(code);
        out.bytes(&answer.assignment);
        Ok(())
    }
}

pub struct Heartbeat {
    group: String,
    identity: MemberIdentity,
}

impl Request for Heartbeat {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let instance_since = 3;
        Ok(Self { group: body.string()?, identity: read_identity(body, instance_since)? })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let (code, _) =
            group_request(call, self.group, self.identity, Kind::Heartbeat(Empty {})).await;
        out.throttle_time_since(1);
        out.code(code);
        Ok(())
    }
}

pub struct LeaveGroup {
    group: String,
    members: Vec<MemberIdentity>,
}

impl Request for LeaveGroup {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let group = body.string()?;
        let member = |body: &mut Reader<'_>| {
            Ok(MemberIdentity {
                member_id: body.string()?,
                instance_id: body.since(3, Reader::nullable_string)?,
                generation: NO_GENERATION,
            })
        };
        let members = if body.version >= 3 { body.array(member)? } else { vec![member(body)?] };
        Ok(Self { group, members })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let Call { broker, caller, .. } = call;
        let mut code = Code::None;
        let mut left = Vec::new();
        for identity in self.members {
            let leave = Kind::Leave(Empty {});
            let group = self.group.clone();
            match broker.groups.group_request(caller, group, identity.clone(), leave).await {
                // From version 3 on, each member has a code of its own.
                Ok(answer) if out.version >= 3 => left.push((identity, answer.refusal().into())),
                answer => {
                    code = with_code(call, answer).0;
                    break;
                }
            }
        }
        out.throttle_time_since(1);
        out.code(code);
        out.since(3, |out| {
            out.array(left, |out, (identity, code)| {
                out.string(&identity.member_id);
                out.nullable_string(identity.instance_id.as_deref());
                out.code(code);
            });
        });
        Ok(())
    }
}

pub struct DescribeGroups(Vec<String>);

impl Request for DescribeGroups {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let mut groups = body.array(Reader::string)?;
        let mut seen = BTreeSet::new();
        groups.retain(|group| seen.insert(group.clone()));
        Ok(Self(groups))
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let metadata = call.metadata().await;
        let mut described = Vec::new();
        // For each description, and its copy in the answer.
        let mut charge = call.meter.charge(0);
        for group in self.0 {
            let answer = match &metadata {
                Ok(metadata) => call.broker.groups.describe(metadata, &group).await,
                Err(error) => Err(error.clone()),
            };
            charge.grow(answer.as_ref().map_or(0, |answer| 2 * answer.encoded_len()));
            described.push((group, with_code(call, answer)));
        }
        out.throttle_time_since(1);
        out.array(described, |out, (group, (code, answer))| {
            write_description(out, &group, code, answer)
        });
        Ok(())
    }
}

fn write_description(out: &mut Writer, group: &str, code: Code, answer: GroupAnswer) {
    let (code, state) = match (code, answer.phase()) {
        (Code::GroupIdNotFound, _) => (Code::None, "Dead"),
        (Code::None, GroupPhase::Empty) => (code, "Empty"),
        (Code::None, GroupPhase::Joining) => (code, "PreparingRebalance"),
        (Code::None, GroupPhase::Syncing) => (code, "CompletingRebalance"),
        (Code::None, GroupPhase::Stable) => (code, "Stable"),
        _ => (code, ""),
    };
    let is_stable = answer.phase() == GroupPhase::Stable;
    let generation = answer.generation.unwrap_or_default();
    out.code(code);
    out.string(group);
    out.string(state);
    out.string(&generation.protocol_type);
    out.string(if is_stable { &generation.protocol } else { "" });
    out.array(&generation.members, |out, member| {
        out.string(&member.id);
        out.since(4, |out| out.nullable_string(member.instance_id.as_deref()));
        out.string(&member.client_id);
        out.string(&member.host);
        out.bytes(if is_stable { protocol_metadata(member) } else { b"" });
        out.bytes(if is_stable { &member.assignment } else { b"" });
    });
    out.since(3, |out| out.i32(OPERATIONS_NOT_TOLD));
}

pub struct ListGroups;

impl Request for ListGroups {
    fn decode(_: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self)
    }

    /// Clients ask every node and put the lists together, so only the coordinator lists any group.
    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let list = async {
            let metadata = call.metadata().await?;
            let is_coordinator =
                brokers(call).await?.preferred.name == call.broker.node().config().name;
            if is_coordinator { call.broker.groups.list(metadata).await } else { Ok([].into()) }
        };
        let groups = list.await.map_err(|error| Code::of(Context::ListGroups, &error));
        out.throttle_time_since(1);
        out.code_of(&groups);
        out.array(groups.unwrap_or_default(), |out, (group, protocol_type)| {
            out.string(&group);
            out.string(&protocol_type);
        });
        Ok(())
    }
}

pub struct DeleteGroups(Vec<String>);

impl Request for DeleteGroups {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        body.array(Reader::string).map(Self)
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let mut deleted = Vec::new();
        for group in self.0 {
            let outcome = call.broker.groups.delete_if_idle(&call.caller, &group).await;
            let code = outcome.map_or_else(|error| call.code(Context::Group, error), Code::from);
            deleted.push((group, code));
        }
        out.throttle_time_since(0);
        out.array(deleted, |out, (group, code)| {
            out.string(&group);
            out.code(code);
        });
        Ok(())
    }
}
