//! The rules of forwarding, with leaders whose answers are scripted.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use raftlog_shard::peers::{ForwardError, Peer, Peers};
use raftlog_shard::{LocalLeader, RemoteLeader};
use raftlog_state::stored::Member;
use tokio::sync::watch;
use tokio::time::sleep;

use super::forward::deliver;
use super::*;

const LEADER_WAIT: Duration = Duration::from_secs(5);
const SECOND: Duration = Duration::from_secs(1);
const FOR_EVER: Duration = Duration::from_secs(86_400);

/// Leaders with the node ids 0, 1 and so on, each of which leads until its sender sends.
struct Succession {
    peers: Vec<Peer>,
    changes: Vec<watch::Sender<LeaderState>>,
}

impl Succession {
    fn of(count: u64) -> Self {
        let peers = Peers::for_test();
        let peer = |node_id| peers.get(&Member { node_id, ..Member::default() });
        let changes = (0..count).map(|_| watch::Sender::default()).collect();
        Self { peers: (0..count).map(peer).collect(), changes }
    }

    fn routes(&self) -> VecDeque<RemoteLeader> {
        let route = |(peer, changes): (&Peer, &watch::Sender<_>)| RemoteLeader {
            peer: peer.clone(),
            changes: changes.subscribe(),
        };
        self.peers.iter().zip(&self.changes).map(route).collect()
    }

    fn depose_the_first(&self) {
        self.changes[0].send_replace(LeaderState::default());
    }
}

impl Routes for VecDeque<RemoteLeader> {
    async fn next(&mut self) -> Result<Route, Error> {
        self.pop_front().map(Route::Remote).ok_or(Error::NoLeader)
    }
}

type Answer = Result<&'static str, ForwardError>;

/// A request with a script of what each leader answers, and after how long. It notes who was asked.
struct Script<const MOVES_LEADERSHIP: bool = false> {
    answers: Mutex<VecDeque<(Duration, Answer)>>,
    asked: Mutex<Vec<u64>>,
}

impl<const MOVES: bool> Script<MOVES> {
    fn new(answers: impl IntoIterator<Item = (Duration, Answer)>) -> Self {
        Self { answers: Mutex::new(answers.into_iter().collect()), asked: Mutex::default() }
    }
}

impl<const MOVES: bool> LeaderRequest for &Script<MOVES> {
    type Response = &'static str;

    const MOVES_LEADERSHIP: bool = MOVES;

    async fn execute(self, _: LocalLeader) -> Result<&'static str, Error> {
        unreachable!("all the leaders are other nodes")
    }

    async fn forward(&self, leader: &Peer) -> Answer {
        self.asked.lock().push(leader.id);
        let (delay, answer) = self.answers.lock().pop_front().unwrap();
        sleep(delay).await;
        answer
    }
}

/// The outcome, and the leaders that were asked, if they answer at once.
async fn outcome_with<const N: usize>(
    answers: [Answer; N],
) -> (Result<&'static str, Error>, Vec<u64>) {
    let script: Script = Script::new(answers.map(|answer| (Duration::ZERO, answer)));
    let leaders = Succession::of(N as u64);
    let outcome = deliver(leaders.routes(), &script, LEADER_WAIT).await;
    (outcome, script.asked.into_inner())
}

#[tokio::test(start_paused = true)]
async fn a_request_that_was_not_taken_goes_to_the_next_leader() {
    assert_eq!(
        outcome_with([Err(ForwardError::NotTaken), Ok("done")]).await,
        (Ok("done"), vec![0, 1])
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_answer_was_lost_is_not_repeated() {
    let outcome = outcome_with([Err(ForwardError::Lost), Ok("twice")]).await;
    assert_eq!(outcome, (Err(Error::LeaderChanged), vec![0]));
}

#[tokio::test(start_paused = true)]
async fn the_leaders_refusal_is_the_outcome() {
    let refusal = Err(ForwardError::Refused(Error::LeaderDiskFull));
    assert_eq!(outcome_with([refusal, Ok("done")]).await, (Err(Error::LeaderDiskFull), vec![0]));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_no_leader_takes_was_not_written() {
    assert_eq!(outcome_with([Err(ForwardError::NotTaken)]).await, (Err(Error::NoLeader), vec![0]));
}

#[tokio::test(start_paused = true)]
async fn a_frozen_leader_is_given_up_on_soon_after_it_is_deposed() {
    let leaders = Succession::of(2);
    let script: Script = Script::new([(FOR_EVER, Ok("late"))]);
    let routes = leaders.routes();
    leaders.depose_the_first();
    let outcome = timeout(SECOND, deliver(routes, &script, LEADER_WAIT)).await;
    assert_eq!(outcome, Ok(Err(Error::LeaderChanged)));
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_has_handed_over_is_waited_for() {
    let leaders = Succession::of(1);
    let script: Script = Script::new([(LEADER_WAIT - SECOND, Ok("by its successor"))]);
    let routes = leaders.routes();
    leaders.peers[0].mark_resigned();
    leaders.depose_the_first();
    assert_eq!(deliver(routes, &script, LEADER_WAIT).await, Ok("by its successor"));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_moves_leadership_outlasts_its_leader() {
    let leaders = Succession::of(1);
    const MOVES_LEADERSHIP: bool = true;
    let script = Script::<MOVES_LEADERSHIP>::new([(2 * LEADER_WAIT, Ok("moved"))]);
    let routes = leaders.routes();
    leaders.depose_the_first();
    assert_eq!(deliver(routes, &script, LEADER_WAIT).await, Ok("moved"));
}
