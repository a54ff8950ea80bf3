//! The example in this module's opening comment.

use raftlog_state::entry::command::{control_body, lease_batch_body};
use raftlog_state::stored::control::Kind;
use raftlog_state::stored::{
    Action, LeaseBatch, Settlement, SubscriptionChange, SubscriptionSettings, TopicSettings,
    subscription_change,
};

use super::*;
use crate::test_store::{TestStore, append, create_topic, upgrade};

const SUBSCRIPTION: u32 = 1;
const PARTITION: u32 = 0;
const EPOCH: u64 = 7;
const BACKOFF_MS: u32 = 50;

fn input_for(max_records: &[usize]) -> AssignmentInput {
    let limits = |&max_records| LeaseLimits {
        max_records,
        lease_ms: 0,
        is_concurrent: false,
        request_id: 0,
    };
    AssignmentInput {
        subscription: SUBSCRIPTION,
        workers: max_records.iter().map(limits).collect(),
        max_bytes: usize::MAX,
        rotation: 0,
        draft: None,
    }
}

fn settle(offset: u64, action: Action) -> Settlement {
    let attempt = 1;
    let lease = RecordId::new(PARTITION, offset).lease(SUBSCRIPTION, EPOCH, attempt);
    Settlement { lease: Some(lease), action: action.into(), ..Settlement::default() }
}

struct Example {
    log: TestStore,
    lookahead: Lookahead,
}

impl Example {
    async fn new() -> Self {
        let settings = SubscriptionSettings {
            ordered_by_key: true,
            lease_ms: 3_600_000,
            max_attempts: 3,
            backoff_ms: vec![BACKOFF_MS],
            ..SubscriptionSettings::default()
        };
        let subscribe = SubscriptionChange {
            topic: "jobs".into(),
            name: "workers".into(),
            epoch: EPOCH,
            kind: Some(subscription_change::Kind::Put(settings)),
            ..SubscriptionChange::default()
        };
        let mut log = TestStore::beginning_at(LogIndex(0)).await;
        log.commit([upgrade(), create_topic("jobs", TopicSettings::default())]);
        log.commit([control_body(Kind::ChangeSubscription(subscribe))]);
        let value_bytes = 10;
        log.commit(
            ["a", "b", "a", "b", "c", "a", "d", "e"].map(|key| append("jobs", key, value_bytes)),
        );
        Self { log, lookahead: Lookahead::default() }
    }

    /// Offset 1 has been acknowledged, 4 is leased, and the retry of 0 is due.
    async fn with_a_due_retry() -> Self {
        let mut example = Self::new().await;
        example.lease(&[3]);
        example.commit(vec![settle(1, Action::Ack), settle(0, Action::Retry)], None);
        example.log.commit([control_body(Kind::Tick(2 * u64::from(BACKOFF_MS)))]);
        example
    }

    /// Commits a choice for workers that ask for so many records. Returns each worker and offset.
    fn lease(&mut self, max_records: &[usize]) -> Vec<(usize, u64)> {
        let input = input_for(max_records);
        let chosen = choose(&self.log.store, &input, &mut self.lookahead).ok().unwrap();
        self.commit(Vec::new(), chosen.choice);
        chosen.assigned.iter().map(|assigned| (assigned.worker, assigned.id.offset.0)).collect()
    }

    fn commit(&mut self, settlements: Vec<Settlement>, choice: Option<Choice>) {
        let clock_ms = self.log.store.state().retention.clock_ms();
        let batch = LeaseBatch { subscription: SUBSCRIPTION, clock_ms, settlements, choice };
        self.log.commit([lease_batch_body(&batch)]);
    }

    /// The first and the last offset of each blocked key, in order.
    fn blocked(&self) -> Vec<(u64, u64)> {
        let state = self.log.store.state();
        let blocked = state.subscriptions.get(SUBSCRIPTION).unwrap().blocked().values();
        let mut ranges = Vec::from_iter(blocked.map(|blocked| (blocked.from.0, blocked.last.0)));
        ranges.sort_unstable();
        ranges
    }
}

#[tokio::test]
async fn a_cursor_passes_the_records_whose_keys_are_taken() {
    let mut example = Example::new().await;
    assert_eq!(example.lease(&[3]), [(0, 0), (0, 1), (0, 4)]);
    assert_eq!(example.blocked(), [(2, 2), (3, 3)]);
}

#[tokio::test]
async fn due_records_go_before_those_of_free_keys_and_new_ones_go_last() {
    let mut example = Example::with_a_due_retry().await;
    assert_eq!(example.lease(&[2, 2]), [(0, 0), (0, 3), (1, 6), (1, 7)]);
}

#[tokio::test]
async fn a_new_leader_makes_the_same_choice_from_the_log() {
    let mut example = Example::with_a_due_retry().await;
    example.lookahead = Lookahead::default();
    assert_eq!(example.lease(&[2, 2]), [(0, 0), (0, 3), (1, 6), (1, 7)]);
}

#[tokio::test]
async fn the_waiting_records_of_a_key_share_one_range() {
    let mut example = Example::with_a_due_retry().await;
    example.lease(&[2, 2]);
    assert_eq!(example.blocked(), [(2, 5)]);
}

#[tokio::test]
async fn a_batch_that_was_chosen_from_and_never_stored_leaves_no_trace() {
    let mut example = Example::new().await;
    example.lease(&[10]);
    let of_key = |key| append("jobs", key, 10);
    let ahead = choose_ahead(&example.log.store, &input_for(&[10]), &of_key("a")).ok().unwrap();
    assert_eq!(ahead.choice.unwrap().passed[0].first, 8);

    example.log.commit(["f", "a"].map(of_key));
    assert_eq!(example.lease(&[10]), [(0, 8)]);
    for (settled, next) in [(0, 2), (2, 5), (5, 9)] {
        example.commit(vec![settle(settled, Action::Ack)], None);
        assert_eq!(example.lease(&[10]), [(0, next)]);
    }
}
