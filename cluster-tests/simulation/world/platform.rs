//! What a simulated machine offers the node that runs on it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use raftlog_core::DataDir;
use raftlog_core::simulation::{Scheduler, SimulatedDisk};
use raftlog_node::simulation::{Bucket, BucketConfig, Listener, PageFaults, Platform, Socket};
use tokio::runtime::Handle;
use turmoil_net::shim::tokio::net::TcpListener;

use super::random;
use super::sockets::{self, OpenSockets};
use super::threads::ByTurns;

pub struct Simulated {
    pub disk: SimulatedDisk,
    pub bucket: Arc<dyn Bucket>,
    /// They are the machine's, and outlast its processes.
    pub listeners: Vec<Arc<TcpListener>>,
    pub sockets: Arc<OpenSockets>,
    pub second_runtime: Handle,
}

fn parse(address: &str) -> io::Result<SocketAddr> {
    address.parse().map_err(io::Error::other)
}

impl Platform for Simulated {
    fn wall_clock_ms(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
    }

    fn random(&self) -> u64 {
        random::number()
    }

    fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(vec![parse(address)?])
    }

    fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Box<dyn Listener>> {
        let is_wanted =
            |listener: &&Arc<TcpListener>| addresses.contains(&listener.local_addr().unwrap());
        let listener = self.listeners.iter().find(is_wanted).ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(Port { listener: listener.clone(), sockets: self.sockets.clone() }))
    }

    fn connect<'a>(
        &self,
        address: &'a str,
        timeout: Duration,
    ) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
        let open = self.sockets.clone();
        Box::pin(async move {
            let stream = sockets::connect(parse(address)?, timeout).await?;
            Ok(Box::new(open.adopt(stream)) as Box<dyn Socket>)
        })
    }

    fn raise_open_files_limit(&self) -> io::Result<Option<u64>> {
        Ok(None)
    }

    fn open_data_dir(&self, path: &Path) -> raftlog_core::Result<DataDir> {
        self.disk.open_data_dir(path)
    }

    fn open_bucket(&self, _: &BucketConfig) -> Result<Arc<dyn Bucket>, String> {
        Ok(self.bucket.clone())
    }

    fn cores(&self) -> usize {
        2
    }

    fn start_runtime(&self, _: &str, _: usize) -> io::Result<Handle> {
        Ok(self.second_runtime.clone())
    }

    fn start_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        ByTurns.spawn(work);
    }

    fn device_bytes_read(&self) -> u64 {
        0
    }

    fn page_faults(&self) -> PageFaults {
        PageFaults { minor: 0, major: 0 }
    }

    fn release_memory(&self) {}
}

struct Port {
    listener: Arc<TcpListener>,
    sockets: Arc<OpenSockets>,
}

impl Listener for Port {
    fn address(&self) -> SocketAddr {
        self.listener.local_addr().unwrap()
    }

    fn accept(&self) -> BoxFuture<'_, io::Result<(Box<dyn Socket>, IpAddr)>> {
        Box::pin(async {
            let (stream, from) = self.listener.accept().await?;
            Ok((Box::new(self.sockets.adopt(stream)) as Box<dyn Socket>, from.ip()))
        })
    }
}
