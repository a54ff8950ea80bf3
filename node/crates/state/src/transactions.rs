//! Applies a *transaction*: an entry whose batches, positions and acknowledgements take effect all or none.
//!
//! No part needs a way to be undone. The parts are applied to a clone of the state, which costs next to
//! nothing, and the clone replaces the state only if no part is refused.
//!
//! The leader uses the same kind of entry for dead letters. The entry that appends the copies also settles
//! the original records, or cancels the original held batches, so no crash can leave both or neither.

use prost::Message;
use raftlog_core::LogIndex;
use raftlog_proto::Failure;

use crate::ShardState;
use crate::entry::Place;
use crate::entry::append::AppendCommand;
use crate::outcome::{Applied, Refusal};
use crate::producers::Producer;
use crate::stored::{Cancel, Effects, Ending, Lease};
use crate::subscriptions::dead_letter_topics::has_default_name;
use crate::subscriptions::lease_batch::LeaseStatus;

impl ShardState {
    pub(crate) fn apply_transaction(
        &mut self,
        entry: LogIndex,
        batches: &[AppendCommand<'_>],
        effects: &Effects,
    ) -> Result<Applied, Failure> {
        self.note_client_entry(entry, effects.encoded_len());
        if let Some(clock_ms) = effects.clock_ms {
            self.retention.advance(clock_ms);
        }
        let applied = match self.answer_to_repeated_batches(batches) {
            Some(answer) => answer,
            None => {
                let mut copy = self.clone();
                let applied = copy.apply_parts(entry, batches, effects)?;
                if matches!(applied, Applied::Parts(_)) {
                    *self = copy;
                    return Ok(applied);
                }
                applied
            }
        };
        // The batches have had no effect, but they take room in the log all the same.
        for batch in batches {
            self.count_batch_bytes(entry, &batch.request);
        }
        Ok(applied)
    }

    /// What a transaction comes to if any of its batches has been appended before.
    fn answer_to_repeated_batches(&self, batches: &[AppendCommand<'_>]) -> Option<Applied> {
        let answer = |batch: &AppendCommand<'_>| {
            self.answer_to_retry(
                batch.request.partition,
                batch.request.producer?,
                batch.fingerprint,
            )
        };
        let repeated = &batches.iter().find(|batch| answer(batch).is_some())?.request;
        if let Some(answers) = batches.iter().map(answer).collect() {
            return Some(Applied::Parts(answers));
        }
        let producer =
            repeated.producer.and_then(|sender| self.producer(repeated.partition, sender.id));
        let next_sequence = producer.map_or(0, Producer::next_sequence);
        Some(Applied::Refused(Refusal::PartlyRepeated { next_sequence }))
    }

    /// Unless it returns [`Applied::Parts`], the state is half changed and must be dropped.
    fn apply_parts(
        &mut self,
        entry: LogIndex,
        batches: &[AppendCommand<'_>],
        effects: &Effects,
    ) -> Result<Applied, Failure> {
        let settled = match &effects.abandons {
            Some(held) => self.abandon_held(entry, held, batches),
            None if effects.gives_up => self.dead_letter(entry, batches, &effects.acks),
            None => self.acknowledge(effects),
        };
        if let Err(refusal) = settled {
            return Ok(Applied::Refused(refusal));
        }
        let mut parts = Vec::with_capacity(batches.len());
        for (slot, batch) in (0..).zip(batches) {
            match self.append(Place { entry, slot }, batch)? {
                Applied::Refused(refusal) => return Ok(Applied::PartRefused(parts.len(), refusal)),
                // The request has the same batch twice.
                Applied::Duplicate(_) | Applied::Delayed { is_duplicate: true } => {
                    let next_sequence = batch.request.producer.map_or(0, |sender| sender.sequence);
                    return Ok(Applied::Refused(Refusal::PartlyRepeated { next_sequence }));
                }
                applied => parts.push(applied),
            }
        }
        for (number, position) in (parts.len()..).zip(&effects.positions) {
            if let Err(refusal) = self.commit(entry, position) {
                return Ok(Applied::PartRefused(number, refusal));
            }
        }
        if batches.len() > 1 && batches[0].batch.is_none() {
            self.note_shared_entry(&parts);
        }
        Ok(Applied::Parts(parts.into()))
    }

    fn note_shared_entry(&mut self, parts: &[Applied]) {
        for part in parts {
            if let Applied::New(id, _) = part
                && let Some(partition) = self.topics.get_mut(*id)
            {
                partition.shares_entries = true;
            }
        }
    }

    fn acknowledge(&mut self, effects: &Effects) -> Result<(), Refusal> {
        let clock_ms = self.retention.clock_ms();
        for (ack, lease) in effects.acks.iter().enumerate() {
            let subscription = self.subscriptions.get(lease.subscription);
            let status = subscription.map(|subscription| subscription.status_of(lease, clock_ms));
            if status != Some(LeaseStatus::Valid) {
                return Err(Refusal::LeaseLost { ack });
            }
            self.subscriptions
                .change(lease.subscription, |subscription| subscription.acknowledge(lease));
        }
        Ok(())
    }

    /// Settles the records of one subscription's `last_leases`, whose dead letters are the `copies`.
    fn dead_letter(
        &mut self,
        entry: LogIndex,
        copies: &[AppendCommand<'_>],
        last_leases: &[Lease],
    ) -> Result<(), Refusal> {
        let clock_ms = self.retention.clock_ms();
        let id = last_leases.first().map_or(0, |lease| lease.subscription);
        let subscription = self.subscriptions.get(id).ok_or(Refusal::NoSuchSubscription)?;
        let is_exhausted = |lease| subscription.is_exhausted(lease, clock_ms);
        if let Some(ack) = last_leases.iter().position(|lease| !is_exhausted(lease)) {
            return Err(Refusal::LeaseLost { ack });
        }
        let topic = subscription.topic.clone();
        let name = subscription.name.clone();
        for AppendCommand { request, .. } in copies {
            let source = has_default_name(request.partition, &topic, &name).then(|| topic.clone());
            self.open_dead_letter_topic(entry, request.partition, source)?;
            self.note_dead_letters(id, request.partition);
        }
        let dead_letters = copies.iter().map(|copy| copy.request.record_count as u64).sum();
        self.subscriptions
            .change(id, |subscription| subscription.give_up(last_leases, dead_letters));
        Ok(())
    }

    /// Cancels held batches that their producers have never ended, whose dead letters are the `copies`.
    fn abandon_held(
        &mut self,
        entry: LogIndex,
        held: &Cancel,
        copies: &[AppendCommand<'_>],
    ) -> Result<(), Refusal> {
        let partition =
            held.dues().find_map(|due| self.topics.get(self.schedule.partition_of(due)?));
        let source = partition.map(|partition| partition.topic.name.clone());
        self.cancel(entry, held, Ending::Abandoned)?;
        for copy in copies {
            self.open_dead_letter_topic(entry, copy.request.partition, source.clone())?;
        }
        Ok(())
    }
}
