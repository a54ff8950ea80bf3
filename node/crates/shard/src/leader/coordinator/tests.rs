use std::time::Duration;

use bytes::Bytes;
use raftlog_runtime::env::Instant;
use raftlog_state::stored::{Generation, GroupMember, GroupProtocol};

use super::group::{Capacity, Group};
use super::members::Wait;
use crate::peer_api::group_request::Join;
use crate::peer_api::{GroupPhase, GroupRefusal, MemberIdentity};

const CAPACITY: Capacity = Capacity { for_newcomers: 10_000, for_members: 20_000 };

const NO_GENERATION: i32 = -1;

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

/// A join with these protocols, each with a subscription of so many bytes.
fn join_with(protocols: &[&str], subscription_bytes: usize) -> Join {
    let metadata = Bytes::from(vec![0; subscription_bytes]);
    let protocol =
        |name: &&str| GroupProtocol { name: name.to_string(), metadata: metadata.clone() };
    let member = GroupMember {
        session_timeout_ms: 10_000,
        rebalance_timeout_ms: 60_000,
        protocols: protocols.iter().map(protocol).collect(),
        ..GroupMember::default()
    };
    Join { member: Some(member), protocol_type: "consumer".into(), can_retry_with_id: false }
}

fn offering(protocols: &[&str]) -> Join {
    let subscription_bytes = 0;
    join_with(protocols, subscription_bytes)
}

fn usual_join() -> Join {
    offering(&["range"])
}

fn join_of_bytes(subscription_bytes: usize) -> Join {
    join_with(&["range"], subscription_bytes)
}

/// The refusal in an answer that has come.
fn refusal_in(mut wait: Wait) -> GroupRefusal {
    wait.try_recv().unwrap().refusal()
}

/// The generation in an answer that has come.
fn generation_in(mut wait: Wait) -> Generation {
    wait.try_recv().unwrap().generation.unwrap()
}

impl Scenario {
    /// At generation 1. Each member's assignment is its id.
    fn stable(ids: &[&str]) -> Self {
        let now = Instant::now();
        let mut scenario = Self { group: Group::new(Generation::default(), now), now };
        let _waits = Vec::from_iter(ids.iter().map(|id| scenario.arrive(id, usual_join())));
        scenario.pass(1);
        let assignments = ids.iter().map(|id| (id.to_string(), Bytes::from(id.to_string())));
        let leader = identity(ids[0], 1);
        scenario.group.sync(&leader, assignments.collect(), CAPACITY, scenario.now).unwrap();
        scenario
    }

    /// A member that has no id yet joins, and gets `id`.
    fn arrive(&mut self, id: &str, join: Join) -> Wait {
        let newcomer = MemberIdentity { member_id: String::new(), ..identity(id, NO_GENERATION) };
        self.group.join(&newcomer, join, id.to_owned(), CAPACITY, self.now)
    }

    fn rejoin(&mut self, id: &str, join: Join) -> Wait {
        self.group.join(&identity(id, NO_GENERATION), join, id.to_owned(), CAPACITY, self.now)
    }

    /// The leader, "a", gives each member so many bytes.
    fn assign(&mut self, generation: i32, bytes: usize) -> Result<(), GroupRefusal> {
        let assignments = self.members().into_iter().map(|id| (id, vec![0; bytes].into()));
        let leader = identity("a", generation);
        self.group.sync(&leader, assignments.collect(), CAPACITY, self.now).map(drop)
    }

    fn commit(&mut self, id: &str, generation: i32) -> Result<(), GroupRefusal> {
        self.group.check_commit(&identity(id, generation), self.now)
    }

    /// The member only sends heartbeats, for as long as a rebalance may take. Returns their answers.
    fn only_beat(&mut self, id: &str, generation: i32) -> [Result<(), GroupRefusal>; 12] {
        std::array::from_fn(|_| {
            let answer = self.heartbeat(id, generation);
            self.pass(5);
            answer
        })
    }

    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.group.tick(self.now);
    }

    fn heartbeat(&mut self, id: &str, generation: i32) -> Result<(), GroupRefusal> {
        self.group.heartbeat(&identity(id, generation), self.now)
    }

    fn members(&self) -> Vec<String> {
        let members = self.group.describe().generation.unwrap().members;
        members.into_iter().map(|member| member.id).collect()
    }
}

/// "b" has come to the group of "a", and waits for "a" to join again.
fn rebalancing() -> (Scenario, Wait) {
    let mut scenario = Scenario::stable(&["a"]);
    let newcomer = scenario.arrive("b", offering(&["sticky", "range"]));
    (scenario, newcomer)
}

#[test]
fn a_rebalance_waits_for_every_member() {
    let (mut scenario, mut newcomer) = rebalancing();
    assert!(newcomer.try_recv().is_err());
    assert_eq!(scenario.heartbeat("a", 1), Err(GroupRefusal::Rebalancing));
    scenario.rejoin("a", usual_join());
    assert_eq!(generation_in(newcomer).number, 2);
}

#[test]
fn a_rebalance_elects_a_protocol_that_all_members_have() {
    let (mut scenario, _newcomer) = rebalancing();
    let to_leader = generation_in(scenario.rejoin("a", usual_join()));
    assert_eq!(to_leader.number, 2);
    assert_eq!(to_leader.protocol, "range");
}

#[test]
fn only_the_leader_is_shown_the_members() {
    let (mut scenario, newcomer) = rebalancing();
    assert_eq!(generation_in(scenario.rejoin("a", usual_join())).members.len(), 2);
    assert_eq!(generation_in(newcomer).members, []);
}

#[test]
fn a_member_may_commit_until_the_next_generation_begins() {
    let (mut scenario, _newcomer) = rebalancing();
    assert_eq!(scenario.commit("a", 1), Ok(()));
    scenario.rejoin("a", usual_join());
    assert_eq!(scenario.commit("a", 1), Err(GroupRefusal::WrongGeneration));
}

fn after_b_has_fallen_silent() -> Scenario {
    let mut scenario = Scenario::stable(&["a", "b"]);
    scenario.pass(6);
    scenario.heartbeat("a", 1).unwrap();
    scenario.pass(6);
    scenario
}

#[test]
fn a_silent_member_is_dropped() {
    assert_eq!(after_b_has_fallen_silent().members(), ["a"]);
}

#[test]
fn only_its_members_may_commit_for_a_group_that_has_any() {
    let mut scenario = after_b_has_fallen_silent();
    assert_eq!(scenario.commit("b", 1), Err(GroupRefusal::UnknownMember));
    assert_eq!(scenario.commit("", NO_GENERATION), Err(GroupRefusal::UnknownMember));
}

#[test]
fn a_member_that_never_joins_holds_the_others_up_only_until_the_deadline() {
    let (mut scenario, newcomer) = rebalancing();
    let _answers = scenario.only_beat("a", 1);
    assert_eq!(generation_in(newcomer).leader, "b");
}

#[test]
fn a_leader_that_never_assigns_is_dropped_at_the_deadline() {
    let (mut scenario, _newcomer) = rebalancing();
    let _answers = scenario.only_beat("a", 1);
    assert_eq!(scenario.only_beat("b", 2), [Ok(()); 12]);
    assert_eq!(scenario.group.describe().phase(), GroupPhase::Empty);
    assert_eq!(scenario.group.unsaved.unwrap().members, []);
}

#[test]
fn a_restarted_static_member_gets_its_partitions_with_no_rebalance() {
    let mut scenario = Scenario::stable(&["s1", "b"]);
    let joined = generation_in(scenario.arrive("s2", usual_join()));
    assert_eq!(joined.number, 1);
    assert_eq!(joined.leader, "s1");
    let synced = scenario.group.sync(&identity("s2", 1), [].into(), CAPACITY, scenario.now);
    assert_eq!(synced.unwrap().try_recv().unwrap().assignment, "s1");
    assert_eq!(scenario.heartbeat("b", 1), Ok(()));
}

#[test]
fn a_restarted_static_member_fences_its_former_id() {
    let mut scenario = Scenario::stable(&["s1", "b"]);
    scenario.arrive("s2", usual_join());
    assert_eq!(scenario.heartbeat("s1", 1), Err(GroupRefusal::Fenced));
}

#[test]
fn a_new_coordinator_goes_on_from_the_stored_generation() {
    let Scenario { group, now } = Scenario::stable(&["a", "b"]);
    let mut scenario = Scenario { group: Group::new(group.unsaved.unwrap(), now), now };
    assert_eq!(scenario.heartbeat("b", 1), Ok(()));
    assert_eq!(scenario.commit("a", 1), Ok(()));
}

#[test]
fn a_member_with_no_protocol_in_common_is_refused_without_a_rebalance() {
    let mut scenario = Scenario::stable(&["a"]);
    let refused = scenario.arrive("b", offering(&["sticky"]));
    assert_eq!(refusal_in(refused), GroupRefusal::NoCommonProtocol);
    assert_eq!(scenario.heartbeat("a", 1), Ok(()));
}

/// "b" has taken most of the room for newcomers. Returns the answer to "c", which came next.
fn full_group() -> (Scenario, Wait) {
    let mut scenario = Scenario::stable(&["a"]);
    scenario.arrive("b", join_of_bytes(9000));
    let latecomer = scenario.arrive("c", join_of_bytes(9000));
    (scenario, latecomer)
}

#[test]
fn a_full_group_refuses_a_newcomer() {
    let (_, latecomer) = full_group();
    assert_eq!(refusal_in(latecomer), GroupRefusal::Full);
}

#[test]
fn a_full_group_lets_its_members_grow() {
    let (mut scenario, _) = full_group();
    assert_eq!(refusal_in(scenario.rejoin("a", join_of_bytes(4000))), GroupRefusal::None);
    assert_eq!(scenario.assign(2, 2000), Ok(()));
    assert_eq!(scenario.members(), ["a", "b"]);
}

#[test]
fn a_member_that_outgrows_the_group_is_put_out_without_holding_the_others_up() {
    let mut scenario = Scenario::stable(&["a", "b"]);
    assert_eq!(refusal_in(scenario.rejoin("b", join_of_bytes(30_000))), GroupRefusal::Full);
    assert_eq!(refusal_in(scenario.rejoin("a", usual_join())), GroupRefusal::None);
    assert_eq!(scenario.assign(2, 10), Ok(()));
}

#[test]
fn assignments_that_do_not_fit_cost_only_the_newest_members_their_places() {
    let mut scenario = Scenario::stable(&["a", "b"]);
    let _newcomer = scenario.arrive("c", usual_join());
    let _waits = ["a", "b"].map(|id| scenario.rejoin(id, usual_join()));
    assert_eq!(scenario.assign(2, 8000), Err(GroupRefusal::Rebalancing));
    assert_eq!(refusal_in(scenario.arrive("c", usual_join())), GroupRefusal::Full);
    let _waits = ["a", "b"].map(|id| scenario.rejoin(id, usual_join()));
    assert_eq!(scenario.assign(3, 8000), Ok(()));
    assert_eq!(scenario.members(), ["a", "b"]);
}

#[test]
fn a_rebalance_waits_for_as_long_as_a_member_has_asked() {
    let Scenario { group, now } = Scenario::stable(&["a"]);
    let mut generation = group.unsaved.unwrap();
    generation.members[0].rebalance_timeout_ms = 2 * 3600 * 1000;
    let mut scenario = Scenario { group: Group::new(generation, now), now };
    let mut newcomer = scenario.arrive("b", usual_join());
    for _ in 0..3600 / 5 {
        assert_eq!(scenario.heartbeat("a", 1), Err(GroupRefusal::Rebalancing));
        scenario.pass(5);
    }
    assert!(newcomer.try_recv().is_err());
}
