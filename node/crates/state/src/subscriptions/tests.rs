use super::*;
use crate::entry::command::lease_batch_body;
use crate::limits::MAX_SUBSCRIPTIONS;
use crate::outcome::{Applied, LeaseBatchOutcome, Refusal};
use crate::stored::grant::Source;
use crate::stored::subscription_change::Kind;
use crate::stored::{
    Action, Choice, Grant, LeaseBatch, Settlement, SubscriptionChange, SubscriptionSettings,
    control,
};
use crate::test_log::TestLog;
use crate::upgrade::raise_to;
use crate::version::Version;

const ID: u32 = 1;
const EPOCH: u64 = 7;
const LEASE_MS: u32 = 100;
const PARTITION: PartitionId = PartitionId(0);
const KEY: OrderKey = 9;
const NOT_LEASED: u32 = 0;

/// One subscription that allows two attempts, at version 2.
struct Queue {
    log: TestLog,
    clock_ms: u64,
}

impl Queue {
    fn new() -> Self {
        let mut queue = Self { log: TestLog::at_version_2(), clock_ms: 0 };
        let settings = SubscriptionSettings {
            lease_ms: LEASE_MS,
            max_attempts: 2,
            backoff_ms: vec![50],
            ..Default::default()
        };
        queue.change("s", Kind::Put(settings));
        queue
    }

    fn change(&mut self, name: &str, kind: Kind) -> Applied {
        let change = SubscriptionChange {
            topic: "t".into(),
            name: name.into(),
            epoch: EPOCH,
            kind: Some(kind),
            ..Default::default()
        };
        self.log.control(control::Kind::ChangeSubscription(change))
    }

    fn subscription(&self) -> &Subscription {
        self.log.state.subscriptions.get(ID).unwrap()
    }

    fn apply(
        &mut self,
        settlements: Vec<Settlement>,
        choice: Option<Choice>,
    ) -> Arc<LeaseBatchOutcome> {
        let batch = LeaseBatch { subscription: ID, clock_ms: self.clock_ms, settlements, choice };
        match self.log.apply(&lease_batch_body(&batch)) {
            Applied::LeaseBatch(outcome) => outcome,
            other => panic!("{other:?}"),
        }
    }

    fn choice(&self, offset: u64, key: Option<OrderKey>, source: Source) -> Choice {
        let grant =
            Grant { offset, key, lease_ms: LEASE_MS, source: source.into(), ..Grant::default() };
        let cursors = vec![stored::RecordId { partition: PARTITION.0, offset: offset + 1 }];
        Choice {
            revision: self.subscription().revision,
            grants: vec![grant],
            cursors,
            ..Choice::default()
        }
    }

    /// Returns the lease's number, or `NOT_LEASED`.
    fn lease(&mut self, offset: u64, key: Option<OrderKey>, source: Source) -> u32 {
        let choice = self.choice(offset, key, source);
        self.apply(Vec::new(), Some(choice)).attempts.as_ref().unwrap()[0]
    }

    /// Leases the record at offset 0, which has no key.
    fn lease_first(&mut self, source: Source) -> u32 {
        self.lease(0, None, source)
    }

    /// Settles the record at offset 0, and returns whether that counted.
    fn settle_first(&mut self, action: Action, lease_number: u32) -> bool {
        let lease = Some(lease_of_first(lease_number));
        let settlement = Settlement { lease, action: action.into(), ..Settlement::default() };
        self.apply(vec![settlement], None).settled[0]
    }
}

fn lease_of_first(number: u32) -> stored::Lease {
    RecordId { partition: PARTITION, offset: Offset(0) }.lease(ID, EPOCH, number)
}

/// The first record is in the last millisecond of its first lease.
fn with_a_lease_about_to_end() -> Queue {
    let mut queue = Queue::new();
    assert_eq!(queue.lease_first(Source::Cursor), 1);
    assert_eq!(queue.lease_first(Source::Cursor), NOT_LEASED);
    queue.clock_ms = LEASE_MS.into();
    queue
}

#[test]
fn a_record_is_not_leased_again_before_its_lease_has_ended() {
    assert_eq!(with_a_lease_about_to_end().lease_first(Source::Unsettled), NOT_LEASED);
}

#[test]
fn a_record_is_not_leased_again_before_its_pause_has_ended() {
    let mut queue = with_a_lease_about_to_end();
    assert!(queue.settle_first(Action::Retry, 1));
    queue.clock_ms = 150;
    assert_eq!(queue.lease_first(Source::Unsettled), NOT_LEASED);
    queue.clock_ms = 151;
    assert_eq!(queue.lease_first(Source::Unsettled), 2);
}

/// The first record's first lease has run out, and its second is live.
fn with_a_second_lease() -> Queue {
    let mut queue = Queue::new();
    queue.lease_first(Source::Cursor);
    queue.clock_ms = 200;
    queue.lease_first(Source::Unsettled);
    queue
}

#[test]
fn no_settlement_counts_while_a_newer_lease_is_live() {
    let mut queue = with_a_second_lease();
    for action in [Action::Ack, Action::Retry, Action::Extend, Action::Reject] {
        assert!(!queue.settle_first(action, 1));
    }
}

#[test]
fn a_late_acknowledgement_counts_once_no_newer_lease_is_live() {
    let mut queue = with_a_second_lease();
    queue.clock_ms = 400;
    assert_eq!(queue.subscription().exhausted(queue.clock_ms).count(), 1);
    assert!(queue.settle_first(Action::Ack, 1));
    assert!(queue.settle_first(Action::Ack, 2));
    assert_eq!(queue.subscription().counts.acknowledged, 1);
    assert!(!queue.log.state.subscriptions.has_unsettled());
}

#[test]
fn a_grant_for_a_taken_key_makes_its_record_wait() {
    let mut queue = Queue::new();
    let leases = [0, 1, 2].map(|offset| queue.lease(offset, Some(KEY), Source::Cursor));
    assert_eq!(leases, [1, NOT_LEASED, NOT_LEASED]);
    assert_eq!(queue.lease(1, Some(KEY), Source::BlockedKey), NOT_LEASED);
    queue.settle_first(Action::Ack, 1);
    assert_eq!(Vec::from_iter(queue.subscription().ready()), [(KEY, PARTITION)]);
    assert_eq!(queue.lease(1, Some(KEY), Source::BlockedKey), 1);
    assert_eq!(queue.subscription().blocked()[&(KEY, PARTITION)].count, 1);
    assert_eq!(queue.subscription().positions()[&PARTITION], Offset(1));
}

#[test]
fn a_choice_that_is_outdated_or_guessed_wrongly_leases_nothing() {
    let mut queue = Queue::new();
    let outdated = queue.choice(1, None, Source::Cursor);
    queue.lease_first(Source::Cursor);
    let guess = Choice {
        after: Some(LatestBatch { partition: PARTITION.0, first_offset: 1, hash: 0 }),
        ..queue.choice(1, None, Source::Cursor)
    };
    for choice in [outdated, guess] {
        assert_eq!(queue.apply(Vec::new(), Some(choice)).attempts, None);
    }
    assert_eq!(queue.subscription().cursor_in(PARTITION).next, Offset(1));
}

fn put() -> Kind {
    Kind::Put(SubscriptionSettings::default())
}

#[test]
fn no_subscription_is_created_past_the_limit_until_one_is_deleted() {
    let mut queue = Queue::new();
    let subscriptions = &mut queue.log.state.subscriptions;
    for id in 2..=MAX_SUBSCRIPTIONS.get() as u32 {
        let filler = stored::Subscription { id, name: id.to_string(), ..Default::default() };
        subscriptions.insert(Subscription::from_stored(filler));
        subscriptions.last_id = id;
    }
    assert_eq!(queue.change("one more", put()), Applied::Refused(Refusal::TooManySubscriptions));
    queue.change("s", Kind::Delete(true));
    assert_eq!(queue.change("s", put()), Applied::Done);
}

#[test]
fn only_a_put_creates_a_deleted_subscription_again() {
    let mut queue = Queue::new();
    queue.change("s", Kind::Delete(true));
    let ensure = Kind::Ensure(SubscriptionSettings::default());
    assert_eq!(queue.change("s", ensure), Applied::Refused(Refusal::NoSuchSubscription));
    assert_eq!(queue.change("s", put()), Applied::Done);
}

fn with_a_first_lease_at(version: Version) -> Queue {
    let mut queue = Queue::new();
    queue.log.control(raise_to(version));
    assert_eq!(queue.lease_first(Source::Cursor), 1);
    queue
}

#[test]
fn a_released_lease_cannot_be_used_again() {
    for version in [Version::SECOND, Version::THIRD] {
        let mut queue = with_a_first_lease_at(version);
        for lease in 1..=2 {
            assert!(queue.settle_first(Action::Release, lease));
            assert!(!queue.settle_first(Action::Release, lease));
            assert_eq!(queue.lease_first(Source::Unsettled), lease + 1);
            assert!(!queue.settle_first(Action::Release, lease));
        }
    }
}

#[test]
fn a_released_lease_is_no_attempt_from_version_3_on() {
    for (version, attempts) in [(Version::SECOND, 3), (Version::THIRD, 1)] {
        let mut queue = with_a_first_lease_at(version);
        for lease in 1..=2 {
            queue.settle_first(Action::Release, lease);
            queue.lease_first(Source::Unsettled);
        }
        assert_eq!(queue.subscription().attempt_of(&lease_of_first(3)), attempts);
        assert!(queue.settle_first(Action::Retry, 3));
        assert_eq!(queue.subscription().next_exhaustion_ms().is_some(), attempts >= 2);
    }
}
