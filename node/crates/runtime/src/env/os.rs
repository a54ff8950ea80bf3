//! The [`Platform`] of the shipped binary: Linux, through tokio.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use nix::sys::resource::{Usage, UsageWho, getrusage};
use raftlog_client::net;
use raftlog_core::DataDir;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};

use crate::config::BucketConfig;
use crate::env::{Bucket, Listener, PageFaults, Platform, Socket, open_bucket_on};

/// The standard library's 128 is short for clients that all come back at once.
const LISTEN_BACKLOG: i32 = 1024;
/// The unit in which `getrusage` counts reads.
const BLOCK_BYTES: u64 = 512;
/// With two, reads go on while one thread hashes an upload.
const BUCKET_THREADS: usize = 2;

pub(super) struct Os;

impl Platform for Os {
    fn wall_clock_ms(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
    }

    fn random(&self) -> u64 {
        rand::random()
    }

    fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        Ok(address.to_socket_addrs()?.collect())
    }

    fn listen(&self, addresses: &[SocketAddr]) -> io::Result<Box<dyn Listener>> {
        let listener = std::net::TcpListener::bind(addresses)?;
        listener.set_nonblocking(true)?;
        rustix::net::listen(&listener, LISTEN_BACKLOG)?;
        let address = listener.local_addr()?;
        Ok(Box::new(OsListener { listener: TcpListener::from_std(listener)?, address }))
    }

    fn connect<'a>(
        &self,
        address: &'a str,
        timeout: Duration,
    ) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            let stream = net::connect(tokio::net::lookup_host(address).await?, timeout).await?;
            Ok(Box::new(stream) as Box<dyn Socket>)
        })
    }

    fn raise_open_files_limit(&self) -> io::Result<Option<u64>> {
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        Ok(maximum)
    }

    fn open_data_dir(&self, path: &Path) -> raftlog_core::Result<DataDir> {
        DataDir::open(path)
    }

    fn open_bucket(&self, config: &BucketConfig) -> Result<Arc<dyn Bucket>, String> {
        let threads = self
            .start_runtime("bucket", BUCKET_THREADS)
            .map_err(|error| format!("cannot start the bucket's threads: {error}"))?;
        open_bucket_on(threads, config, &|name| std::env::var(name).ok())
    }

    fn cores(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    fn start_runtime(&self, name: &str, threads: usize) -> io::Result<Handle> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name(name)
            .enable_all()
            .build()?;
        // Dropping the runtime would wait for threads that may be stuck on a disk.
        Ok(Box::leak(Box::new(runtime)).handle().clone())
    }

    fn start_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(work);
    }

    fn device_bytes_read(&self) -> u64 {
        usage(UsageWho::RUSAGE_THREAD).block_reads() as u64 * BLOCK_BYTES
    }

    fn page_faults(&self) -> PageFaults {
        let usage = usage(UsageWho::RUSAGE_SELF);
        PageFaults {
            minor: usage.minor_page_faults() as u64,
            major: usage.major_page_faults() as u64,
        }
    }

    fn release_memory(&self) {
        let is_forced = true;
        mimalloc::collect(is_forced);
    }
}

fn usage(of: UsageWho) -> Usage {
    getrusage(of).expect("getrusage fails only on a bad argument")
}

struct OsListener {
    listener: TcpListener,
    address: SocketAddr,
}

impl Listener for OsListener {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn accept(&self) -> BoxFuture<'_, io::Result<(Box<dyn Socket>, IpAddr)>> {
        Box::pin(async {
            let (stream, from) = self.listener.accept().await?;
            Ok((Box::new(net::configured(stream)?) as Box<dyn Socket>, from.ip()))
        })
    }
}
