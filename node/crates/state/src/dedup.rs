//! What the state remembers for producers that have no sequences, so that their retries do no harm.
//!
//! A RocketMQ producer gives each message an id instead. The state remembers where the latest messages went,
//! and answers a repeated message with that place. Such a producer may also repeat the commit or rollback of
//! a held batch, so the state remembers how the latest held batches ended.
//!
//! Both tables are bounded by a count, and not by a time. A retry that comes after its original has been
//! forgotten is taken for a new message.

use raftlog_core::{Offset, PartitionId};

use crate::ShardState;
use crate::delays::Due;
use crate::entry::request::{AppendView, MessageId};
use crate::limits::{REMEMBERED_ENDINGS, REMEMBERED_MESSAGES};
use crate::outcome::{Applied, Refusal};
use crate::recent::RecentMap;
use crate::stored::{EndedBatch, Ending, SentMessage};

/// Where a message went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    At(Offset),
    /// Its batch was delayed or held.
    Pending(Due),
}

impl From<SentMessage> for Sent {
    fn from(SentMessage { place, deliver_at_ms, .. }: SentMessage) -> Self {
        match deliver_at_ms {
            Some(at_ms) => Self::Pending(Due { at_ms, id: place }),
            None => Self::At(Offset(place)),
        }
    }
}

impl From<Sent> for SentMessage {
    fn from(sent: Sent) -> Self {
        match sent {
            Sent::At(offset) => Self { place: offset.0, ..Self::default() },
            Sent::Pending(due) => {
                Self { place: due.id, deliver_at_ms: Some(due.at_ms), ..Self::default() }
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct Messages {
    sent: RecentMap<MessageId, (PartitionId, Sent), REMEMBERED_MESSAGES>,
    /// By the id of the batch's [`Due`].
    endings: RecentMap<u64, (Ending, Option<PartitionId>), REMEMBERED_ENDINGS>,
}

impl Messages {
    pub fn ending_of(&self, due: Due) -> Option<Ending> {
        self.endings.get(due.id).map(|(ending, _)| ending)
    }

    pub(crate) fn note_ending(&mut self, due: Due, partition: Option<PartitionId>, ending: Ending) {
        self.endings.insert(due.id, (ending, partition));
    }

    /// `first` is where the request's first record has gone.
    pub(crate) fn remember(
        &mut self,
        request: &AppendView<'_>,
        partition: PartitionId,
        first: Sent,
    ) {
        for (nth, id) in (0..).zip(request.message_ids()) {
            let sent = match first {
                Sent::At(offset) => Sent::At(offset.plus(nth)),
                Sent::Pending(_) => first,
            };
            self.sent.insert(id, (partition, sent));
        }
    }

    pub(crate) fn to_stored(&self) -> (Vec<SentMessage>, Vec<EndedBatch>) {
        let sent = self.sent.iter().map(|(id, (partition, sent))| SentMessage {
            high: (id >> 64) as u64,
            low: id as u64,
            partition: partition.0,
            ..sent.into()
        });
        let ended = self.endings.iter().map(|(id, (ending, partition))| EndedBatch {
            id,
            ending: ending.into(),
            partition: partition.map(|partition| partition.0),
        });
        (sent.collect(), ended.collect())
    }

    pub(crate) fn from_stored(sent: Vec<SentMessage>, ended: Vec<EndedBatch>) -> Self {
        let mut messages = Self::default();
        for message in sent {
            let id = u128::from(message.high) << 64 | u128::from(message.low);
            messages.sent.insert(id, (PartitionId(message.partition), message.into()));
        }
        for batch in ended {
            messages.endings.insert(batch.id, (batch.ending(), batch.partition.map(PartitionId)));
        }
        messages
    }
}

impl ShardState {
    /// How a batch ended, if it belonged to this topic.
    pub fn ending_in(&self, topic: &str, due: Due) -> Option<Ending> {
        let (ending, partition) = self.messages.endings.get(due.id)?;
        let partition = self.topics.get(partition?)?;
        (partition.topic.id == self.topic(topic)?.id).then_some(ending)
    }

    /// Where a message went, unless it has been forgotten or its topic deleted.
    pub fn sent(&self, id: MessageId) -> Option<Sent> {
        let (partition, sent) = self.messages.sent.get(id)?;
        self.topics.get(partition).map(|_| sent)
    }

    /// What a batch comes to if any of its messages has been sent before.
    pub(crate) fn answer_to_repeated_messages(&self, request: &AppendView<'_>) -> Option<Applied> {
        let partly_repeated = Applied::Refused(Refusal::PartlyRepeated { next_sequence: 0 });
        let mut places = request.message_ids().map(|id| self.sent(id));
        match places.next()? {
            None => places.any(|place| place.is_some()).then_some(partly_repeated),
            Some(Sent::Pending(_)) => Some(Applied::Delayed { is_duplicate: true }),
            Some(Sent::At(first)) => {
                let follows_first = |(nth, place)| place == Some(Sent::At(first.plus(nth)));
                let is_same_batch = (1..).zip(places).all(follows_first);
                Some(if is_same_batch { Applied::Duplicate(first) } else { partly_repeated })
            }
        }
    }
}
