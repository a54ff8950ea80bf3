//! The wires between the hosts. The TCP at each end is turmoil's.
//!
//! A segment that a link loses is not dropped. It is offered again after a timeout that doubles, and
//! holds up those behind it, which is what the two ends of a real connection would see.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use turmoil_net::{
    EnterGuard, HostId, KernelConfig, Net, Packet, TcpFlags, TcpSegment, Transport, netstat,
};

use super::{clock, random};

pub const KAFKA_PORT: u16 = 7300;
pub const ROCKETMQ_PORT: u16 = 7800;
pub const CLIENT_PORT: u16 = 7400;
pub const PEER_PORT: u16 = 7500;
pub const HTTP_PORT: u16 = 7600;

/// Linux's shortest.
const RETRANSMISSION_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_DOUBLINGS: u32 = 4;
const HELD_POLL: Duration = Duration::from_millis(1);

/// The hosts are numbered from 0, and their addresses from 10.0.0.1.
pub fn address_of(host: usize) -> IpAddr {
    Ipv4Addr::new(10, 0, 0, host as u8 + 1).into()
}

fn host_at(address: IpAddr) -> usize {
    let IpAddr::V4(address) = address else { unreachable!("no host has IPv6") };
    usize::from(address.octets()[3]) - 1
}

/// What can be wrong with one direction between two hosts.
#[derive(Clone, Copy, Debug)]
pub enum Impairment {
    /// The share of the segments that are lost. All of them, in a partition.
    Loss(f64),
    /// New connections are refused, as by a firewall.
    Refusal,
    Delay(Duration),
    /// In bytes a second.
    Rate(u32),
    /// Only what a server sends to its callers is held, and it arrives as soon as that ends.
    HeldAnswers,
}

/// The links that one fault affects.
pub struct Rule {
    /// From and to.
    pub links: Vec<(usize, usize)>,
    pub impairment: Impairment,
}

/// How a host's kernel treats what arrives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Listening,
    /// Its process is dead, so it refuses connections.
    Refusing,
    /// It has no power, and answers nothing.
    Silent,
}

/// One direction of a connection.
type Flow = (SocketAddr, SocketAddr);

#[derive(Default)]
struct InFlight {
    /// Each with the earliest time of its arrival.
    segments: VecDeque<(Duration, Packet)>,
    /// How often the first has been lost.
    losses: u32,
}

pub struct Network {
    kernels: EnterGuard,
    ids: Vec<HostId>,
    latency: Duration,
    pub presence: Vec<Presence>,
    /// By a number that the owner of each chooses.
    pub rules: BTreeMap<usize, Rule>,
    flows: BTreeMap<Flow, InFlight>,
    /// When the first segment of each flow is next offered.
    arrivals: BinaryHeap<Reverse<(Duration, Flow)>>,
    /// When each thin link will have sent what it has queued.
    busy_until: BTreeMap<(usize, usize), Duration>,
    traffic: DefaultHasher,
}

impl Network {
    pub fn new(hosts: usize, latency: Duration, segment_bytes: u32) -> Self {
        let config = KernelConfig::default().mtu(segment_bytes).retx_threshold(u32::MAX);
        // A full buffer would drop data that nobody sends again.
        let mut net = Net::with_config(config.recv_buf_cap(usize::MAX));
        let ids = (0..hosts).map(|host| net.add_host(address_of(host))).collect();
        Self {
            kernels: net.enter(),
            ids,
            latency,
            presence: vec![Presence::Refusing; hosts],
            rules: BTreeMap::new(),
            flows: BTreeMap::new(),
            arrivals: BinaryHeap::new(),
            busy_until: BTreeMap::new(),
            traffic: DefaultHasher::new(),
        }
    }

    /// Sockets belong to this host until another is entered.
    pub fn enter(&self, host: usize) {
        self.kernels.set_current(self.ids[host]);
    }

    /// Of the time, ends and size of every segment so far.
    pub fn digest(&self) -> u64 {
        self.traffic.finish()
    }

    /// Whether any segment is still being held up by a fault.
    pub fn is_backed_up(&self) -> bool {
        let soon = clock::now() + 2 * self.latency;
        let is_late = |flow: &InFlight| flow.segments.iter().any(|(arrival, _)| *arrival > soon);
        self.flows.values().any(|flow| flow.losses > 0 || is_late(flow))
    }

    pub fn next_arrival(&self) -> Duration {
        self.arrivals.peek().map_or(Duration::MAX, |Reverse((time, _))| *time)
    }

    /// Ends a host's connections to the hosts that `is_affected` picks, and tells none of those.
    /// Each finds out when it next sends.
    pub fn reset_connections(&self, host: usize, is_affected: impl Fn(usize) -> bool) {
        self.reset_where(host, |peer| is_affected(host_at(peer.ip())));
    }

    /// The same for just the connections that `callers` have made to `callee`.
    pub fn reset_calls(&self, callers: &[usize], callee: usize) {
        let port = SocketAddr::new(address_of(callee), PEER_PORT);
        callers.iter().for_each(|&caller| self.reset_where(caller, |peer| *peer == port));
    }

    fn reset_where(&self, host: usize, is_affected: impl Fn(&SocketAddr) -> bool) {
        for socket in netstat(address_of(host)).entries {
            if let Some(peer) = socket.peer.filter(&is_affected) {
                self.kernels.deliver(reset((peer, socket.local)));
            }
        }
    }

    /// Puts what the hosts have sent on the wires.
    pub fn collect(&mut self) {
        let mut packets = Vec::new();
        self.kernels.egress_all(&mut packets);
        packets.into_iter().for_each(|packet| self.send(packet));
    }

    fn send(&mut self, packet: Packet) {
        let flow = flow_of(&packet);
        let link = (host_at(packet.src), host_at(packet.dst));
        (clock::now(), flow, packet.size()).hash(&mut self.traffic);
        let mut arrival = clock::now() + self.latency.mul_f32(random::within(1.0..2.0));
        for impairment in impairments(&self.rules, link) {
            match impairment {
                Impairment::Delay(delay) => arrival += delay.mul_f32(random::within(0.8..1.2)),
                Impairment::Rate(rate) => {
                    let busy_until = self.busy_until.entry(link).or_default();
                    *busy_until = clock::now().max(*busy_until)
                        + Duration::from_secs(packet.size().into()) / rate;
                    arrival += *busy_until - clock::now();
                }
                _ => {}
            }
        }
        let in_flight = self.flows.entry(flow).or_default();
        if in_flight.segments.is_empty() {
            self.arrivals.push(Reverse((arrival, flow)));
        }
        in_flight.segments.push_back((arrival, packet));
    }

    /// Hands each host the segments that have reached it by now.
    pub fn deliver(&mut self) {
        while self.next_arrival() <= clock::now() {
            let Reverse((_, flow)) = self.arrivals.pop().unwrap();
            let mut in_flight = self.flows.remove(&flow).unwrap();
            let next = match self.offer(flow, &mut in_flight) {
                Err(wait) => Some(clock::now() + wait),
                Ok(()) => in_flight.segments.front().map(|(arrival, _)| *arrival),
            };
            if let Some(next) = next {
                self.arrivals.push(Reverse((next, flow)));
                self.flows.insert(flow, in_flight);
            }
        }
    }

    /// Takes a flow's first segment off the wire, or says how long it must wait.
    fn offer(&mut self, (from, to): Flow, in_flight: &mut InFlight) -> Result<(), Duration> {
        let link = (host_at(from.ip()), host_at(to.ip()));
        let presence = self.presence[link.1];
        let mut is_lost = presence == Presence::Silent;
        let mut is_refused = presence == Presence::Refusing;
        for impairment in impairments(&self.rules, link) {
            match impairment {
                Impairment::Loss(share) => is_lost |= random::chance(share),
                Impairment::Refusal => is_refused = true,
                Impairment::HeldAnswers if from.port() <= HTTP_PORT => return Err(HELD_POLL),
                _ => {}
            }
        }
        let TcpFlags { syn, ack, .. } = segment_of(&in_flight.segments[0].1).flags;
        let is_call = syn && !ack;
        if is_lost && !is_call {
            in_flight.losses += 1;
            return Err(RETRANSMISSION_TIMEOUT * 2_u32.pow(MAX_DOUBLINGS.min(in_flight.losses - 1)));
        }
        in_flight.losses = 0;
        let (_, packet) = in_flight.segments.pop_front().unwrap();
        match (is_lost, is_call && is_refused) {
            // The caller gives up before its kernel would try again.
            (true, _) => {}
            (false, true) => self.send(reset((to, from))),
            (false, false) => self.kernels.deliver(packet),
        }
        Ok(())
    }
}

fn impairments(
    rules: &BTreeMap<usize, Rule>,
    link: (usize, usize),
) -> impl Iterator<Item = Impairment> {
    rules.values().filter(move |rule| rule.links.contains(&link)).map(|rule| rule.impairment)
}

fn segment_of(packet: &Packet) -> &TcpSegment {
    let Transport::Tcp(segment) = &packet.payload else { unreachable!("nothing sends UDP") };
    segment
}

fn flow_of(packet: &Packet) -> Flow {
    let segment = segment_of(packet);
    ((packet.src, segment.src_port).into(), (packet.dst, segment.dst_port).into())
}

fn reset((from, to): Flow) -> Packet {
    let segment = TcpSegment {
        src_port: from.port(),
        dst_port: to.port(),
        seq: 0,
        ack: 0,
        flags: TcpFlags { rst: true, ..TcpFlags::default() },
        window: 0,
        payload: Default::default(),
    };
    Packet { src: from.ip(), dst: to.ip(), ttl: 64, payload: Transport::Tcp(segment) }
}
