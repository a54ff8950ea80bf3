//! An operator who keeps changing the topics' compression, so that each topic holds batches in every
//! codec side by side.

use raftlog_client::{Compression, Error, Reason, TopicSettings};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::applications::{Applications, DELAYED, FENCED};
use super::history::table;
use super::workers::{DEAD, DONE, JOBS};
use super::{clients, rocketmq};

/// The managed topics are left to their own clients.
const TOPICS: [&str; 8] =
    [clients::TOPIC, table::TOPIC, rocketmq::TOPIC, DELAYED, FENCED, JOBS, DONE, DEAD];

pub(super) fn any_compression(rng: &mut StdRng) -> Compression {
    use Compression::*;
    // Only with `Producer` does a Kafka batch stay as it was sent.
    *[Producer, Producer, Producer, None, Gzip, Snappy, Lz4, Lz4, Zstd, Zstd].choose(rng).unwrap()
}

impl Applications {
    pub async fn change_compression(self, mut rng: StdRng) -> Result<(), Error> {
        if !self.reaches_version_3(&mut rng).await {
            return Ok(());
        }
        for topic in TOPICS.iter().cycle() {
            if !self.pace.goes_on(&mut rng, 10).await {
                break;
            }
            let mut settings = TopicSettings::default();
            settings.set_compression(any_compression(&mut rng));
            match self.client.update_topic(topic, settings).await {
                Err(error) if error.reason() == Some(Reason::TopicNotFound) => {}
                updated => updated?,
            }
        }
        Ok(())
    }
}
