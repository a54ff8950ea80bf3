//! Slower surroundings and greedy clients, which may slow a cluster down but must cost no election.

use std::time::Duration;

use super::clients::TOPIC;
use super::nemesis::Fault::*;
use super::nemesis::Nemesis;
use crate::grpc;

impl Nemesis<'_> {
    pub(super) async fn move_the_nodes_apart(&mut self) {
        let network = self.network.unwrap();
        let before = self.calm().await;
        self.record(Distance, &[]);
        let round_trip = Duration::from_millis(300);
        network.delay(|_, _| true, round_trip / 2);
        self.wait_ms(2000..3000).await;
        network.heal();
        self.expect_no_election(before, format!("with a round trip of {round_trip:?}")).await;
    }

    pub(super) async fn pause_briefly(&mut self) {
        let before = self.calm().await;
        let victims = self.victims(ShortPause).await;
        let pause = self.random_ms(200..700);
        victims.iter().for_each(|&node| self.cluster.nodes[node].pause());
        tokio::time::sleep(pause).await;
        self.heal();
        self.wait_ms(1300..1500).await;
        self.expect_no_election(before, format!("after a pause of {pause:?}")).await;
    }

    pub(super) async fn stall_readers(&mut self) {
        let before = self.calm().await;
        let victim = self.victims(StalledReaders).await[0];
        let _stalled = grpc::stalled_readers(&self.cluster.nodes[victim], TOPIC, 500).await;
        self.wait_ms(1000..2000).await;
        self.expect_no_election(before, "beside stalled readers".into()).await;
    }
}
