//! Which cluster version an entry needs, and what raising the version does to the state.
//!
//! An older binary drops a field that it does not know, and would apply the entry differently. So this
//! file lists what each released version has, and counts everything else as the newest version's. A leader
//! proposes an entry only once the entry's version is active.

use raftlog_core::LogIndex;

use crate::entry::command::Command;
use crate::entry::kind::{
    APPEND, APPENDS, ATOMIC_APPENDS, BLANK, BOUNDARY, CONTROL, DELIVER, DELIVERIES,
    EXTENDED_APPEND, LEASE_BATCH, MEMBERSHIP, MOVE, MOVED_BATCHES, RELOCATE, RELOCATIONS,
    TRANSACTION,
};
use crate::stored::control::Kind;
use crate::stored::{
    Cleaning, CommittedOffset, TopicChange, TopicSettings, Trim, Upgrade, topic_change,
};
use crate::version::Version;
use crate::{ShardState, limits, v1};

/// The oldest version whose binaries understand the entry.
pub fn version_of(body: &[u8]) -> Version {
    match body.first() {
        Some(&(BLANK | MEMBERSHIP | APPEND | DELIVER | RELOCATE)) => Version::FIRST,
        Some(&(MOVE | BOUNDARY | EXTENDED_APPEND | TRANSACTION | LEASE_BATCH)) => Version::SECOND,
        Some(&(APPENDS | DELIVERIES | RELOCATIONS | ATOMIC_APPENDS | MOVED_BATCHES)) => {
            Version::THIRD
        }
        _ => control_in(body).as_ref().map_or(Version::MAX, version_of_control),
    }
}

/// The version that must be active before a leader proposes the entry.
pub fn version_required_by(body: &[u8]) -> Version {
    match control_in(body) {
        Some(Kind::RaiseVersion(_) | Kind::Upgrade(_)) => Version::FIRST,
        Some(control) => version_of_control(&control),
        None => version_of(body),
    }
}

fn control_in(body: &[u8]) -> Option<Kind> {
    if body.first() != Some(&CONTROL) {
        return None;
    }
    match Command::parse(body) {
        Ok(Command::Control(control)) => Some(control),
        _ => None,
    }
}

/// The oldest version whose binaries understand the control entry.
pub fn version_of_control(control: &Kind) -> Version {
    match control {
        Kind::RaiseVersion(version) | Kind::Upgrade(Upgrade { version, .. }) => {
            Version::from_field(*version)
        }
        Kind::Tick(_)
        | Kind::Trim(Trim { last_origin: None, .. })
        | Kind::Commit(CommittedOffset { partition_id: None, .. }) => Version::FIRST,
        Kind::Commit(_)
        | Kind::DeleteGroup(_)
        | Kind::Cancel(_)
        | Kind::AutoCreate(_)
        | Kind::CommitMany(_)
        | Kind::Generation(_) => Version::SECOND,
        Kind::ChangeSubscription(change) if change.owner.is_empty() => Version::SECOND,
        Kind::ChangeTopic(change) if *change == as_in_version_2(change) => Version::SECOND,
        Kind::ChangeTopic(_)
        | Kind::ChangeSubscription(_)
        | Kind::TakeOwnership(_)
        | Kind::ExpireGroups(_)
        | Kind::DropUnsettled(_)
        | Kind::Trim(_)
        | Kind::ChangeArchive(_)
        | Kind::ReleaseCluster(_)
        | Kind::GiveUpFile(_) => Version::THIRD,
    }
}

/// What a binary of version 2 makes of the change.
fn as_in_version_2(change: &TopicChange) -> TopicChange {
    let known = |settings: &TopicSettings| TopicSettings {
        partitions: settings.partitions,
        has_own_retention: settings.has_own_retention,
        max_age_ms: settings.max_age_ms,
        max_bytes: settings.max_bytes,
        keep_tombstones_ms: settings.keep_tombstones_ms,
        kafka: settings.kafka,
        ..TopicSettings::default()
    };
    let kind = change.kind.as_ref().map(|kind| match kind {
        topic_change::Kind::Create(settings) => topic_change::Kind::Create(known(settings)),
        topic_change::Kind::Update(settings) => topic_change::Kind::Update(known(settings)),
        other => other.clone(),
    });
    let name = change.name.clone();
    TopicChange { name, revision: change.revision, kind, ..TopicChange::default() }
}

/// The entry that makes a version the active one.
pub fn raise_to(version: Version) -> Kind {
    if version < Version::THIRD {
        return Kind::RaiseVersion(version.number());
    }
    Kind::Upgrade(Upgrade { version: version.number(), limits: Some(limits::for_upgrade()) })
}

impl ShardState {
    /// This kind of entry raises the version no further than to 2.
    pub(crate) fn raise_version(&mut self, entry: LogIndex, number: u32) {
        if v1::is_ended_by_raise(self.version, Version::from_field(number)) {
            let start = self.live_start().0;
            self.cleaning = Cleaning { raised_at: entry.0, start, ..Cleaning::default() };
            self.retained_bytes.mark(entry);
            self.version = Version::SECOND;
        }
    }

    /// Takes each step that lies between the active version and the new one.
    pub(crate) fn upgrade(&mut self, entry: LogIndex, upgrade: &Upgrade) {
        self.raise_version(entry, upgrade.version);
        if self.version == Version::SECOND {
            self.retained_bytes = Default::default();
            self.upgrade_producers();
            self.positions.upgrade(entry);
            self.stop_compacting_dead_letters(entry);
            self.begin_deadlines(entry);
        }
        self.version = self.version.max(Version::from_field(upgrade.version));
        self.limits = upgrade.limits.unwrap_or(self.limits);
    }
}
