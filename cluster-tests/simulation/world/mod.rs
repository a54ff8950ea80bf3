//! The simulated world: machines, the wires between them, a bucket, and one more host for the clients.
//!
//! It all runs on the calling thread. Time stands still while any process has work, and then jumps
//! to the next thing that is due.

pub mod bucket;
pub mod clock;
pub mod drive;
pub mod machine;
pub mod network;
mod platform;
mod process;
pub mod random;
mod sockets;
mod threads;
pub mod timeline;
mod usage;

use std::net::SocketAddr;
use std::time::Duration;

use bucket::SharedBucket;
use clock::HostClock;
use drive::Drive;
use hyper_util::rt::TokioIo;
use machine::Machine;
use network::{CLIENT_PORT, KAFKA_PORT, Network, Presence, address_of};
use process::Process;
use raftlog_client::net::simulation::{CONNECTOR, Socket};
use raftlog_node::simulation::Settings;
use tokio::task::JoinHandle;
use tonic::transport::{Channel, Endpoint};

/// The resolution of tokio's timers.
const TICK: Duration = Duration::from_millis(1);
/// Things that are due within this time of each other happen in one step.
const RESOLUTION: Duration = Duration::from_micros(50);

/// What the machines and wires are like when nothing is wrong.
#[derive(Debug)]
pub struct Hardware {
    pub latency: Duration,
    pub packet_bytes: u32,
    pub sync_time: Duration,
    /// The most that a request to the bucket takes, each way.
    pub bucket_latency: Duration,
    /// In parts per thousand.
    pub max_drift: i64,
}

pub struct World {
    pub machines: Vec<Machine>,
    pub network: Network,
    pub bucket: SharedBucket,
    clients: Process,
    next_tick: Duration,
}

impl World {
    pub fn new(nodes: usize, hardware: &Hardware) -> Self {
        HostClock::default().enter();
        raftlog_core::simulation::set_scheduler(&threads::ByTurns);
        CONNECTOR.set(Some(|address, timeout| {
            Box::pin(async move {
                Ok(Box::new(sockets::connect(address, timeout).await?) as Box<dyn Socket>)
            })
        }));
        let network = Network::new(nodes + 1, hardware.latency, hardware.packet_bytes);
        let machine = |host| {
            let drift = random::within(-hardware.max_drift..=hardware.max_drift);
            let drive = Drive::new(hardware.sync_time.mul_f32(random::within(0.5..2.0)));
            Machine::new(host, HostClock { drift, skew_ms: 0 }, drive, &network)
        };
        let machines = (0..nodes).map(machine).collect();
        let bucket = SharedBucket::new(hardware.bucket_latency);
        Self { machines, network, bucket, clients: Process::with_runtimes(1), next_tick: TICK }
    }

    /// The clients' host comes after the machines.
    pub fn client_host(&self) -> usize {
        self.machines.len()
    }

    /// Does nothing if the node runs already.
    pub fn start(&mut self, host: usize, settings: &Settings) {
        if self.machines[host].node().is_none() {
            self.machines[host].start(settings, &mut self.network, &self.bucket);
        }
        self.enter_clients();
    }

    pub fn kill(&mut self, host: usize) {
        self.machines[host].kill(&mut self.network);
        self.enter_clients();
    }

    /// Nobody is told, and the machine answers nothing until its node is started again.
    pub fn cut_power(&mut self, host: usize) {
        self.network.collect();
        self.network.reset_connections(host, |_| true);
        self.kill(host);
        self.network.presence[host] = Presence::Silent;
        self.machines[host].drive.cut_power();
    }

    /// Runs a task on the clients' host.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.clients.runtime(0).spawn(task)
    }

    /// For making clients, which start tasks of their own.
    pub fn as_client<T>(&self, make: impl FnOnce() -> T) -> T {
        let _entered = self.clients.runtime(0).enter();
        make()
    }

    /// Lets the next thing happen.
    pub fn step(&mut self) {
        let deadlines = self.machines.iter().map(Machine::next_deadline);
        let due = deadlines.fold(self.network.next_arrival(), Duration::min);
        clock::advance_to(self.next_tick.min(due.max(clock::now() + RESOLUTION)));
        let is_tick = clock::now() == self.next_tick;
        if is_tick {
            self.next_tick += TICK;
        }

        self.bucket.service().deliver();
        self.network.deliver();
        self.machines.iter_mut().for_each(|machine| machine.run(is_tick, &mut self.network));
        self.enter_clients();
        self.clients.run(is_tick);
        self.network.collect();
    }

    /// Between steps, the true clock and the clients' sockets are in force.
    fn enter_clients(&self) {
        HostClock::default().enter();
        self.network.enter(self.client_host());
        timeline::enter(None);
    }
}

pub fn endpoint_of(host: usize) -> SocketAddr {
    (address_of(host), CLIENT_PORT).into()
}

pub async fn kafka_connection_to(host: usize) -> std::io::Result<cluster_tests::kafka::Connection> {
    let stream = sockets::connect((address_of(host), KAFKA_PORT).into(), Duration::from_secs(1));
    Ok(cluster_tests::kafka::Connection(Box::new(stream.await?)))
}

/// A plain gRPC connection from the clients' host.
pub fn channel_to(host: usize, port: u16) -> Channel {
    let address = SocketAddr::from((address_of(host), port));
    let connect = move |_| async move {
        sockets::connect(address, Duration::from_secs(1)).await.map(TokioIo::new)
    };
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    endpoint.connect_with_connector_lazy(tower::service_fn(connect))
}
