//! The RocketMQ port, one call at a time and with no retries.

pub mod pb {
    #![allow(clippy::large_enum_variant)]
    tonic::include_proto!("apache.rocketmq.v2");
}

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use pb::messaging_service_client::MessagingServiceClient;
use pb::transaction_end::Resolution;
use pb::{Code, MessageType, command, polled, settings};
use raftlog_proto::limits;
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

use crate::Node;

/// The deadline that the official clients give a call.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct RocketMq {
    pub service: MessagingServiceClient<Channel>,
    pub client_id: &'static str,
    /// Further headers of every call.
    pub headers: Vec<(&'static str, String)>,
}

pub fn resource(name: &str) -> Option<pb::Resource> {
    Some(pb::Resource { name: name.to_owned(), ..Default::default() })
}

pub fn message(
    topic: &str,
    id: &str,
    body: impl Into<Bytes>,
    adjust: impl FnOnce(&mut pb::SystemProperties),
) -> pb::Message {
    let mut system = pb::SystemProperties { message_id: id.to_owned(), ..Default::default() };
    adjust(&mut system);
    pb::Message {
        topic: resource(topic),
        system_properties: Some(system),
        body: body.into(),
        ..Default::default()
    }
}

pub fn in_transaction(system: &mut pb::SystemProperties) {
    system.set_message_type(MessageType::Transaction);
    system.orphaned_transaction_recovery_duration = Duration::from_millis(500).try_into().ok();
}

/// A poll that does not wait, and leases its messages for an hour.
pub fn poll(topic: &str, group: &str) -> pb::Poll {
    pb::Poll {
        group: resource(group),
        message_queue: Some(pb::Queue { topic: resource(topic), ..Default::default() }),
        batch_size: 32,
        invisible_duration: Duration::from_secs(3600).try_into().ok(),
        long_polling_timeout: Some(Default::default()),
        ..Default::default()
    }
}

pub fn code(status: &Option<pb::Status>) -> Code {
    status.as_ref().unwrap().code()
}

impl RocketMq {
    pub fn over(channel: Channel) -> Self {
        let service =
            MessagingServiceClient::new(channel).max_decoding_message_size(limits::MESSAGE_BYTES);
        Self { service, client_id: "a client", headers: Vec::new() }
    }

    pub fn connect(node: &Node) -> Self {
        let address = format!("http://{}", node.rocketmq_address.as_ref().unwrap());
        Self::over(Channel::from_shared(address).unwrap().connect_lazy())
    }

    fn untimed<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("x-mq-client-id", self.client_id.parse().unwrap());
        for (name, value) in &self.headers {
            request.metadata_mut().insert(*name, value.parse().unwrap());
        }
        request
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = self.untimed(message);
        request.set_timeout(TIMEOUT);
        request
    }

    pub async fn send(&self, messages: Vec<pb::Message>) -> Result<pb::Receipts, Status> {
        Ok(self
            .service
            .clone()
            .send_message(self.request(pb::Sending { messages }))
            .await?
            .into_inner())
    }

    pub async fn end(
        &self,
        topic: &str,
        message_id: &str,
        transaction_id: &str,
        resolution: Resolution,
    ) -> Result<Code, Status> {
        let message_id = message_id.to_owned();
        let transaction_id = transaction_id.to_owned();
        let end = pb::TransactionEnd {
            topic: resource(topic),
            message_id,
            transaction_id,
            resolution: resolution.into(),
        };
        Ok(code(&self.service.clone().end_transaction(self.request(end)).await?.get_ref().status))
    }

    pub async fn receive(&self, poll: pb::Poll) -> (pb::Status, Vec<pb::Message>) {
        let mut answer =
            self.service.clone().receive_message(self.request(poll)).await.unwrap().into_inner();
        let mut status = None;
        let mut messages = Vec::new();
        while let Some(polled) = answer.message().await.unwrap() {
            match polled.content.unwrap() {
                polled::Content::Status(sent) => status = Some(sent),
                polled::Content::Message(message) => messages.push(message),
                polled::Content::DeliveryTimestamp(_) => {}
            }
        }
        (status.unwrap(), messages)
    }

    /// Opens a producer's stream. Its first answer has the settings.
    pub async fn telemetry(&self, topics: &[&str]) -> Result<Streaming<pb::Command>, Status> {
        let topics = topics.iter().filter_map(|topic| resource(topic)).collect();
        let pub_sub = Some(settings::PubSub::Publishing(settings::Publishing {
            topics,
            ..Default::default()
        }));
        let command =
            Some(command::Command::Settings(pb::Settings { pub_sub, ..Default::default() }));
        let commands =
            stream::iter([pb::Command { command, status: None }]).chain(stream::pending());
        Ok(self.service.clone().telemetry(self.untimed(commands)).await?.into_inner())
    }
}

/// The node's next question about an open transaction, as the id of the message and the id of the
/// transaction. `None` once the stream has broken.
pub async fn next_check(stream: &mut Streaming<pb::Command>) -> Option<(String, String)> {
    loop {
        if let command::Command::RecoverOrphanedTransactionCommand(check) =
            stream.message().await.ok()??.command?
        {
            return Some((check.message?.system_properties?.message_id, check.transaction_id));
        }
    }
}
