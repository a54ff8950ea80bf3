//! A host for a node: its clock, its disk, its ports, and the process that runs on it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use raftlog_node::simulation::{RunningNode, Settings};
use tokio::task::JoinHandle;
use turmoil_net::shim::tokio::net::TcpListener;

use super::bucket::SharedBucket;
use super::clock::HostClock;
use super::drive::Drive;
use super::network::{
    CLIENT_PORT, HTTP_PORT, KAFKA_PORT, Network, PEER_PORT, Presence, ROCKETMQ_PORT, address_of,
};
use super::platform::Simulated;
use super::process::Process;
use super::sockets::OpenSockets;
use super::threads;
use super::timeline;

pub struct Machine {
    host: usize,
    pub clock: HostClock,
    pub drive: Drive,
    pub is_paused: bool,
    listeners: Vec<Arc<TcpListener>>,
    running: Option<Running>,
    /// How its process ended, if it did so by itself and nobody has dealt with that yet.
    pub exit: Option<anyhow::Result<()>>,
}

struct Running {
    process: Process,
    node: std::mem::ManuallyDrop<RunningNode>,
    life: JoinHandle<anyhow::Result<()>>,
    sockets: Arc<OpenSockets>,
}

impl Machine {
    pub fn new(host: usize, clock: HostClock, drive: Drive, network: &Network) -> Self {
        network.enter(host);
        let bind = |port| TcpListener::bind((address_of(host), port)).now_or_never().unwrap();
        let listeners = [CLIENT_PORT, PEER_PORT, HTTP_PORT, KAFKA_PORT, ROCKETMQ_PORT]
            .map(|port| bind(port).unwrap().into());
        let listeners = listeners.into();
        Self { host, clock, drive, is_paused: false, listeners, running: None, exit: None }
    }

    pub fn node(&self) -> Option<&RunningNode> {
        self.running.as_ref().map(|running| &*running.node)
    }

    fn enter(&self, network: &Network) {
        self.clock.enter();
        network.enter(self.host);
        timeline::enter(Some(self.host));
    }

    pub(super) fn start(
        &mut self,
        settings: &Settings,
        network: &mut Network,
        bucket: &SharedBucket,
    ) {
        self.enter(network);
        self.refuse_waiting_connections();
        let process = Process::with_runtimes(2);
        let sockets = Arc::<OpenSockets>::default();
        let platform = Simulated {
            disk: self.drive.disk.clone(),
            bucket: bucket.client_on(self.host),
            listeners: self.listeners.clone(),
            sockets: sockets.clone(),
            second_runtime: process.runtime(1).clone(),
        };
        let runtime = process.runtime(0).clone();
        threads::set_in_main(true);
        let started = {
            let _entered = runtime.enter();
            RunningNode::start(Arc::new(platform), settings)
        };
        threads::set_in_main(false);
        match started {
            Ok((node, life)) => {
                let life = life.inspect(|_| threads::set_in_main(true));
                let node = std::mem::ManuallyDrop::new(node);
                let life = runtime.spawn(life);
                self.running = Some(Running { process, node, life, sockets });
                network.presence[self.host] = Presence::Listening;
                let is_tick = true;
                self.run(is_tick, network);
            }
            Err(error) => self.exit = Some(Err(error)),
        }
    }

    pub(super) fn kill(&mut self, network: &mut Network) {
        self.enter(network);
        if let Some(running) = self.running.take() {
            running.sockets.close_all();
            self.refuse_waiting_connections();
            network.presence[self.host] = Presence::Refusing;
        }
        self.is_paused = false;
        let mut condition = self.drive.condition();
        condition.calls_until_crash = None;
        condition.is_crashing = false;
    }

    fn refuse_waiting_connections(&self) {
        for listener in &self.listeners {
            while listener.accept().now_or_never().is_some() {}
        }
    }

    pub(super) fn next_deadline(&self) -> Duration {
        let running = self.running.as_ref().filter(|_| !self.is_paused);
        running.map_or(Duration::MAX, |running| running.process.next_deadline())
    }

    pub(super) fn run(&mut self, is_tick: bool, network: &mut Network) {
        let has_work = |running: &Running| is_tick || running.process.has_work();
        if self.is_paused || !self.running.as_ref().is_some_and(has_work) {
            return;
        }
        self.enter(network);
        let running = self.running.as_mut().unwrap();
        running.process.run(is_tick);
        if running.life.is_finished() {
            threads::set_in_main(false);
            self.exit = (&mut running.life).now_or_never().map(Result::unwrap);
            self.kill(network);
        }
    }
}
