//! The connections to the other members, and what is known of their health.
//!
//! This is the shard's lowest layer. Raft, repair and forwarding all reach another node through the
//! same [`Peer`], so what one of them learns, such as a new address or a full disk, holds for all.
//! [`Peers`] keeps one `Peer` for each node id.
//!
//! Each peer has two connections, so that a heartbeat or a vote never waits behind megabytes of
//! entries. The nodes also *greet* each other about once a second. That keeps the connection for votes
//! open, and tells each node the others' clocks and settings.
//!
//! An address does not show who answers there. So each call names the cluster and the node that it is
//! meant for: see [`header`].

mod clocks;
mod dial;
mod forward;
pub mod header;
mod peer;

use std::collections::{BTreeMap, HashMap};

pub use clocks::StrayClock;
pub use dial::Dialer;
pub use forward::{ForwardError, ForwardedAnswers};
use futures_util::future::join_all;
use header::ClusterId;
use parking_lot::Mutex;
pub(crate) use peer::Greeting;
pub use peer::{Discovery, Peer, answer_within};
use raftlog_runtime::timing::Timing;
use raftlog_state::stored::Member;
use raftlog_state::version::SharedVersion;

use crate::peer_api::Empty;

pub struct Peers {
    pub cluster_id: ClusterId,
    dialer: Dialer,
    /// `--cluster` says how *this* node reaches the founders, for as long as they keep their
    /// addresses. The key is a founder's name and the address that it was founded with.
    address_overrides: BTreeMap<(String, String), String>,
    /// By node id. A peer stays for as long as it is in the roster or in use.
    known: Mutex<HashMap<u64, Peer>>,
    roster: Mutex<Vec<Peer>>,
}

impl Peers {
    /// `listed` is `--cluster`: peer addresses by name.
    pub fn new(
        cluster_id: ClusterId,
        initial_members: &[Member],
        listed: &BTreeMap<String, String>,
        dialer: Dialer,
    ) -> Self {
        let address_override = |Member { name, peer_address, .. }: &Member| {
            let founder = (name.clone(), peer_address.clone());
            Some((founder, listed.get(name)?.clone()))
        };
        Self {
            cluster_id,
            dialer,
            address_overrides: initial_members.iter().filter_map(address_override).collect(),
            known: Mutex::default(),
            roster: Mutex::default(),
        }
    }

    #[cfg(any(test, feature = "test-support"))]
    pub fn for_test() -> std::sync::Arc<Self> {
        let cluster_id = ClusterId::parse("abc").unwrap();
        Self::new(cluster_id, &[], &BTreeMap::new(), Dialer::for_test()).into()
    }

    pub(crate) fn timing(&self) -> &Timing {
        &self.dialer.timing
    }

    /// The cluster version that this node names in its calls.
    pub(crate) fn active_version(&self) -> &SharedVersion {
        &self.dialer.active_version
    }

    pub(crate) fn is_any_full(&self) -> bool {
        self.known.lock().values().any(|peer| peer.disk().is_some_and(|disk| disk.is_full))
    }

    /// The other members, as the leader last told them. They are known before Raft runs.
    pub fn roster(&self) -> Vec<Peer> {
        self.roster.lock().clone()
    }

    pub fn set_roster(&self, members: &[Member], own_id: u64) {
        let others = members.iter().filter(|member| member.node_id != own_id);
        *self.roster.lock() = others.map(|member| self.get(member)).collect();
        self.known.lock().retain(|_, peer| peer.is_shared());
        self.dialer.env.clock().keep_only(|name| members.iter().any(|member| member.name == name));
    }

    /// Keeps the connections for votes open, so that a failover need not first find them dead, or
    /// look a name up. The same greetings bring the members' clocks and settings.
    pub(crate) async fn keep_connected(self: std::sync::Arc<Self>, own_name: String) {
        let mut known_strays = Vec::new();
        loop {
            join_all(self.roster().iter().map(|peer| peer.greet(&self.dialer.env))).await;
            let strays = self.stray_clocks(&own_name);
            for stray in strays.iter().filter(|stray| !known_strays.contains(&stray.name)) {
                tracing::warn!("{stray}: set it right, with NTP for instance");
            }
            known_strays = strays.into_iter().map(|stray| stray.name).collect();
            tokio::time::sleep(self.timing().ping_interval).await;
        }
    }

    pub fn stray_clocks(&self, own_name: &str) -> Vec<StrayClock> {
        let clock_of = |peer: Peer| Some((peer.name.clone(), peer.clock_ahead_ms()?));
        let others = self.roster().into_iter().filter_map(clock_of);
        let own_ahead_ms = 0;
        clocks::strays(others.chain([(own_name.to_owned(), own_ahead_ms)]).collect())
    }

    pub(crate) fn by_id(&self, node_id: u64) -> Option<Peer> {
        self.known.lock().get(&node_id).cloned()
    }

    /// The peer for a member, as the membership has that member. A changed address takes effect.
    pub fn get(&self, member: &Member) -> Peer {
        let mut known = self.known.lock();
        let new = || Peer::new(&self.dialer, &self.cluster_id, member, self.address_of(member));
        let peer = known.entry(member.node_id).or_insert_with(new);
        if peer.record_address(&member.peer_address) {
            peer.move_to(&self.dialer, self.address_of(member));
        }
        peer.clone()
    }

    /// Notes where a member says that it is. Without that, a majority that has moved could never
    /// elect the leader who would record it. Returns false if the caller is a copy of a node
    /// that still answers at its old address.
    pub(crate) async fn hear_from(&self, member: &Member) -> bool {
        let address = self.address_of(member);
        let moved = self.by_id(member.node_id).filter(|peer| peer.address() != address);
        let Some(peer) = moved else { return true };
        let answer =
            answer_within(self.timing().round_trip, peer.discovery().hello(Empty {})).await;
        let at_old_address = answer.ok().and_then(|introduction| introduction.member);
        let is_copy =
            at_old_address.is_some_and(|other| other.node_id == member.node_id && other != *member);
        if !is_copy {
            peer.move_to(&self.dialer, address);
        }
        !is_copy
    }

    fn address_of<'a>(&'a self, Member { name, peer_address, .. }: &'a Member) -> &'a str {
        self.address_overrides.get(&(name.clone(), peer_address.clone())).unwrap_or(peer_address)
    }
}
