//! What the state remembers for producers that have no sequences, so that their retries do no harm:
//! where the latest messages went, and how the latest held batches ended.

use raftlog_core::{Offset, PartitionId};

use crate::ShardState;
use crate::delays::Due;
use crate::entry::batch::{AppendView, MessageId};
use crate::limits::{REMEMBERED_ENDINGS, REMEMBERED_MESSAGES};
use crate::outcome::{Applied, Refusal};
use crate::recent::RecentMap;
use crate::stored::{EndedBatch, Ending, SentMessage};

/// Where a message went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    At(Offset),
    /// It was delayed or held.
    Pending(Due),
}

impl From<SentMessage> for Sent {
    fn from(SentMessage { place, deliver_at_ms, .. }: SentMessage) -> Self {
        deliver_at_ms
            .map_or(Self::At(Offset(place)), |at_ms| Self::Pending(Due { at_ms, id: place }))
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
    /// By the batch's id, with its partition.
    endings: RecentMap<u64, (Ending, Option<PartitionId>), REMEMBERED_ENDINGS>,
}

impl Messages {
    pub fn ending_of(&self, due: Due) -> Option<Ending> {
        self.endings.get(due.id).map(|it| it.0)
    }

    pub(crate) fn end(&mut self, due: Due, topic: Option<PartitionId>, ending: Ending) {
        self.endings.insert(due.id, (ending, topic));
    }

    /// `first` is where the request's first record has gone.
    pub(crate) fn remember(&mut self, request: &AppendView<'_>, topic: PartitionId, first: Sent) {
        for (nth, id) in (0..).zip(request.message_ids()) {
            let sent =
                if let Sent::At(offset) = first { Sent::At(offset.plus(nth)) } else { first };
            self.sent.insert(id, (topic, sent));
        }
    }

    pub(crate) fn to_stored(&self) -> (Vec<SentMessage>, Vec<EndedBatch>) {
        let sent = self.sent.iter().map(|(id, (topic, sent))| SentMessage {
            high: (id >> 64) as u64,
            low: id as u64,
            partition: topic.0,
            ..sent.into()
        });
        let ended = self.endings.iter().map(|(id, (ending, topic))| EndedBatch {
            id,
            ending: ending.into(),
            partition: topic.map(|it| it.0),
        });
        (sent.collect(), ended.collect())
    }

    pub(crate) fn from_stored(sent: Vec<SentMessage>, ended: Vec<EndedBatch>) -> Self {
        let mut messages = Self::default();
        for it in sent {
            let id = u128::from(it.high) << 64 | u128::from(it.low);
            messages.sent.insert(id, (PartitionId(it.partition), it.into()));
        }
        ended.iter().for_each(|it| {
            messages.endings.insert(it.id, (it.ending(), it.partition.map(PartitionId)))
        });
        messages
    }
}

impl ShardState {
    /// How a batch ended, if it was one of that topic.
    pub fn ending_in(&self, topic: &str, due: Due) -> Option<Ending> {
        let (ending, partition) = self.messages.endings.get(due.id)?;
        (self.topics.get(partition?)?.topic.id == self.topic(topic)?.id).then_some(ending)
    }

    /// Unless it has been forgotten, or its topic deleted.
    pub fn sent(&self, id: MessageId) -> Option<Sent> {
        let (topic, sent) = self.messages.sent.get(id)?;
        self.topics.get(topic).map(|_| sent)
    }

    /// What a batch comes to if any of its messages has been sent before.
    pub(crate) fn answer_to_repeated_messages(&self, request: &AppendView<'_>) -> Option<Applied> {
        let mut known = request.message_ids().map(|id| self.sent(id));
        let refused = Applied::Refused(Refusal::PartlyRepeated { next_sequence: 0 });
        let Some(first) = known.next()? else {
            return known.any(|it| it.is_some()).then_some(refused);
        };
        let Sent::At(first) = first else { return Some(Applied::Delayed { is_duplicate: true }) };
        let is_same_batch = (1..).zip(known).all(|(nth, it)| it == Some(Sent::At(first.plus(nth))));
        Some(if is_same_batch { Applied::Duplicate(first) } else { refused })
    }
}
