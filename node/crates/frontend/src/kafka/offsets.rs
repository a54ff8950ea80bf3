//! OffsetCommit and OffsetFetch. A committed offset is the group's position in that partition.

use raftlog_broker::types::MemberIdentity;
use raftlog_broker::{Commit, MetadataView, TopicPartition};
use raftlog_core::Offset;
use raftlog_runtime::error::Error;

use crate::kafka::codes::Context;
use crate::kafka::groups::read_identity;
use crate::kafka::wire::{
    ByTopic, Malformed, Reader, Writer, partitions, with_items, without_repeats,
};
use crate::kafka::{Call, Request};

const NO_OFFSET: i64 = -1;

pub struct OffsetCommit {
    group: String,
    identity: MemberIdentity,
    /// For each partition, the offset and the text that the client stores with it.
    topics: ByTopic<(i64, String)>,
}

impl Request for OffsetCommit {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        let instance_since = 7;
        let group = body.string()?;
        let identity = read_identity(body, instance_since)?;
        if (2..=4).contains(&body.version) {
            let _retention_ms = body.i64()?;
        }
        let topics = body.by_topic(|body| {
            let offset = body.i64()?;
            let _leader_epoch = body.since(6, Reader::i32)?;
            if body.version == 1 {
                let _time_ms = body.i64()?;
            }
            Ok((offset, body.nullable_string()?.unwrap_or_default()))
        })?;
        Ok(Self { group, identity, topics })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let commit = |(partition, (offset, metadata)): &(TopicPartition, (i64, String))| Commit {
            partition: partition.clone(),
            offset: u64::try_from(*offset).ok().map(Offset),
            metadata: metadata.clone(),
        };
        let commits = Vec::from_iter(partitions(&self.topics).map(commit));
        let count = commits.len();
        let Call { broker, caller, .. } = call;
        let outcome =
            broker.groups.commit_positions(caller, self.group, self.identity, commits).await;
        let codes = match outcome {
            Ok((refusal, errors)) => {
                let code = |error: Option<Error>| match error {
                    Some(error) => call.code(Context::Position, error),
                    None => refusal.into(),
                };
                errors.into_iter().map(code).collect()
            }
            Err(error) => vec![call.code(Context::Group, error); count],
        };
        out.throttle_time_since(3);
        out.by_topic(with_items(self.topics, codes), |out, _, code| out.code(code));
        Ok(())
    }
}

pub struct OffsetFetch {
    group: String,
    /// `None` asks for all the partitions in which the group has a position.
    topics: Option<ByTopic<()>>,
}

fn all_of_group(metadata: &MetadataView, group: &str) -> ByTopic<()> {
    let by_topic = metadata.partitions_of_group(group).into_iter().map(|(topic, numbers)| {
        let partition = |number| (TopicPartition { topic: topic.clone(), number }, ());
        let partitions = numbers.into_iter().map(partition).collect();
        (topic, partitions)
    });
    by_topic.collect()
}

impl Request for OffsetFetch {
    fn decode(body: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            group: body.string()?,
            topics: body.nullable_by_topic(|_| Ok(()))?.map(without_repeats),
        })
    }

    async fn answer(self, call: &Call, out: &mut Writer) -> Result<(), Error> {
        let Self { group, topics } = self;
        let metadata = call
            .metadata()
            .await
            .and_then(|metadata| metadata.check_group(&group).map(|()| metadata));
        let metadata = metadata.map_err(|error| call.code(Context::Group, error));
        let topics = topics.or_else(|| Some(all_of_group(metadata.as_ref().ok()?, &group)));
        out.throttle_time_since(3);
        out.by_topic(topics.unwrap_or_default(), |out, partition, ()| {
            let position = metadata.as_ref().map_err(|code| *code).and_then(|metadata| {
                let position = metadata.position(&group, partition);
                position.map_err(|error| call.code(Context::Position, error))
            });
            let found = position.ok().flatten();
            let leader_epoch = -1;
            out.i64(found.map_or(NO_OFFSET, |position| position.offset.0 as i64));
            out.since(5, |out| out.i32(leader_epoch));
            out.string(found.and_then(|position| position.metadata.as_deref()).unwrap_or_default());
            out.code_of(&position);
        });
        out.since(2, |out| out.code_of(&metadata));
        Ok(())
    }
}
