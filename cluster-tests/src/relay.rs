//! A network between the nodes that a test can cut and slow, one direction at a time.
//!
//! Each node reaches each other one through a TCP relay of its own. A cut holds bytes back and
//! closes nothing, as lost packets would.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::Cluster;

/// How long bytes take from one node to another. `None` while that direction is cut.
type Direction = Arc<watch::Sender<Option<Duration>>>;

pub struct Network {
    /// By sender, then by receiver.
    directions: Vec<Vec<Direction>>,
    _relays: JoinSet<()>,
}

impl Network {
    /// Puts relays between the nodes of a cluster that has not been started.
    pub async fn between(cluster: &mut Cluster) -> Self {
        let size = cluster.nodes.len();
        let open = |_| Arc::new(watch::Sender::new(Some(Duration::ZERO)));
        let directions: Vec<Vec<Direction>> =
            (0..size).map(|_| (0..size).map(open).collect()).collect();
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
                    relays.spawn(relay(
                        listener,
                        target,
                        outward[to].clone(),
                        directions[to][from].clone(),
                    ));
                }
                founders.push(format!("{}={address}", node.name));
            }
            cluster.nodes[from].founders = founders.join(",");
        }
        Self { directions, _relays: relays }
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

    pub fn heal(&self) {
        self.delay(|_, _| true, Duration::ZERO);
    }

    fn set(&self, is_chosen: impl Fn(usize, usize) -> bool, state: Option<Duration>) {
        for (from, row) in self.directions.iter().enumerate() {
            for (_, direction) in row.iter().enumerate().filter(|(to, _)| is_chosen(from, *to)) {
                direction.send_replace(state);
            }
        }
    }
}

async fn relay(listener: TcpListener, target: String, there: Direction, back: Direction) {
    let mut connections = JoinSet::new();
    loop {
        let (caller, _) = listener.accept().await.unwrap();
        let (target, there, back) = (target.clone(), there.clone(), back.clone());
        while connections.try_join_next().is_some() {}
        connections.spawn(async move {
            // If the target is dead, the caller sees its connection close.
            let Ok(callee) = TcpStream::connect(target).await else { return };
            if caller.set_nodelay(true).and(callee.set_nodelay(true)).is_ok() {
                let ((from_caller, to_caller), (from_callee, to_callee)) =
                    (caller.into_split(), callee.into_split());
                tokio::select! {
                    _ = carry(from_caller, to_callee, there) => {}
                    _ = carry(from_callee, to_caller, back) => {}
                }
            }
        });
    }
}

/// Ends when the end of the stream has got through, or the receiver is gone.
async fn carry(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    direction: Direction,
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
        let mut state = direction.subscribe();
        loop {
            let (sent_at, chunk) = in_flight.recv().await?;
            let delay = (*state.wait_for(Option::is_some).await.ok()?)?;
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
