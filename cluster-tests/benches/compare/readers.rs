//! Reading: one reader that replays a warm topic, and many that follow a growing one.

use std::time::Instant;

use async_nats::jetstream::consumer::pull;
use cluster_tests::load::BULK;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use raftlog_client::{Client, Consumer, Start};

use crate::systems::{NAME, Running, Writer, connect_to_nats};

const REPLAYED: usize = 200_000;
const FOLLOWED: usize = 10_000;
const FOLLOWERS: usize = 100;

/// Reads from the topic's start, on a connection of its own to the leader.
enum Reader {
    Crate(Box<Consumer>),
    /// An ordered consumer, which sends no acknowledgements.
    Nats(Box<pull::Ordered>),
}

impl Reader {
    async fn open(running: &Running) -> Self {
        let address = running.leader_address();
        if let Writer::Nats(_) = running.writer() {
            let context = connect_to_nats(address).await;
            let config = pull::OrderedConfig::default();
            let consumer = context.create_consumer_on_stream(config, NAME).await.unwrap();
            Self::Nats(Box::new(consumer.messages().await.unwrap()))
        } else {
            Self::Crate(Box::new(Client::new([address]).unwrap().consumer(NAME, Start::Oldest)))
        }
    }

    async fn read(&mut self, records: usize) {
        for _ in 0..records {
            let bytes = match self {
                Self::Crate(consumer) => consumer.next().await.unwrap().record.unwrap().value.len(),
                Self::Nats(messages) => messages.try_next().await.unwrap().unwrap().payload.len(),
            };
            assert_eq!(bytes, BULK.size);
        }
    }
}

async fn fill(running: &Running, records: usize) {
    let append = |_| async { running.writer().append(BULK.values()).await.unwrap() };
    stream::iter(0..records / BULK.batch).for_each_concurrent(4, append).await;
}

/// Records a second, in the second of two passes.
pub async fn replay(running: Running) -> f64 {
    fill(&running, REPLAYED).await;
    Reader::open(&running).await.read(REPLAYED).await;
    let began = Instant::now();
    Reader::open(&running).await.read(REPLAYED).await;
    REPLAYED as f64 / began.elapsed().as_secs_f64()
}

/// Records delivered a second, from the first append until every reader has all.
pub async fn fan_out(running: Running) -> f64 {
    // Once it has read these records, each reader is known to be connected and waiting.
    fill(&running, BULK.batch).await;
    let mut readers = Vec::new();
    for _ in 0..FOLLOWERS {
        readers.push(Reader::open(&running).await);
    }
    join_all(readers.iter_mut().map(|reader| reader.read(BULK.batch))).await;
    let began = Instant::now();
    let reading = join_all(readers.iter_mut().map(|reader| reader.read(FOLLOWED)));
    tokio::join!(fill(&running, FOLLOWED), reading);
    (FOLLOWERS * FOLLOWED) as f64 / began.elapsed().as_secs_f64()
}
