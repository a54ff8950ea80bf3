//! The messages and services of `proto/peer.proto`: what nodes say to each other.

use raftlog_state::version::Version;

tonic::include_proto!("raftlog.peer");

impl Versions {
    pub fn of_this_build(active: Version, marker: Version) -> Self {
        // A node's calls name the oldest version that it serves, even before a leader has raised a
        // log of version 1 to that. The marker tells whether one has.
        let active = if active == Version::OLDEST_SERVED { active.min(marker) } else { active };
        Self { active: active.to_field(), marker: marker.to_field(), max: Version::MAX.to_field() }
    }
}

impl From<GroupRefusal> for GroupAnswer {
    fn from(refusal: GroupRefusal) -> Self {
        Self { refusal: refusal.into(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reported(active: Version, marker: Version) -> Version {
        Version::from_field(Versions::of_this_build(active, marker).active)
    }

    #[test]
    fn a_log_of_version_1_is_reported_as_that_until_it_is_raised() {
        assert_eq!(reported(Version::OLDEST_SERVED, Version::FIRST), Version::FIRST);
        assert_eq!(reported(Version::OLDEST_SERVED, Version::SECOND), Version::SECOND);
    }

    #[test]
    fn a_new_cluster_reports_its_version_before_its_first_election() {
        assert_eq!(reported(Version::MAX, Version::FIRST), Version::MAX);
    }
}
