//! A relay in front of [`Minio`] that records each request, and can delay it or hold it back.
//!
//! Unlike a [`Network`](crate::Network), it reads HTTP, so a request is delayed once, whatever its size.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::bucket::{BucketAccess, Minio};

pub struct BucketRelay {
    /// Leads to the bucket through this relay.
    pub access: BucketAccess,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub method: String,
    /// The path and the query, such as `/records/tests/NAME`.
    pub target: String,
}

struct Shared {
    store: String,
    /// `None` while requests are held back.
    delay: watch::Sender<Option<Duration>>,
    requests: Mutex<Vec<Request>>,
}

impl BucketRelay {
    pub async fn before(minio: &Minio) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let shared = Arc::new(Shared {
            store: minio.address.clone(),
            delay: watch::Sender::new(Some(Duration::ZERO)),
            requests: Mutex::default(),
        });
        let mut server = JoinSet::new();
        server.spawn(shared.clone().serve(listener));
        Self { access: BucketAccess { endpoint, ..minio.access.clone() }, shared, _server: server }
    }

    /// From now on each request takes `delay` longer. Any that were held back go on their way.
    pub fn delay(&self, delay: Duration) {
        self.shared.delay.send_replace(Some(delay));
    }

    /// Holds new requests back, and closes nothing. One whose caller gives up may still arrive later.
    pub fn hang(&self) {
        self.shared.delay.send_replace(None);
    }

    /// Ends a delay or a hang.
    pub fn heal(&self) {
        self.delay(Duration::ZERO);
    }

    /// The requests that have come since the last call, including those that are held back.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.shared.requests.lock())
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let (caller, _) = listener.accept().await.unwrap();
            while connections.try_join_next().is_some() {}
            connections.spawn(self.clone().connect(caller));
        }
    }

    /// An error on either side closes both, which is how the caller learns of it.
    async fn connect(self: Arc<Self>, mut caller: TcpStream) -> io::Result<()> {
        let mut store = TcpStream::connect(&self.store).await?;
        caller.set_nodelay(true)?;
        store.set_nodelay(true)?;
        let (from_caller, mut to_caller) = caller.split();
        let (from_store, to_store) = store.split();
        let mut answers = BufReader::with_capacity(256 << 10, from_store);
        tokio::select! {
            // A refusal comes before the error of an upload that it has cut short.
            biased;
            ended = tokio::io::copy_buf(&mut answers, &mut to_caller) => ended.map(drop),
            ended = self.carry_requests(from_caller, to_store) => ended,
        }
    }

    async fn carry_requests(&self, from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
        let mut from = BufReader::with_capacity(256 << 10, from);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if from.read_line(&mut head).await? == 0 {
                    return Ok(());
                }
            }
            let mut words = head.split(' ').map(str::to_owned);
            let request = Request { method: words.next().unwrap(), target: words.next().unwrap() };
            self.requests.lock().push(request);

            let delay = self.delay.subscribe().wait_for(Option::is_some).await.unwrap().unwrap();
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            to.write_all(head.as_bytes()).await?;
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = (&mut from).take(length.map_or(0, |length| length.parse().unwrap()));
            tokio::io::copy_buf(&mut body, &mut to).await?;
        }
    }
}
