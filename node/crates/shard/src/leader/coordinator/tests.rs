use std::time::Duration;

use bytes::Bytes;
use raftlog_runtime::env::Instant;
use raftlog_state::stored::{Generation, GroupMember, GroupProtocol};

use super::group::{Capacity, Group};
use super::members::Wait;
use crate::peer_api::group_request::Join;
use crate::peer_api::{GroupPhase, GroupRefusal, MemberIdentity};

const CAPACITY: Capacity = Capacity { for_newcomers: 10_000, for_members: 20_000 };

/// A group and its clock. Sessions last 10 s, and a rebalance 60 s.
struct Scenario {
    group: Group,
    now: Instant,
}

fn identity(id: &str, generation: i32) -> MemberIdentity {
    // An id such as "s1" is of the static member "s".
    let instance_id = id.strip_suffix(char::is_numeric).map(str::to_owned);
    MemberIdentity { member_id: id.to_owned(), instance_id, generation }
}

impl Scenario {
    /// At generation 1. Each member's assignment is its id.
    fn stable(ids: &[&str]) -> Self {
        let now = Instant::now();
        let mut scenario = Self { group: Group::new(Generation::default(), now), now };
        let _waits = Vec::from_iter(ids.iter().map(|id| scenario.join(id, true, &["range"])));
        scenario.pass(1);
        let assignments = ids.iter().map(|id| (id.to_string(), Bytes::from(id.to_string())));
        scenario
            .group
            .sync(&identity(ids[0], 1), assignments.collect(), CAPACITY, scenario.now)
            .unwrap();
        scenario
    }

    fn join(&mut self, id: &str, is_new: bool, protocols: &[&str]) -> Wait {
        self.join_with(id, is_new, protocols, 0)
    }

    fn join_with(
        &mut self,
        id: &str,
        is_new: bool,
        protocols: &[&str],
        subscription_bytes: usize,
    ) -> Wait {
        let metadata = Bytes::from(vec![0; subscription_bytes]);
        let protocol =
            |name: &&str| GroupProtocol { name: name.to_string(), metadata: metadata.clone() };
        let member = GroupMember {
            session_timeout_ms: 10_000,
            rebalance_timeout_ms: 60_000,
            protocols: protocols.iter().map(protocol).collect(),
            ..GroupMember::default()
        };
        let join = Join {
            member: Some(member),
            protocol_type: "consumer".into(),
            can_retry_with_id: false,
        };
        let mut identity = identity(id, -1);
        identity.member_id.retain(|_| !is_new);
        self.group.join(&identity, join, id.to_owned(), CAPACITY, self.now)
    }

    /// The leader, "a", gives each member so many bytes.
    fn assign(&mut self, generation: i32, bytes: usize) -> Result<(), GroupRefusal> {
        let assignments = self.members().into_iter().map(|id| (id, vec![0; bytes].into()));
        self.group
            .sync(&identity("a", generation), assignments.collect(), CAPACITY, self.now)
            .map(drop)
    }

    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.group.tick(self.now);
    }

    fn heartbeat(&mut self, id: &str, generation: i32) -> Result<(), GroupRefusal> {
        self.group.heartbeat(&identity(id, generation), self.now)
    }

    fn members(&self) -> Vec<String> {
        self.group.describe().generation.unwrap().members.into_iter().map(|it| it.id).collect()
    }
}

#[test]
fn a_round_waits_for_every_member_and_shows_them_only_to_the_leader() {
    let mut scenario = Scenario::stable(&["a"]);
    let mut newcomer = scenario.join("b", true, &["sticky", "range"]);
    assert!(newcomer.try_recv().is_err());
    assert_eq!(scenario.heartbeat("a", 1), Err(GroupRefusal::Rebalancing));
    assert_eq!(scenario.group.check_commit(&identity("a", 1), scenario.now), Ok(()));

    let to_leader = scenario.join("a", false, &["range"]).try_recv().unwrap().generation.unwrap();
    assert_eq!((to_leader.number, &*to_leader.protocol, to_leader.members.len()), (2, "range", 2));
    assert_eq!(newcomer.try_recv().unwrap().generation.unwrap().members, []);
    assert_eq!(
        scenario.group.check_commit(&identity("a", 1), scenario.now),
        Err(GroupRefusal::WrongGeneration)
    );
}

#[test]
fn a_silent_member_is_dropped_and_can_no_longer_commit() {
    let mut scenario = Scenario::stable(&["a", "b"]);
    scenario.pass(6);
    scenario.heartbeat("a", 1).unwrap();
    scenario.pass(6);
    assert_eq!(scenario.members(), ["a"]);
    assert_eq!(
        scenario.group.check_commit(&identity("b", 1), scenario.now),
        Err(GroupRefusal::UnknownMember)
    );
    assert_eq!(
        scenario.group.check_commit(&identity("", -1), scenario.now),
        Err(GroupRefusal::UnknownMember)
    );
}

#[test]
fn a_member_that_beats_but_never_joins_or_assigns_holds_the_others_up_only_until_the_deadline() {
    let mut scenario = Scenario::stable(&["a"]);
    let mut waiting = scenario.join("b", true, &["range"]);
    for _ in 0..12 {
        scenario.heartbeat("a", 1).ok();
        scenario.pass(5);
    }
    assert_eq!(waiting.try_recv().unwrap().generation.unwrap().leader, "b");
    for _ in 0..12 {
        scenario.heartbeat("b", 2).unwrap();
        scenario.pass(5);
    }
    assert_eq!(scenario.group.describe().phase(), GroupPhase::Empty);
    assert_eq!(scenario.group.unsaved.unwrap().members, []);
}

#[test]
fn a_restarted_static_member_gets_its_partitions_with_no_rebalance_and_fences_its_former_self() {
    let mut scenario = Scenario::stable(&["s1", "b"]);
    let joined = scenario.join("s2", true, &["range"]).try_recv().unwrap().generation.unwrap();
    assert_eq!((joined.number, &*joined.leader), (1, "s1"));
    let mut synced =
        scenario.group.sync(&identity("s2", 1), [].into(), CAPACITY, scenario.now).unwrap();
    assert_eq!(synced.try_recv().unwrap().assignment, "s1");
    assert_eq!(
        (scenario.heartbeat("b", 1), scenario.heartbeat("s1", 1)),
        (Ok(()), Err(GroupRefusal::Fenced))
    );
}

#[test]
fn a_new_coordinator_goes_on_from_the_stored_generation() {
    let Scenario { group, now } = Scenario::stable(&["a", "b"]);
    let mut scenario = Scenario { group: Group::new(group.unsaved.unwrap(), now), now };
    assert_eq!(scenario.heartbeat("b", 1), Ok(()));
    assert_eq!(scenario.group.check_commit(&identity("a", 1), now), Ok(()));
}

#[test]
fn a_member_with_no_protocol_in_common_is_refused_and_disturbs_nobody() {
    let mut scenario = Scenario::stable(&["a"]);
    let refusal = scenario.join("b", true, &["sticky"]).try_recv().unwrap().refusal();
    assert_eq!((refusal, scenario.heartbeat("a", 1)), (GroupRefusal::NoCommonProtocol, Ok(())));
}

#[test]
fn a_full_group_refuses_the_newcomer_and_lets_its_members_grow() {
    let mut scenario = Scenario::stable(&["a"]);
    let _admitted = scenario.join_with("b", true, &["range"], 9000);
    let mut refused = scenario.join_with("c", true, &["range"], 9000);
    assert_eq!(refused.try_recv().unwrap().refusal(), GroupRefusal::Full);
    let mut grown = scenario.join_with("a", false, &["range"], 4000);
    assert_eq!(grown.try_recv().unwrap().refusal(), GroupRefusal::None);
    assert_eq!(scenario.assign(2, 2000), Ok(()));
    assert_eq!(scenario.members(), ["a", "b"]);
}

#[test]
fn a_member_that_outgrows_the_group_leaves_and_holds_nobody_up() {
    let mut scenario = Scenario::stable(&["a", "b"]);
    let mut outgrown = scenario.join_with("b", false, &["range"], 30_000);
    assert_eq!(outgrown.try_recv().unwrap().refusal(), GroupRefusal::Full);
    assert_eq!(
        scenario.join("a", false, &["range"]).try_recv().unwrap().refusal(),
        GroupRefusal::None
    );
    assert_eq!(scenario.assign(2, 10), Ok(()));
}

#[test]
fn assignments_that_do_not_fit_cost_only_the_newest_members_their_places() {
    let mut scenario = Scenario::stable(&["a", "b"]);
    let _waits = [("c", true), ("a", false), ("b", false)]
        .map(|(id, is_new)| scenario.join(id, is_new, &["range"]));
    assert_eq!(scenario.assign(2, 8000), Err(GroupRefusal::Rebalancing));
    assert_eq!(
        scenario.join("c", true, &["range"]).try_recv().unwrap().refusal(),
        GroupRefusal::Full
    );
    let _waits = ["a", "b"].map(|id| scenario.join(id, false, &["range"]));
    assert_eq!(scenario.assign(3, 8000), Ok(()));
    assert_eq!(scenario.members(), ["a", "b"]);
}

#[test]
fn a_rebalance_waits_for_as_long_as_a_member_has_asked() {
    let Scenario { group, now } = Scenario::stable(&["a"]);
    let mut generation = group.unsaved.unwrap();
    generation.members[0].rebalance_timeout_ms = 2 * 3600 * 1000;
    let mut scenario = Scenario { group: Group::new(generation, now), now };
    let mut newcomer = scenario.join("b", true, &["range"]);
    for _ in 0..3600 / 5 {
        assert_eq!(scenario.heartbeat("a", 1), Err(GroupRefusal::Rebalancing));
        scenario.pass(5);
    }
    assert!(newcomer.try_recv().is_err());
}
