//! A network between the nodes that a test can cut and slow, one direction at a time.
//!
//! Each node calls each other one through a TCP relay of its own, a *link*. A cut holds bytes back
//! and closes nothing, as lost packets would. A refusal closes the port, as a dead process would.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::Cluster;

/// How long bytes take. `None` while they are held back.
type Latency = Arc<watch::Sender<Option<Duration>>>;

pub struct Network {
    /// By sender, then by receiver.
    directions: Vec<Vec<Latency>>,
    /// By caller, then by callee.
    links: Vec<Vec<Link>>,
    _relays: JoinSet<()>,
}

#[derive(Clone)]
struct Link {
    is_refused: Arc<watch::Sender<bool>>,
    /// The latency of the answers alone, on top of that of their direction.
    answers: Latency,
}

fn no_latency() -> Latency {
    Arc::new(watch::Sender::new(Some(Duration::ZERO)))
}

fn square<T>(size: usize, make: impl Fn() -> T) -> Vec<Vec<T>> {
    (0..size).map(|_| (0..size).map(|_| make()).collect()).collect()
}

fn chosen<T>(
    square: &[Vec<T>],
    is_chosen: impl Fn(usize, usize) -> bool,
) -> impl Iterator<Item = &T> {
    let pairs = (0..square.len()).flat_map(|from| (0..square.len()).map(move |to| (from, to)));
    pairs.filter(move |&(from, to)| is_chosen(from, to)).map(|(from, to)| &square[from][to])
}

impl Network {
    /// Puts relays between the nodes of a cluster that has not been started.
    pub async fn between(cluster: &mut Cluster) -> Self {
        let size = cluster.nodes.len();
        let directions = square(size, no_latency);
        let links = square(size, || Link { is_refused: Arc::default(), answers: no_latency() });
        let mut relays = JoinSet::new();
        for (from, outward) in directions.iter().enumerate() {
            let mut founders = Vec::new();
            for (to, node) in cluster.nodes.iter().enumerate() {
                let mut address = node.peer_address.clone();
                if to != from {
                    let listener =
                        TcpListener::bind((address.split(':').next().unwrap(), 0)).await.unwrap();
                    let target =
                        std::mem::replace(&mut address, listener.local_addr().unwrap().to_string());
                    let there = outward[to].clone();
                    let back = directions[to][from].clone();
                    let relay = Relay { target, link: links[from][to].clone(), there, back };
                    relays.spawn(relay.serve(listener));
                }
                founders.push(format!("{}={address}", node.name));
            }
            cluster.nodes[from].founders = founders.join(",");
        }
        Self { directions, links, _relays: relays }
    }

    /// Cuts every direction for which `is_cut(from, to)` holds.
    pub fn cut(&self, is_cut: impl Fn(usize, usize) -> bool) {
        self.set(is_cut, None);
    }

    pub fn isolate(&self, node: usize) {
        self.cut(|from, to| from == node || to == node);
    }

    pub fn delay(&self, is_slow: impl Fn(usize, usize) -> bool, delay: Duration) {
        self.set(is_slow, Some(delay));
    }

    /// Holds back the answers to the calls for which `is_late(caller, callee)` holds. The requests
    /// get through, and so do the callee's own.
    pub fn hold_answers(&self, is_late: impl Fn(usize, usize) -> bool) {
        for link in chosen(&self.links, is_late) {
            link.answers.send_replace(None);
        }
    }

    /// From now on these answers take `delay` longer. Any that were held back go on their way.
    pub fn delay_answers(&self, is_late: impl Fn(usize, usize) -> bool, delay: Duration) {
        for link in chosen(&self.links, is_late) {
            link.answers.send_replace(Some(delay));
        }
    }

    /// Makes the callees look dead to the callers, and the other way round: connections end, and
    /// new ones are refused. Answers that are on their way still arrive.
    pub fn refuse(&self, is_refused: impl Fn(usize, usize) -> bool) {
        for link in chosen(&self.links, is_refused) {
            link.is_refused.send_replace(true);
        }
    }

    /// Ends every cut, delay and refusal.
    pub fn heal(&self) {
        self.delay(|_, _| true, Duration::ZERO);
        self.delay_answers(|_, _| true, Duration::ZERO);
        for link in self.links.iter().flatten() {
            link.is_refused.send_replace(false);
        }
    }

    fn set(&self, is_chosen: impl Fn(usize, usize) -> bool, latency: Option<Duration>) {
        for direction in chosen(&self.directions, is_chosen) {
            direction.send_replace(latency);
        }
    }
}

#[derive(Clone)]
struct Relay {
    target: String,
    link: Link,
    there: Latency,
    back: Latency,
}

impl Relay {
    async fn serve(self, mut listener: TcpListener) {
        let address = listener.local_addr().unwrap();
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            tokio::select! {
                accepted = listener.accept() => {
                    connections.spawn(self.clone().connect(accepted.unwrap().0));
                }
                () = self.until_refused_is(true) => {
                    drop(listener);
                    self.until_refused_is(false).await;
                    listener = TcpListener::bind(address).await.unwrap();
                }
            }
        }
    }

    async fn until_refused_is(&self, wanted: bool) {
        self.link
            .is_refused
            .subscribe()
            .wait_for(|is_refused| *is_refused == wanted)
            .await
            .unwrap();
    }

    async fn connect(self, caller: TcpStream) {
        // If the target is dead, the caller sees its connection close.
        let Ok(callee) = TcpStream::connect(&self.target).await else { return };
        if caller.set_nodelay(true).and(callee.set_nodelay(true)).is_err() {
            return;
        }
        let (from_caller, to_caller) = caller.into_split();
        let (from_callee, to_callee) = callee.into_split();
        let requests = async {
            tokio::select! {
                _ = carry(from_caller, to_callee, [&self.there]) => return,
                () = self.until_refused_is(true) => {}
            }
            // The callee now closes its end, which reaches the caller after the last answer.
            std::future::pending().await
        };
        tokio::select! {
            () = requests => {}
            _ = carry(from_callee, to_caller, [&self.back, &self.link.answers]) => {}
        }
    }
}

/// Ends when the end of the stream has got through, or the receiver is gone.
async fn carry<const N: usize>(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    latencies: [&Latency; N],
) -> Option<()> {
    let (sent, mut in_flight) = mpsc::channel(64);
    let read = async {
        loop {
            let mut chunk = Vec::with_capacity(64 << 10);
            let is_end = from.read_buf(&mut chunk).await.unwrap_or(0) == 0;
            sent.send((Instant::now(), chunk)).await.ok()?;
            if is_end {
                return std::future::pending().await;
            }
        }
    };
    let write = async {
        let mut latencies = latencies.map(|latency| latency.subscribe());
        loop {
            let (sent_at, chunk) = in_flight.recv().await?;
            let mut delay = Duration::ZERO;
            for latency in &mut latencies {
                delay += (*latency.wait_for(Option::is_some).await.ok()?)?;
            }
            if !delay.is_zero() {
                tokio::time::sleep_until(sent_at + delay).await;
            }
            if chunk.is_empty() {
                return None;
            }
            to.write_all(&chunk).await.ok()?;
        }
    };
    tokio::select! {
        ended = read => ended,
        ended = write => ended,
    }
}
