//! Starts three nodes of each system with its default settings, and writes to them.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::{self, stream};
use bytes::Bytes;
use cluster_tests::rocketmq::{self, RocketMq};
use cluster_tests::{Cluster, Node, Process, grpc, wait_for};
use prost::Message;
use raftlog_client::Producer;
use rdkafka::producer::{FutureProducer, FutureRecord};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Channel;

pub const NAME: &str = "bench";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum System {
    /// raftlog through the plain gRPC call, once for each batch
    Unary,
    /// raftlog through the Rust crate's producer, which makes its own batches
    Crate,
    /// raftlog through its Kafka port and librdkafka: idempotent, with no lingering
    Kafka,
    /// The same without idempotence, with which librdkafka keeps many requests in flight
    Plain,
    /// raftlog through its RocketMQ port, with a call for each batch
    Rocketmq,
    /// The same as `unary`, of another build: the binary that $BASELINE names
    BaselineUnary,
    /// The same as `crate`, of that build
    BaselineCrate,
    Etcd,
    Nats,
    /// Three threads that only write and sync what is in flight
    Disk,
}

/// One connection to one node.
pub enum Writer {
    /// A batch is one unary `Append`.
    Raftlog(grpc::Log),
    /// A batch is one `SendMessage`.
    Rocketmq(RocketMq),
    /// These two find the leader themselves, and each record is sent on its own.
    Crate(Producer),
    Kafka(FutureProducer),
    /// A record is a put under the next key, and a batch is one transaction.
    Etcd(Channel),
    /// A batch is pipelined publishes to a stream on files, with three replicas.
    Nats(jetstream::Context),
}

/// Three running nodes of one system.
pub struct Running {
    pub processes: Vec<Process>,
    pub writers: Vec<Writer>,
    pub leader: usize,
    /// The other systems use its addresses and folders too.
    cluster: Cluster,
}

impl Running {
    /// The writer that is connected to the leader.
    pub fn writer(&self) -> &Writer {
        &self.writers[self.leader]
    }

    pub fn leader_address(&self) -> &str {
        &self.cluster.nodes[self.leader].address
    }
}

pub async fn connect_to_nats(address: &str) -> jetstream::Context {
    let options = async_nats::ConnectOptions::new().ignore_discovered_servers();
    jetstream::new(options.connect(address).await.unwrap())
}

impl System {
    fn command(self, node: &Node, all: &[Node]) -> Command {
        let program =
            |variable| Command::new(std::env::var_os(variable).expect("run cluster-tests/compare"));
        let Node { name, address, peer_address, data_dir, .. } = node;
        let list = |format_node: fn(&Node) -> String| {
            all.iter().map(format_node).collect::<Vec<_>>().join(",")
        };
        match self {
            Self::Etcd => {
                let mut etcd = program("ETCD");
                etcd.args(["--name", name, "--data-dir"]).arg(data_dir);
                etcd.args(
                    ["--listen-client-urls", "--advertise-client-urls"]
                        .map(|flag| format!("{flag}=http://{address}")),
                );
                etcd.args(
                    ["--listen-peer-urls", "--initial-advertise-peer-urls"]
                        .map(|flag| format!("{flag}=http://{peer_address}")),
                );
                etcd.arg("--initial-cluster")
                    .arg(list(|member| format!("{}=http://{}", member.name, member.peer_address)));
                etcd
            }
            Self::Nats => {
                let routes = list(|member| format!("'nats://{}'", member.peer_address));
                let file = data_dir.with_extension("conf");
                let config = format!(
                    "server_name: {name}\nlisten: {address}\njetstream {{ store_dir: {data_dir:?} }}\n\
                     cluster {{ name: c, listen: {peer_address}, routes: [{routes}] }}\n"
                );
                std::fs::write(&file, config).unwrap();
                let mut nats = program("NATS_SERVER");
                nats.arg("-c").arg(file);
                nats
            }
            _ => node.command(),
        }
    }

    /// The settings are for raftlog alone.
    ///
    /// Now and then a new NATS cluster never places its stream. Only NATS gets further tries.
    pub async fn start(self, settings: &[&str]) -> Running {
        let attempts = if self == Self::Nats { 5 } else { 1 };
        for _ in 0..attempts {
            if let Some(running) = self.try_to_start(settings).await {
                return running;
            }
        }
        panic!("{self:?} elected no leader");
    }

    /// Whether the system's client finds the leader, makes batches and retries by itself.
    fn has_smart_client(self) -> bool {
        matches!(self, Self::Crate | Self::BaselineCrate | Self::Kafka | Self::Plain)
    }

    fn smart_writer(self, cluster: &Cluster) -> Writer {
        if matches!(self, Self::Crate | Self::BaselineCrate) {
            return Writer::Crate(cluster.client().producer(NAME).unwrap());
        }
        let servers =
            Vec::from_iter(cluster.nodes.iter().flat_map(|node| node.kafka_address.clone()));
        let mut config = rdkafka::ClientConfig::new();
        config
            .set("bootstrap.servers", servers.join(","))
            .set("enable.idempotence", (self == Self::Kafka).to_string());
        Writer::Kafka(
            config.set("linger.ms", "0").set("socket.nagle.disable", "true").create().unwrap(),
        )
    }

    async fn try_to_start(self, settings: &[&str]) -> Option<Running> {
        let mut cluster = Cluster::of(3).with_kafka().with_rocketmq().build();
        for node in &mut cluster.nodes {
            node.settings = settings.iter().map(ToString::to_string).collect();
            if matches!(self, Self::BaselineUnary | Self::BaselineCrate) {
                node.binary = Some(std::env::var_os("BASELINE").expect("set BASELINE").into());
            }
        }
        let nodes = &cluster.nodes;
        let processes =
            nodes.iter().map(|node| Process::spawn(&mut self.command(node, nodes))).collect();
        // A NATS stream that is made before the routes have settled may never be placed.
        let pause_ms = if self == Self::Nats { 2500 } else { 300 };
        tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        let mut writers = Vec::new();
        for node in nodes {
            writers.push(match self {
                Self::Etcd => Writer::Etcd(grpc::channel(node)),
                Self::Nats => Writer::Nats(connect_to_nats(&node.address).await),
                _ => Writer::Raftlog(grpc::connect(node)),
            });
        }
        let leader = wait_for("a leader", async || {
            let leading = writers.iter().zip(nodes).map(|(writer, node)| writer.leads(node));
            futures_util::future::join_all(leading)
                .await
                .into_iter()
                .position(|leads| leads.unwrap_or(false))
        });
        let leader = tokio::time::timeout(Duration::from_secs(8), leader).await.ok()?;
        if self.has_smart_client() {
            writers = nodes.iter().map(|_| self.smart_writer(&cluster)).collect();
        } else if self == Self::Rocketmq {
            writers = nodes.iter().map(RocketMq::connect).map(Writer::Rocketmq).collect();
        }
        Some(Running { leader, processes, writers, cluster })
    }
}

impl Writer {
    async fn leads(&self, node: &Node) -> Result<bool> {
        Ok(match self {
            Self::Raftlog(log) => {
                grpc::append(log, grpc::batch("probe", "probe")).await?.leader == node.address
            }
            Self::Crate(_) | Self::Kafka(_) | Self::Rocketmq(_) => {
                unreachable!("they are made once there is a leader")
            }
            Self::Etcd(channel) => {
                let status: EtcdStatus =
                    etcd(channel, "/etcdserverpb.Maintenance/Status", ()).await?;
                status.header.is_some_and(|header| header.member_id == status.leader)
            }
            Self::Nats(context) => {
                let config = stream::Config {
                    name: NAME.into(),
                    subjects: vec![NAME.into()],
                    num_replicas: 3,
                    ..Default::default()
                };
                let cluster =
                    context.get_or_create_stream(config).await?.cached_info().cluster.clone();
                cluster.and_then(|cluster| cluster.leader).context("no leader")? == node.name
            }
        })
    }

    /// Returns once all the values are acknowledged.
    pub async fn append(&self, values: Vec<Bytes>) -> Result<()> {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let put =
            |value| Put { key: KEYS.fetch_add(1, Ordering::Relaxed).to_be_bytes().into(), value };
        match self {
            Self::Raftlog(log) => {
                ensure!(grpc::append(log, grpc::batch_of(NAME, values)).await?.flushed)
            }
            Self::Rocketmq(port) => {
                let id = || format!("{:034X}", KEYS.fetch_add(1, Ordering::Relaxed));
                let messages =
                    values.into_iter().map(|value| rocketmq::message(NAME, &id(), value, |_| ()));
                ensure!(
                    rocketmq::code(&port.send(messages.collect()).await?.status)
                        == rocketmq::pb::Code::Ok
                )
            }
            Self::Crate(producer) => {
                let mut receipts = Vec::new();
                for value in values {
                    receipts.push(producer.send(grpc::record(value)).await?);
                }
                for receipt in receipts {
                    receipt.await?;
                }
            }
            Self::Kafka(producer) => {
                let send = |value: &Bytes| {
                    let record = FutureRecord::<(), [u8]>::to(NAME).partition(0).payload(value);
                    producer.send_result(record).map_err(|(error, _)| error)
                };
                for delivery in values.iter().map(send).collect::<Result<Vec<_>, _>>()? {
                    delivery.await?.map_err(|(error, _)| error)?;
                }
            }
            Self::Etcd(channel) if values.len() == 1 => {
                etcd(channel, "/etcdserverpb.KV/Put", put(values[0].clone())).await?
            }
            Self::Etcd(channel) => {
                let success =
                    values.into_iter().map(|value| Operation { put: Some(put(value)) }).collect();
                etcd(channel, "/etcdserverpb.KV/Txn", Transaction { success }).await?
            }
            Self::Nats(context) => {
                let mut acknowledgements = Vec::new();
                for value in values {
                    acknowledgements.push(context.publish(NAME, value).await?);
                }
                for acknowledgement in acknowledgements {
                    acknowledgement.await?;
                }
            }
        }
        Ok(())
    }
}

/// The few fields of etcd's API that this needs are spelt out below, since its crate needs protoc.
async fn etcd<A: Message + Default + 'static>(
    channel: &Channel,
    path: &'static str,
    request: impl Message + 'static,
) -> Result<A> {
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await?;
    let request = tonic::Request::new(request);
    let path = PathAndQuery::from_static(path);
    Ok(client.unary(request, path, tonic_prost::ProstCodec::default()).await?.into_inner())
}

#[derive(Message)]
struct Put {
    #[prost(bytes, tag = 1)]
    key: Vec<u8>,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}

#[derive(Message)]
struct Operation {
    #[prost(message, tag = 2)]
    put: Option<Put>,
}

#[derive(Message)]
struct Transaction {
    #[prost(message, repeated, tag = 2)]
    success: Vec<Operation>,
}

#[derive(Message)]
struct EtcdStatus {
    #[prost(message, tag = 1)]
    header: Option<EtcdHeader>,
    #[prost(uint64, tag = 4)]
    leader: u64,
}

#[derive(Message)]
struct EtcdHeader {
    #[prost(uint64, tag = 2)]
    member_id: u64,
}
