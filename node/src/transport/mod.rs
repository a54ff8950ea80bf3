//! The other members, and how this node reaches them.

mod dial;
mod header;
mod peer;

use std::collections::{BTreeMap, HashMap};

pub use dial::Dialer;
pub use header::{PeerHeader, PeerInterceptor, VersionCheck, check_caller_supports};
use parking_lot::Mutex;
pub use peer::{Discovery, Peer, cause_of};
use raftlog_proto::limits;

use crate::types::pb::stored::{BootstrapRecord, Member};
use crate::types::version::SharedVersion;

pub const MESSAGE_BYTES: usize = limits::MESSAGE_BYTES;
/// Several times what a state at all its limits takes.
pub const MAX_SNAPSHOT_BYTES: usize = 256 << 20;

pub struct Peers {
    pub cluster_id: String,
    dialer: Dialer,
    /// `--cluster` says how *this* node reaches the founders, for as long as they keep their
    /// addresses. By a founder's name and the address that it was founded with.
    address_overrides: BTreeMap<(String, String), String>,
    known: Mutex<HashMap<u64, Peer>>,
    roster: Mutex<Vec<Peer>>,
}

impl Peers {
    pub fn new(
        founding: &BootstrapRecord,
        listed: &BTreeMap<String, String>,
        dialer: Dialer,
    ) -> Self {
        let detour = |Member { name, peer_address, .. }: &Member| {
            Some(((name.clone(), peer_address.clone()), listed.get(name)?.clone()))
        };
        let (known, roster) = Default::default();
        let address_overrides = founding.founders.iter().filter_map(detour).collect();
        Self { cluster_id: founding.cluster_id.clone(), dialer, address_overrides, known, roster }
    }

    /// The cluster version that calls to them name.
    pub fn active_version(&self) -> &SharedVersion {
        &self.dialer.active_version
    }

    pub fn is_any_full(&self) -> bool {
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
    }

    pub fn by_id(&self, node_id: u64) -> Option<Peer> {
        self.known.lock().get(&node_id).cloned()
    }

    /// `member` is as the membership has it.
    pub fn get(&self, member: &Member) -> Peer {
        let mut known = self.known.lock();
        let new = || Peer::new(&self.dialer, &self.cluster_id, member, self.address_of(member));
        let peer = known.entry(member.node_id).or_insert_with(new);
        if peer.is_news(&member.peer_address) {
            peer.move_to(&self.dialer, self.address_of(member));
        }
        peer.clone()
    }

    /// Notes where a member says that it is. Without that, a majority that has moved could never
    /// elect the leader who would record it. Returns false if it is a copy of a node that still
    /// answers at its old address.
    pub async fn hear_from(&self, member: &Member) -> bool {
        let (peer, address) = (self.by_id(member.node_id), self.address_of(member));
        let Some(peer) = peer.filter(|peer| peer.address() != address) else { return true };
        let there = crate::seeds::hello(peer.discovery()).await.ok().and_then(|it| it.member);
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
