//! The connections to the other members.
//!
//! [`Peers`] holds one [`Peer`] for each other member,
//! with its connections and what is known of its health. `header.rs` says how a call between nodes
//! names its recipient, and why it must.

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
    /// addresses. By a founder's name and the address that it was founded with.
    address_overrides: BTreeMap<(String, String), String>,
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
            Some(((name.clone(), peer_address.clone()), listed.get(name)?.clone()))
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

    /// The cluster version that calls to them name.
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
    /// look a name up. On the way it learns the members' clocks and settings.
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
        let others = self
            .roster()
            .into_iter()
            .filter_map(|peer| Some((peer.name.clone(), peer.clock_ahead_ms()?)));
        clocks::strays(others.chain([(own_name.to_owned(), 0)]).collect())
    }

    pub(crate) fn by_id(&self, node_id: u64) -> Option<Peer> {
        self.known.lock().get(&node_id).cloned()
    }

    /// `member` is as the membership has it.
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
    /// elect the leader who would record it. Returns false if it is a copy of a node that still
    /// answers at its old address.
    pub(crate) async fn hear_from(&self, member: &Member) -> bool {
        let address = self.address_of(member);
        let moved = self.by_id(member.node_id).filter(|peer| peer.address() != address);
        let Some(peer) = moved else { return true };
        let answer =
            answer_within(self.timing().round_trip, peer.discovery().hello(Empty {})).await;
        let there = answer.ok().and_then(|introduction| introduction.member);
        let is_copy =
            there.is_some_and(|there| there.node_id == member.node_id && there != *member);
        if !is_copy {
            peer.move_to(&self.dialer, address);
        }
        !is_copy
    }

    fn address_of<'a>(&'a self, Member { name, peer_address, .. }: &'a Member) -> &'a str {
        self.address_overrides.get(&(name.clone(), peer_address.clone())).unwrap_or(peer_address)
    }
}
