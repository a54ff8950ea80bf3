//! Kafka groups that commit once and are abandoned, and so fill the table of positions.

use std::time::{Duration, Instant};

use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::applications::Applications;
use super::clients::TOPIC;
use super::history::FEW_POSITIONS;
use super::kafka::{GROUP, KafkaClient};
use crate::kafka::text;

/// Past the end, so that retention never passes the position.
const OFFSET: i64 = 1 << 40;

pub struct ThrowawayGroups {
    pub shared: Applications,
    pub kafka: KafkaClient,
    pub rng: StdRng,
}

impl ThrowawayGroups {
    pub async fn run(mut self) {
        if !self.shared.reaches_version_3(&mut self.rng).await {
            return;
        }
        let mut names = (0..).map(|number| format!("{GROUP} {number}"));
        let mut committed = Vec::new();
        while self.shared.pace.goes_on(&mut self.rng, 10).await {
            let group = names.next().unwrap();
            let sent = Instant::now();
            if self.commit(&group).await {
                self.shared.history.lock().kafka_groups.committed += 1;
                committed.push((group, sent));
            }
            if committed.is_empty() {
                continue;
            }
            let slot = self.rng.random_range(0..committed.len());
            if self.is_dropped(&committed[slot].0).await {
                let (_, sent) = committed.swap_remove(slot);
                self.shared.history.lock().kafka_groups.dropped_after.push(sent.elapsed());
            }
        }
        if self.shared.history.lock().commits.len() <= FEW_POSITIONS {
            self.wait_for_room(&names.next().unwrap()).await;
        }
    }

    async fn wait_for_room(&mut self, group: &str) {
        let began = Instant::now();
        let limit = self.shared.history.lock().kafka_groups.room_timeout();
        while !self.commit(group).await && began.elapsed() < limit {
            sleep(Duration::from_millis(100)).await;
        }
        self.shared.history.lock().kafka_groups.last_wait = began.elapsed();
    }

    async fn commit(&mut self, group: &str) -> bool {
        let group = group.to_owned();
        let answer = self.kafka.on_any_node(&mut self.rng, async move |node| {
            node.commit(&group, &(text(""), -1), TOPIC, OFFSET).await
        });
        answer.await == Some(0)
    }

    async fn is_dropped(&mut self, group: &str) -> bool {
        let group = group.to_owned();
        let answer = self
            .kafka
            .on_any_node(&mut self.rng, async move |node| node.committed(&group, TOPIC).await);
        matches!(answer.await, Some(Ok(found)) if found != OFFSET)
    }
}
