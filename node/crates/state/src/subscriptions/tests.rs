use super::*;
use crate::entry::command::Command;
use crate::outcome::LeaseBatchOutcome;
use crate::stored::grant::Source;
use crate::stored::{Action, Choice, Grant, LeaseBatch, Settlement, control};
use crate::upgrade::raise_to;
use crate::version::Version;

const ID: u32 = 1;
const EPOCH: u64 = 7;
const LEASE_MS: u32 = 100;

/// One subscription that allows two attempts. Its state goes through a checkpoint before each entry.
struct Log {
    state: ShardState,
    entries: u64,
    clock_ms: u64,
}

impl Log {
    fn new() -> Self {
        let mut log = Self { state: ShardState::default(), entries: 0, clock_ms: 0 };
        log.apply(Command::Control(control::Kind::RaiseVersion(2)));
        let settings = SubscriptionSettings {
            lease_ms: LEASE_MS,
            max_attempts: 2,
            backoff_ms: vec![50],
            ..Default::default()
        };
        log.change("s", Kind::Put(settings));
        log
    }

    fn apply(&mut self, command: Command<'_>) -> Applied {
        let mut reloaded = ShardState::from_stored(self.state.to_stored());
        self.entries += 1;
        let applied = self.state.apply(LogIndex(self.entries), &command).unwrap();
        assert_eq!(reloaded.apply(LogIndex(self.entries), &command).unwrap(), applied);
        assert_eq!(reloaded.to_stored(), self.state.to_stored());
        applied
    }

    fn change(&mut self, name: &str, kind: Kind) -> Applied {
        let change = SubscriptionChange {
            topic: "t".into(),
            name: name.into(),
            epoch: EPOCH,
            kind: Some(kind),
            ..Default::default()
        };
        self.apply(Command::Control(control::Kind::ChangeSubscription(change)))
    }

    fn subscription(&self) -> &Subscription {
        self.state.subscriptions.get(ID).unwrap()
    }

    fn lease_batch(
        &mut self,
        settlements: Vec<Settlement>,
        choice: Option<Choice>,
    ) -> Arc<LeaseBatchOutcome> {
        match self.apply(Command::LeaseBatch(LeaseBatch {
            subscription: ID,
            clock_ms: self.clock_ms,
            settlements,
            choice,
        })) {
            Applied::LeaseBatch(outcome) => outcome,
            other => panic!("{other:?}"),
        }
    }

    fn choice(&self, offset: u64, key: Option<u64>, source: Source) -> Choice {
        let grant =
            Grant { offset, key, lease_ms: LEASE_MS, source: source.into(), ..Grant::default() };
        let cursors = vec![stored::RecordId { partition: 0, offset: offset + 1 }];
        Choice {
            revision: self.subscription().revision,
            grants: vec![grant],
            cursors,
            ..Choice::default()
        }
    }

    /// Returns the attempt, or 0 if the record was not leased.
    fn lease(&mut self, offset: u64, key: Option<u64>, source: Source) -> u32 {
        self.lease_batch(Vec::new(), Some(self.choice(offset, key, source)))
            .attempts
            .as_ref()
            .unwrap()[0]
    }

    fn settle(&mut self, offset: u64, attempt: u32, action: Action) -> bool {
        let lease = Some(RecordId::new(0, offset).lease(ID, EPOCH, attempt));
        self.lease_batch(
            vec![Settlement { lease, action: action.into(), ..Settlement::default() }],
            None,
        )
        .settled[0]
    }
}

#[test]
fn a_record_is_not_leased_again_before_its_lease_or_its_pause_has_ended() {
    let mut log = Log::new();
    assert_eq!(log.lease(0, None, Source::Cursor), 1);
    assert_eq!(log.lease(0, None, Source::Cursor), 0);
    log.clock_ms = 100;
    assert_eq!(log.lease(0, None, Source::Unsettled), 0);
    assert!(log.settle(0, 1, Action::Retry));
    log.clock_ms = 150;
    assert_eq!(log.lease(0, None, Source::Unsettled), 0);
    log.clock_ms = 151;
    assert_eq!(log.lease(0, None, Source::Unsettled), 2);
}

#[test]
fn a_late_acknowledgement_counts_unless_a_newer_lease_is_live() {
    let mut log = Log::new();
    log.lease(0, None, Source::Cursor);
    log.clock_ms = 200;
    log.lease(0, None, Source::Unsettled);
    for action in [Action::Ack, Action::Retry, Action::Extend, Action::Reject] {
        assert!(!log.settle(0, 1, action));
    }
    log.clock_ms = 400;
    assert_eq!(log.subscription().exhausted(400).count(), 1);
    assert!(log.settle(0, 1, Action::Ack) && log.settle(0, 2, Action::Ack));
    assert_eq!(
        (log.subscription().counts.acknowledged, log.state.subscriptions.has_unsettled()),
        (1, false)
    );
}

#[test]
fn a_grant_for_a_taken_key_makes_its_record_wait() {
    let mut log = Log::new();
    assert_eq!([0, 1, 2].map(|offset| log.lease(offset, Some(9), Source::Cursor)), [1, 0, 0]);
    assert_eq!(log.lease(1, Some(9), Source::BlockedKey), 0);
    log.settle(0, 1, Action::Ack);
    assert_eq!(Vec::from_iter(log.subscription().ready()), [(9, PartitionId(0))]);
    assert_eq!(log.lease(1, Some(9), Source::BlockedKey), 1);
    assert_eq!(
        (
            log.subscription().blocked()[&(9, PartitionId(0))].count,
            log.subscription().positions()[&PartitionId(0)]
        ),
        (1, Offset(1))
    );
}

#[test]
fn a_choice_that_is_outdated_or_guessed_wrongly_leases_nothing() {
    let mut log = Log::new();
    let outdated = log.choice(1, None, Source::Cursor);
    log.lease(0, None, Source::Cursor);
    let guess = Choice {
        after: Some(LatestBatch::new(PartitionId(0), Offset(1), b"")),
        ..log.choice(1, None, Source::Cursor)
    };
    for choice in [outdated, guess] {
        assert_eq!(log.lease_batch(Vec::new(), Some(choice)).attempts, None);
    }
    assert_eq!(log.subscription().cursor_in(PartitionId(0)).next, Offset(1));
}

#[test]
fn none_is_created_past_the_limit_and_only_a_put_revives_one() {
    let mut log = Log::new();
    for id in 2..=MAX_SUBSCRIPTIONS.get() as u32 {
        let filler = stored::Subscription { id, name: id.to_string(), ..Default::default() };
        log.state.subscriptions.insert(Subscription::from_stored(filler));
        log.state.subscriptions.last_id = id;
    }
    let put = || Kind::Put(SubscriptionSettings::default());
    assert_eq!(log.change("one more", put()), Applied::Refused(Refusal::TooManySubscriptions));
    log.change("s", Kind::Delete(true));
    assert_eq!(
        log.change("s", Kind::Ensure(Default::default())),
        Applied::Refused(Refusal::NoSuchSubscription)
    );
    assert_eq!(log.change("s", put()), Applied::Done);
}

#[test]
fn a_released_lease_is_no_attempt_from_version_3_on_and_cannot_be_used_again() {
    for (version, attempts) in [(Version::SECOND, 3), (Version::THIRD, 1)] {
        let mut log = Log::new();
        log.apply(Command::Control(raise_to(version)));
        assert_eq!(log.lease(0, None, Source::Cursor), 1);
        for lease in 1..=2 {
            assert!(log.settle(0, lease, Action::Release));
            assert!(!log.settle(0, lease, Action::Release));
            assert_eq!(log.lease(0, None, Source::Unsettled), lease + 1);
            assert!(!log.settle(0, lease, Action::Release));
        }
        let latest = RecordId::new(0, 0).lease(ID, EPOCH, 3);
        assert_eq!(log.subscription().attempt_of(&latest), attempts);
        assert!(log.settle(0, 3, Action::Retry));
        assert_eq!(log.subscription().next_exhaustion_ms().is_some(), attempts >= 2);
    }
}
