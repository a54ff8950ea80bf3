//! Applies transactions.

use prost::Message;
use raftlog_core::LogIndex;
use raftlog_proto::Failure;

use crate::ShardState;
use crate::entry::Place;
use crate::entry::append::AppendCommand;
use crate::entry::transaction::Transaction;
use crate::outcome::{Applied, Refusal};
use crate::stored::{Cancel, Effects, Ending};
use crate::subscriptions::LeaseStatus;
use crate::subscriptions::dead_letter_topics::is_default;

impl ShardState {
    /// It is tried on a copy, which costs next to nothing, and which is dropped if any part is refused.
    pub(crate) fn apply_transaction(
        &mut self,
        entry: LogIndex,
        transaction: &Transaction<'_>,
    ) -> Result<Applied, Failure> {
        let Transaction { batches, effects } = transaction;
        self.note_client_entry(entry, effects.encoded_len());
        if let Some(clock_ms) = effects.clock_ms {
            self.retention.advance(clock_ms);
        }
        let applied = match self.answer_to_repetition(batches) {
            Some(answer) => answer,
            None => {
                let mut copy = self.clone();
                let applied = copy.attempt(entry, transaction)?;
                if matches!(applied, Applied::Parts(_)) {
                    *self = copy;
                    return Ok(applied);
                }
                applied
            }
        };
        for batch in batches {
            self.count_batch_bytes(entry, &batch.request);
        }
        Ok(applied)
    }

    /// What it comes to if any of its batches has been appended before.
    fn answer_to_repetition(&self, batches: &[AppendCommand<'_>]) -> Option<Applied> {
        let answer = |it: &AppendCommand<'_>| {
            self.answer_to_retry(it.request.partition, it.request.producer?, it.fingerprint)
        };
        let repeated = &batches.iter().find(|it| answer(it).is_some())?.request;
        Some(batches.iter().map(answer).collect::<Option<_>>().map_or_else(
            || {
                let producer =
                    repeated.producer.and_then(|it| self.producer(repeated.partition, it.id));
                let next_sequence = producer.map_or(0, |it| it.next_sequence());
                Applied::Refused(Refusal::PartlyRepeated { next_sequence })
            },
            Applied::Parts,
        ))
    }

    fn attempt(
        &mut self,
        entry: LogIndex,
        Transaction { batches, effects }: &Transaction<'_>,
    ) -> Result<Applied, Failure> {
        let acknowledged = match &effects.abandons {
            Some(held) => self.abandon(entry, held, batches),
            None if effects.gives_up => self.give_up(entry, batches, effects),
            None => self.acknowledge(effects),
        };
        if let Err(refusal) = acknowledged {
            return Ok(Applied::Refused(refusal));
        }
        let mut parts = Vec::with_capacity(batches.len());
        for (slot, batch) in (0..).zip(batches) {
            match self.append(Place { entry, slot }, batch)? {
                Applied::Refused(refusal) => return Ok(Applied::PartRefused(parts.len(), refusal)),
                // The request has the same batch twice.
                Applied::Duplicate(_) | Applied::Delayed { is_duplicate: true } => {
                    let next_sequence = batch.request.producer.map_or(0, |it| it.sequence);
                    return Ok(Applied::Refused(Refusal::PartlyRepeated { next_sequence }));
                }
                applied => parts.push(applied),
            }
        }
        for (number, position) in (parts.len()..).zip(&effects.positions) {
            if let Applied::Refused(refusal) = self.commit(entry, position) {
                return Ok(Applied::PartRefused(number, refusal));
            }
        }
        for part in parts.iter().filter(|_| batches.len() > 1) {
            if let Applied::New(id, _) = part
                && let Some(topic) = self.topics.get_mut(*id)
            {
                topic.shares_entries = true;
            }
        }
        Ok(Applied::Parts(parts.into()))
    }

    fn acknowledge(&mut self, effects: &Effects) -> Result<(), Refusal> {
        let clock_ms = self.retention.clock_ms();
        for (ack, lease) in effects.acks.iter().enumerate() {
            let status =
                self.subscriptions.get(lease.subscription).map(|it| it.status_of(lease, clock_ms));
            if status != Some(LeaseStatus::Valid) {
                return Err(Refusal::LeaseLost { ack });
            }
            self.subscriptions.change(lease.subscription, |it| it.acknowledge(lease));
        }
        Ok(())
    }

    fn give_up(
        &mut self,
        entry: LogIndex,
        batches: &[AppendCommand<'_>],
        effects: &Effects,
    ) -> Result<(), Refusal> {
        let (clock_ms, id) =
            (self.retention.clock_ms(), effects.acks.first().map_or(0, |it| it.subscription));
        let subscription = self.subscriptions.get(id).ok_or(Refusal::NoSuchSubscription)?;
        if let Some(ack) =
            effects.acks.iter().position(|it| !subscription.is_exhausted(it, clock_ms))
        {
            return Err(Refusal::LeaseLost { ack });
        }
        let (source, name) = (subscription.topic.clone(), subscription.name.clone());
        for AppendCommand { request, .. } in batches {
            let source = is_default(request.partition, &source, &name).then(|| source.clone());
            self.open_dead_letter_topic(entry, request.partition, source)?;
            self.note_dead_letters(id, request.partition);
        }
        let dead_letters = batches.iter().map(|it| it.request.record_count as u64).sum();
        self.subscriptions.change(id, |it| it.give_up(&effects.acks, dead_letters));
        Ok(())
    }

    /// `copies` are those of the held batches.
    fn abandon(
        &mut self,
        entry: LogIndex,
        held: &Cancel,
        copies: &[AppendCommand<'_>],
    ) -> Result<(), Refusal> {
        let partition =
            held.dues().find_map(|due| self.topics.get(self.schedule.get(due)?.partition?));
        let source = partition.map(|partition| partition.topic.name.clone());
        self.cancel(entry, held, Ending::Abandoned)?;
        let open = |copy: &AppendCommand<'_>| {
            self.open_dead_letter_topic(entry, copy.request.partition, source.clone())
        };
        copies.iter().try_for_each(open)
    }
}
