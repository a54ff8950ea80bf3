//! The messages and services of `proto/peer.proto`: what nodes say to each other.

use raftlog_state::version::Version;

tonic::include_proto!("raftlog.peer");

impl Versions {
    pub fn of_this_build(active: Version, marker: Version) -> Self {
        Self { active: active.to_field(), marker: marker.to_field(), max: Version::MAX.to_field() }
    }
}

impl From<GroupRefusal> for GroupAnswer {
    fn from(refusal: GroupRefusal) -> Self {
        Self { refusal: refusal.into(), ..Self::default() }
    }
}
