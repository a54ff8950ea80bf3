//! A network namespace of the test's own, where the kernel thins links and drops packets. It needs
//! root.
//!
//! The namespace has only loopback. Every node has an address of its own there, so a link is chosen
//! by address and port.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::faults::succeed;
use crate::{Process, wait_until};

pub struct Namespace {
    links: u32,
}

/// The packets that go to a listening `HOST:PORT`, or that come from it.
#[derive(Clone, Copy)]
pub enum Packets<'a> {
    To(&'a str),
    From(&'a str),
}

fn run(line: &str) -> String {
    let (program, arguments) = line.split_once(' ').unwrap();
    succeed(Command::new(program).args(arguments.split(' ')))
}

impl Namespace {
    /// Moves this thread into a new namespace for good, and so all that it starts from now on.
    /// The test's runtime must have no other thread.
    pub async fn enter() -> Self {
        let mut holder =
            Process::spawn(Command::new("unshare").args(["--net", "sh", "-c", "echo made; cat"]));
        wait_until("a new namespace", async || {
            assert!(holder.is_running(), "{}", holder.stderr());
            holder.stdout().contains("made")
        })
        .await;
        let namespace = File::open(format!("/proc/{}/ns/net", holder.id())).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        run("ip link set lo mtu 1500 gso_max_size 1500 up");
        run("tc qdisc add dev lo root handle 1: htb");
        Self { links: 0 }
    }

    /// Gives these packets a link of their own, with a router's quarter second of buffer.
    pub fn thin_link(&mut self, packets: Packets<'_>, kbit_per_second: u32) {
        self.links += 1;
        let class = format!("1:{}", self.links);
        let (host_field, port_field, address) = match packets {
            Packets::To(address) => ("dst", "dport", address),
            Packets::From(address) => ("src", "sport", address),
        };
        let (host, port) = address.split_once(':').unwrap();
        run(&format!(
            "tc class add dev lo parent 1: classid {class} htb rate {kbit_per_second}kbit quantum 1514"
        ));
        run(&format!("tc qdisc add dev lo parent {class} bfifo limit {}", kbit_per_second * 32));
        run(&format!(
            "tc filter add dev lo parent 1: protocol ip u32 match ip {host_field} {host} \
             match ip {port_field} {port} 0xffff flowid {class}"
        ));
    }

    /// What all the thin links have carried, with the packets' headers.
    pub fn carried_bytes(&self) -> u64 {
        let statistics = run("tc -s class show dev lo");
        let counts = statistics.split("Sent ").skip(1);
        counts.map(|count| count.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// From now on, packets to this host vanish.
    pub fn drop_packets_to(&self, host: &str) {
        self.drop_packets(&format!("ip daddr {host}"));
    }

    /// Does what a firewall does when it forgets the connections to a `HOST:PORT`: their packets
    /// vanish, and new connections work. Returns how many there were.
    pub fn forget_connections_to(&self, address: &str) -> usize {
        let connections =
            run(&format!("ss --no-header --tcp --numeric state established dst {address}"));
        for connection in connections.lines() {
            let caller = connection.split_whitespace().nth(2).unwrap();
            let port = caller.rsplit(':').next().unwrap();
            self.drop_packets(&format!("tcp sport {port}"));
            self.drop_packets(&format!("tcp dport {port}"));
        }
        connections.lines().count()
    }

    fn drop_packets(&self, selector: &str) {
        run("nft add table ip test");
        run("nft add chain ip test input { type filter hook input priority 0 ; }");
        run(&format!("nft add rule ip test input {selector} drop"));
    }
}
