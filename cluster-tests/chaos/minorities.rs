//! Faults that must cost the majority nothing, and answers that come too late to be true.
//!
//! Each is a short script, since chance alone would seldom put its steps in the right order.

use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::history::Fate;
use super::nemesis::Fault::*;
use super::nemesis::Nemesis;
use crate::faults::Syncs;
use crate::{TEST_TIMEOUT, grpc};

/// Long enough for a follower that hears nothing to stand for election twice.
const TWO_ELECTION_TIMEOUTS: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug)]
enum Sickness {
    Dead,
    Paused,
    Full,
    Frozen,
    Slow,
}

impl Nemesis<'_> {
    /// Waits until no earlier fault can still cause an election. Returns the leader and its term.
    pub(super) async fn calm(&mut self) -> (usize, u64) {
        std::mem::take(&mut self.transfers).join_all().await;
        loop {
            self.cluster.settle().await;
            let before = self.cluster.leader_and_term().await;
            sleep(Duration::from_millis(1200)).await;
            if self.cluster.leader_and_term().await == before {
                return before;
            }
        }
    }

    pub(super) async fn expect_no_election(&self, before: (usize, u64), cause: String) {
        let after = self.cluster.leader_and_term().await;
        if after != before {
            let change = format!("the leader and its term went from {before:?} to {after:?}");
            self.clients.note_disruption(format!("{cause}: {change}"));
        }
    }

    /// The leader's requests get through while its answers wait. Then it is deposed, and is asked
    /// to read just before those answers arrive.
    pub(super) async fn delay_answers(&mut self) {
        let network = self.network.unwrap();
        self.cluster.settle().await;
        let leader = self.cluster.leader().await;
        let mut followers = self.cluster.others(leader);
        followers.shuffle(&mut self.rng);
        self.record(LateAnswers, &[leader]);

        network.delay_answers(|caller, _| caller == leader, self.random_ms(2..150));
        self.wait_ms(0..600).await;
        network.heal();
        self.clients.pace.set_paused(self.rng.random_bool(0.7));
        self.wait_ms(300..900).await;

        network.hold_answers(|caller, _| caller == leader);
        let clients = self.clients.clone();
        let mut rng = StdRng::from_rng(&mut self.rng);
        let unanswered = tokio::spawn(async move { clients.append_once(leader, &mut rng).await });
        self.wait_ms(10..60).await;
        network.refuse(|caller, callee| caller == leader || callee == leader);
        let mut rng = StdRng::from_rng(&mut self.rng);
        for _ in 0..20 {
            if let Fate::Acknowledged(_) = self.clients.append_once(followers[0], &mut rng).await {
                break;
            }
            sleep(Duration::from_millis(5)).await;
        }

        let clients = self.clients.clone();
        let read = tokio::spawn(async move { clients.read_the_end(leader).await });
        for follower in followers {
            self.wait_ms(5..30).await;
            network.delay_answers(|_, callee| callee == follower, Duration::ZERO);
        }
        tokio::try_join!(unanswered, read).unwrap();
        self.clients.pace.set_paused(false);
        self.heal();
    }

    /// Some followers take the leader for dead, and then hear from it again. After that, another
    /// follower is cut off from it.
    pub(super) async fn raise_a_false_alarm(&mut self) {
        let network = self.network.unwrap();
        let (leader, term) = self.calm().await;
        let mut followers = self.cluster.others(leader);
        followers.shuffle(&mut self.rng);
        let alarmed = &followers[..followers.len() / 2];
        self.record(FalseAlarm, alarmed);
        let between = |node| move |from, to| [(from, to), (to, from)].contains(&(leader, node));

        // With no appends, the log of a follower that is cut off stays long enough to win with.
        self.clients.pace.set_paused(true);
        alarmed.iter().for_each(|&follower| network.refuse(between(follower)));
        self.wait_ms(100..400).await;
        network.heal();
        self.wait_ms(800..1200).await;
        let cut_off = *followers.choose(&mut self.rng).unwrap();
        network.cut(between(cut_off));
        sleep(TWO_ELECTION_TIMEOUTS).await;

        let cause = format!("after a false alarm on {alarmed:?}, node {cut_off} was cut off");
        self.expect_no_election((leader, term), cause).await;
        self.clients.pace.set_paused(false);
        self.heal();
    }

    /// While one follower takes nothing, the others must write several segments and delete them.
    pub(super) async fn sicken_a_follower(&mut self) {
        use Sickness::*;
        self.configure("retention.max_size = '1MiB'").await;
        let (leader, term) = self.calm().await;
        let sick = *self.cluster.others(leader).choose(&mut self.rng).unwrap();
        let volume = self.volumes.get(sick);
        let kinds = [Dead, Paused, Full, Frozen, Slow];
        let sickness =
            *kinds[..if volume.is_some() { 5 } else { 2 }].choose(&mut self.rng).unwrap();
        self.record(SickFollower, &[sick]);
        let cause = format!("while node {sick} was {sickness:?}");

        let mut filler = None;
        let mut frozen = None;
        let mut slow_syncs = None;
        let node = &mut self.cluster.nodes[sick];
        match sickness {
            Dead => node.kill(),
            Paused => node.pause(),
            Full => filler = volume.map(|volume| volume.fill()),
            Frozen => frozen = volume.map(|volume| volume.freeze()),
            Slow => slow_syncs = Some(Syncs::delay(node, Duration::from_secs(1)).await),
        }
        if let Err(problem) = self.outgrow_retention(leader).await {
            self.clients.note_disruption(format!("{cause}: {problem}"));
        }
        self.expect_no_election((leader, term), cause).await;

        drop((filler, frozen, slow_syncs));
        if let Dead = sickness {
            self.cluster.nodes[sick].start();
        }
        self.heal();
        self.configure("").await;
    }

    /// Fails unless the leader takes three segments of appends, and then deletes the first two.
    async fn outgrow_retention(&self, leader: usize) -> Result<(), String> {
        let node = &self.cluster.nodes[leader];
        let log = grpc::connect(node);
        let mut second = None;
        for megabyte in 0..48 {
            let ballast = grpc::batch_of("ballast", vec![vec![1; 1 << 20].into()]);
            grpc::append(&log, ballast)
                .await
                .map_err(|error| format!("an append failed: {error}"))?;
            if megabyte == 24 {
                second = node.files("commitlog", "seg").pop();
            }
        }
        let second = second.unwrap();
        let began = Instant::now();
        while second.exists() {
            if began.elapsed() > TEST_TIMEOUT {
                return Err(format!("the leader kept {}", second.display()));
            }
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }
}
