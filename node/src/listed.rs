//! The other nodes by name and address, whatever their node ids are by now.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::config::Config;
use crate::pb::peer::discovery_client::DiscoveryClient;
use crate::pb::peer::{Empty, Introduction};
use crate::pb::stored::Member;
use crate::peers;

const HELLO_TIMEOUT: Duration = Duration::from_millis(500);

pub type Client = DiscoveryClient<Channel>;

/// What each of them said, or why it said nothing, by name.
pub type Answers<T = Introduction> = BTreeMap<String, Result<T, String>>;

#[derive(Clone, Default)]
pub struct Listed {
    own_name: String,
    pub others: BTreeMap<String, Client>,
}

impl Listed {
    /// Those in `--cluster`.
    pub fn of(config: &Config) -> Self {
        Self { own_name: config.name.clone(), others: BTreeMap::new() }
            .including(config.cluster.iter())
    }

    /// Adds the members that `--cluster` does not list.
    pub fn with(self, members: &[Member]) -> Self {
        self.including(members.iter().map(|member| (&member.name, &member.peer_address)))
    }

    fn including<'a>(mut self, nodes: impl Iterator<Item = (&'a String, &'a String)>) -> Self {
        for (name, address) in nodes.filter(|(name, _)| **name != self.own_name) {
            let client = DiscoveryClient::new(peers::channel(address));
            self.others
                .entry(name.clone())
                .or_insert(client.max_decoding_message_size(peers::MESSAGE_BYTES));
        }
        self
    }

    pub async fn ask(&self) -> Answers {
        self.call(HELLO_TIMEOUT, |mut client| async move { client.hello(Empty {}).await }).await
    }

    /// Makes the same call to all of them at once.
    pub async fn call<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        timeout: Duration,
        call: impl Fn(Client) -> F,
    ) -> Answers<T> {
        let calls = self.others.values().map(|client| answer(timeout, call(client.clone())));
        self.others.keys().cloned().zip(join_all(calls).await).collect()
    }
}

/// A call's answer, or why there was none.
pub async fn answer<T>(
    timeout: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, String> {
    match tokio::time::timeout(timeout, call).await {
        Ok(answer) => answer.map(Response::into_inner).map_err(|status| peers::cause_of(&status)),
        Err(_) => Err("no answer".to_owned()),
    }
}
