use std::time::Duration;

use bytes::Bytes;

use super::group::{Group, Wait};
use crate::env::Instant;
use crate::types::pb::peer::group_request::Join;
use crate::types::pb::peer::{Claim, GroupPhase, GroupRefusal};
use crate::types::pb::stored::{Generation, GroupMember, GroupProtocol};

const ROOM: usize = 1 << 20;

/// A group and its clock. Sessions last 10 s, and a rebalance 60 s.
struct Room {
    group: Group,
    now: Instant,
}

fn claim(id: &str, generation: i32) -> Claim {
    // An id such as "s1" is of the static member "s".
    let instance_id = id.strip_suffix(char::is_numeric).map(str::to_owned);
    Claim { member_id: id.to_owned(), instance_id, generation }
}

impl Room {
    /// At generation 1. Each member's assignment is its id.
    fn stable(ids: &[&str]) -> Self {
        let now = Instant::now();
        let mut room = Self { group: Group::new(Generation::default(), now), now };
        let _waits = Vec::from_iter(ids.iter().map(|id| room.join(id, true, &["range"])));
        room.pass(1);
        let assignments = ids.iter().map(|id| (id.to_string(), Bytes::from(id.to_string())));
        room.group.sync(&claim(ids[0], 1), assignments.collect(), ROOM, room.now).unwrap();
        room
    }

    fn join(&mut self, id: &str, is_new: bool, protocols: &[&str]) -> Wait {
        let protocol =
            |name: &&str| GroupProtocol { name: name.to_string(), metadata: Bytes::new() };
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
        let mut claim = claim(id, -1);
        claim.member_id.retain(|_| !is_new);
        self.group.join(&claim, join, id.to_owned(), ROOM, self.now)
    }

    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.group.tick(self.now);
    }

    fn heartbeat(&mut self, id: &str, generation: i32) -> Result<(), GroupRefusal> {
        self.group.heartbeat(&claim(id, generation), self.now)
    }

    fn members(&self) -> Vec<String> {
        self.group.describe().generation.unwrap().members.into_iter().map(|it| it.id).collect()
    }
}

#[test]
fn a_round_waits_for_every_member_and_shows_them_only_to_the_leader() {
    let mut room = Room::stable(&["a"]);
    let mut newcomer = room.join("b", true, &["sticky", "range"]);
    assert!(newcomer.try_recv().is_err());
    assert_eq!(room.heartbeat("a", 1), Err(GroupRefusal::Rebalancing));
    assert_eq!(room.group.check_commit(&claim("a", 1), room.now), Ok(()));

    let to_leader = room.join("a", false, &["range"]).try_recv().unwrap().generation.unwrap();
    assert_eq!((to_leader.number, &*to_leader.protocol, to_leader.members.len()), (2, "range", 2));
    assert_eq!(newcomer.try_recv().unwrap().generation.unwrap().members, []);
    assert_eq!(
        room.group.check_commit(&claim("a", 1), room.now),
        Err(GroupRefusal::WrongGeneration)
    );
}

#[test]
fn a_silent_member_is_dropped_and_can_no_longer_commit() {
    let mut room = Room::stable(&["a", "b"]);
    room.pass(6);
    room.heartbeat("a", 1).unwrap();
    room.pass(6);
    assert_eq!(room.members(), ["a"]);
    assert_eq!(room.group.check_commit(&claim("b", 1), room.now), Err(GroupRefusal::UnknownMember));
    assert_eq!(room.group.check_commit(&claim("", -1), room.now), Err(GroupRefusal::UnknownMember));
}

#[test]
fn a_member_that_beats_but_never_joins_or_assigns_holds_the_others_up_only_until_the_deadline() {
    let mut room = Room::stable(&["a"]);
    let mut waiting = room.join("b", true, &["range"]);
    for _ in 0..12 {
        room.heartbeat("a", 1).ok();
        room.pass(5);
    }
    assert_eq!(waiting.try_recv().unwrap().generation.unwrap().leader, "b");
    for _ in 0..12 {
        room.heartbeat("b", 2).unwrap();
        room.pass(5);
    }
    assert_eq!(room.group.describe().phase(), GroupPhase::Empty);
    assert_eq!(room.group.unsaved.unwrap().members, []);
}

#[test]
fn a_restarted_static_member_gets_its_partitions_with_no_rebalance_and_fences_its_former_self() {
    let mut room = Room::stable(&["s1", "b"]);
    let joined = room.join("s2", true, &["range"]).try_recv().unwrap().generation.unwrap();
    assert_eq!((joined.number, &*joined.leader), (1, "s1"));
    let mut synced = room.group.sync(&claim("s2", 1), [].into(), ROOM, room.now).unwrap();
    assert_eq!(synced.try_recv().unwrap().assignment, "s1");
    assert_eq!(
        (room.heartbeat("b", 1), room.heartbeat("s1", 1)),
        (Ok(()), Err(GroupRefusal::Fenced))
    );
}

#[test]
fn a_new_coordinator_goes_on_from_the_stored_generation() {
    let Room { group, now } = Room::stable(&["a", "b"]);
    let mut room = Room { group: Group::new(group.unsaved.unwrap(), now), now };
    assert_eq!(room.heartbeat("b", 1), Ok(()));
    assert_eq!(room.group.check_commit(&claim("a", 1), now), Ok(()));
}

#[test]
fn a_member_with_no_protocol_in_common_is_refused_and_disturbs_nobody() {
    let mut room = Room::stable(&["a"]);
    let refusal = room.join("b", true, &["sticky"]).try_recv().unwrap().refusal();
    assert_eq!((refusal, room.heartbeat("a", 1)), (GroupRefusal::NoCommonProtocol, Ok(())));
}
