//! How full the table of positions is, and when it refuses to grow.
//!
//! At its limits the table is only *short*, which makes the leader look for groups to expire. Refusals begin
//! somewhat above the limits, and for a new Kafka group sooner than for any other. So a flood of new Kafka
//! groups cannot take the room that the groups in use need.

use crate::outcome::Refusal;
use crate::size::Size;
use crate::stored::Limits;

/// How far the table may pass its limits for a new Kafka group.
pub(super) const NEWCOMER_SLACK_PERCENT: u64 = 5;
/// How far the table may pass its limits for any other group.
pub(super) const RESERVE_SLACK_PERCENT: u64 = 20;

/// The limits before version 3, which nothing may pass.
const POSITIONS_BEFORE_V3: Size = Size::new("positions", 100_000, 40);
const METADATA_BYTES_BEFORE_V3: usize = 16 << 20;

/// What the table holds, or what a group's expiry would free.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) positions: u64,
    pub(super) groups: u64,
    pub(super) owners: u64,
    pub(super) metadata_bytes: u64,
}

/// Reads one of the fields.
type Figure = fn(Usage) -> u64;

impl Usage {
    pub(super) fn without(self, freed: Self) -> Self {
        Self {
            positions: self.positions - freed.positions,
            groups: self.groups - freed.groups,
            owners: self.owners - freed.owners,
            metadata_bytes: self.metadata_bytes - freed.metadata_bytes,
        }
    }

    /// The refusal for a figure that `matters`, and is beyond its limit by more than the slack.
    pub(super) fn excess(
        self,
        limits: &Limits,
        slack_percent: u64,
        matters: impl Fn(Figure) -> bool,
    ) -> Option<Refusal> {
        let is_beyond = |figure: Figure, limit: u64| {
            figure(self) > limit + limit * slack_percent / 100 && matters(figure)
        };
        if is_beyond(|usage| usage.positions, limits.positions)
            || is_beyond(|usage| usage.groups, limits.positions)
            // Each position may have an owner, and each group's membership one more.
            || is_beyond(|usage| usage.owners, 2 * limits.positions)
        {
            return Some(Refusal::TooManyPositions { limit: limits.positions as usize });
        }
        is_beyond(|usage| usage.metadata_bytes, limits.metadata_bytes)
            .then_some(Refusal::TooMuchMetadata { limit: limits.metadata_bytes as usize })
    }

    pub(super) fn excess_before_v3(self) -> Option<Refusal> {
        if self.positions > POSITIONS_BEFORE_V3.get() as u64 {
            return Some(Refusal::TooManyPositions { limit: POSITIONS_BEFORE_V3.get() });
        }
        (self.metadata_bytes > METADATA_BYTES_BEFORE_V3 as u64)
            .then_some(Refusal::TooMuchMetadata { limit: METADATA_BYTES_BEFORE_V3 })
    }

    pub(super) fn is_short(self, limits: &Limits) -> bool {
        self.is_short_in(limits, |_| true)
    }

    /// Whether a figure that `matters` is beyond its limit.
    pub(super) fn is_short_in(self, limits: &Limits, matters: impl Fn(Figure) -> bool) -> bool {
        let no_slack = 0;
        self.excess(limits, no_slack, matters).is_some()
    }
}
