//! The cleaner frees the start of the log. This file decides when it works, and how far it goes.
//!
//! All topics share one log, and only its start can be deleted. So the cleaner has what still lives there taken to the
//! archive (`archiving.rs`), and passes the entries with *moves* (`moves.rs`). Each node then deletes its own files
//! (`raft/purge.rs`). Entries at the start in which nothing lives cost one empty move, and are passed as soon as they
//! are hidden. Going further means copying, which needs a reason.
//!
//! # How far it cleans
//!
//! A *survey* measures the live and the dead bytes in each part of the log. A *pass* then frees everything before one
//! end, which is chosen for one of four reasons.
//!
//! - **It pays.** At least a segment is dead before the end, and the hidden records there take a sixth of what lives,
//!   or all that is dead takes as much as what lives. Of such ends, the cleaner takes the one that gains most.
//! - **A disk is short.** Half a segment and a sixteenth are then enough. With a bucket, the oldest segments go there
//!   even if nothing in them is dead.
//! - **The disk is full.** If appends are refused for space and no end pays, the cleaner takes the nearest end with half
//!   a segment of dead bytes before it, whatever must be copied.
//! - **There is a goal** (`goals.rs`). The cleaner then goes at least that far, whatever must be copied.
//!
//! Where there is no room for files, or the cluster is not at version 3 yet, the moves hold what lives. That must be
//! copied again by the next pass, so it pays only if the dead bytes are at least as many as the live ones.
//!
//! # When it surveys
//!
//! A survey reads the log's whole index, and for moves its compacted records too, so the cleaner is sparing
//! with surveys. For a goal it surveys at once. Otherwise it needs a full disk, or else a segment's worth
//! of log and a chance that copying pays (see [`copy_limit`]).
//!
//! A survey that leads to no pass is followed by a pause of 100 times as long as it took, and at least a
//! second. The pause is only 3 times as long if the log has grown by much meanwhile, if the disk has
//! filled up, or if more has been hidden on a full disk.
//!
//! # Waiting for room
//!
//! A move takes space before it frees any. So no survey begins without room for a move, and a pass that
//! runs out of room waits a few seconds for a purge, and then ends. A pass also waits while more than two
//! cleaned segments are still on the disk, so that it needs little room however far it goes.

mod archiving;
mod goals;
mod moves;
mod v2;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use goals::{goal, set_boundary_if_due};
use moves::{check_room_for_a_move, commit_move, run_pass};
use raftlog_core::LogIndex;
use raftlog_runtime::env::Instant;
use raftlog_state::ShardState;
use raftlog_state::entry::moves::MoveWriter;
use raftlog_state::version::Version;
use raftlog_store::archive::SMALL_FILE_BYTES;
use raftlog_store::cleaner::{Pass, Survey, SurveyError, first_live_entry};
use raftlog_store::unreadable::Unreadable;
use tokio::time::sleep;

use crate::Shard;
use crate::leader::archive::{Archiver, Setback};
use crate::leader::{LeaderJob, repair};
use crate::propose::Class;

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// The pause between two surveys is this many times what one takes, unless the log grows quickly.
const SURVEY_PAUSE_FACTOR: u32 = 100;
const MIN_SURVEY_PAUSE: Duration = Duration::from_secs(1);
const SHORT_SURVEY_PAUSE_FACTOR: u32 = 3;
/// How many segments go to the bucket at a time, to make room.
const EVICTED_SEGMENTS: usize = 4;
/// After a file has found no room, the cleaner makes do with moves for this long.
const MOVES_ONLY: Duration = Duration::from_secs(10);
const SETBACK_PAUSE: Duration = Duration::from_secs(1);
/// On a full disk, a segment's size divided by this is worth freeing at any cost.
const WORTHWHILE_DIVISOR: u64 = 2;
/// The copy limit that allows any end.
const NO_LIMIT: LogIndex = LogIndex(u64::MAX);

pub(super) struct Cleaner {
    archiver: Arc<Archiver>,
    /// When a file last found no room.
    lacked_room_at: Option<Instant>,
    /// The last search for dead entries that found none, from the live start to [`hidden_before`].
    /// Another can find none either, until one of those two moves.
    searched_in_vain: Option<Range<LogIndex>>,
    /// `None` after a pass, so that the next survey need not wait.
    last_survey: Option<LastSurvey>,
    has_warned_of_room: bool,
}

struct LastSurvey {
    ended: Instant,
    took: Duration,
    /// The entry after the last that was surveyed.
    end: LogIndex,
    /// How many more bytes could die before the log is twice what lives.
    slack_bytes: u64,
    /// The value of [`hidden_before`], if appends were being refused for space.
    while_full: Option<LogIndex>,
}

impl LeaderJob for Cleaner {
    async fn step(&mut self, shard: &Arc<Shard>) {
        if let Err(unreadable) = self.clean(shard).await {
            repair(shard, unreadable).await;
        }
        sleep(CHECK_INTERVAL).await;
    }
}

impl Cleaner {
    pub fn new(archiver: Arc<Archiver>) -> Self {
        Self {
            archiver,
            lacked_room_at: None,
            searched_in_vain: None,
            last_survey: None,
            has_warned_of_room: false,
        }
    }

    async fn clean(&mut self, shard: &Arc<Shard>) -> Result<(), Unreadable> {
        if !shard.store.is_complete() {
            give_up_on_what_is_lost(shard).await;
            return Ok(());
        }
        self.pass_dead_entries(shard).await?;
        set_boundary_if_due(shard).await;

        let while_full = shard.is_out_of_space().then(|| hidden_before(&shard.state()));
        let Some(room_bytes) = shard.room_for_files() else { return Ok(()) };
        let uses_files = self.may_use_files(shard, room_bytes);
        let is_short = uses_files && shard.is_any_disk_short();
        let is_evicting = is_short && shard.usable_bucket().is_some();
        let limit = if while_full.is_some() || is_short { NO_LIMIT } else { copy_limit(shard) };
        if !self.is_survey_due(shard, limit, while_full) || !(is_evicting || self.has_room(shard)) {
            return Ok(());
        }
        let Some(term) = shard.rewrite_guard().await.map(|guard| guard.term) else {
            return Ok(());
        };
        // The goal is read first, so that the survey sees all that was superseded before the goal.
        let goal = goal(shard);
        let boundary = shard.state().cleaning.last_boundary;
        let Some(survey) = self.survey(shard, while_full, goal, uses_files).await? else {
            return Ok(());
        };

        let segment_bytes = shard.storage.log.segment_bytes();
        let min_bytes = if is_short { segment_bytes / WORTHWHILE_DIVISOR } else { segment_bytes };
        let paying = match uses_files {
            true => survey.best_end_for_archive(
                limit,
                min_bytes,
                if is_short { 0 } else { SMALL_FILE_BYTES.get() as u64 },
                is_short,
            ),
            false => survey.best_end(limit, min_bytes),
        };
        let paying = paying.max(survey.end_of_oldest(EVICTED_SEGMENTS).filter(|_| is_evicting));
        let best = match paying {
            None if while_full.is_some() => {
                survey.end_that_frees(segment_bytes / WORTHWHILE_DIVISOR)
            }
            _ => paying,
        };
        let Some(end) = goal.max(best).filter(|&end| end <= survey.end()) else { return Ok(()) };
        let is_goal = goal.is_some();
        let is_at_any_cost = best > paying;
        tracing::debug!(start = %survey.start, %end, is_goal, is_at_any_cost, is_evicting, "cleaning the log");
        self.last_survey = None;
        if !uses_files {
            return run_pass(shard, Pass::new(survey, end), term, boundary).await.map(drop);
        }
        let Some(setback) =
            archiving::run_pass(shard, &self.archiver, survey, end, room_bytes, term, boundary)
                .await?
        else {
            return Ok(());
        };
        self.lacked_room_at = (setback == Setback::NoRoom).then(Instant::now);
        sleep(SETBACK_PAUSE).await;
        Ok(())
    }

    fn may_use_files(&self, shard: &Shard, room_bytes: u64) -> bool {
        let has_room = room_bytes >= shard.storage.log.segment_bytes();
        let goes_to_bucket = shard.usable_bucket().is_some() && shard.is_any_disk_short();
        let has_lacked_room = self.lacked_room_at.is_some_and(|at| at.elapsed() < MOVES_ONLY);
        let version = shard.state().version();
        version >= Version::THIRD && (has_room || goes_to_bucket) && !has_lacked_room
    }

    /// Frees the entries before the first in which anything lives, with one empty move.
    async fn pass_dead_entries(&mut self, shard: &Arc<Shard>) -> Result<(), Unreadable> {
        let maybe_dead = {
            let state = shard.state();
            state.live_start()..hidden_before(&state)
        };
        if maybe_dead.is_empty() || self.searched_in_vain.as_ref() == Some(&maybe_dead) {
            return Ok(());
        }
        let Some(guard) = shard.rewrite_guard().await else { return Ok(()) };
        let store = shard.store.clone();
        let applied = shard.applied();
        let start = maybe_dead.start;
        let end = shard.env().blocking(move || first_live_entry(&store)).await?;
        if end > start {
            let empty_move = MoveWriter::default().finish(start..end);
            commit_move(shard, &guard, Class::Control, empty_move).await;
            return Ok(());
        }
        // A delivery frees its batch's entry and hides nothing. So while a delayed batch holds the
        // start back, the search must be repeated.
        let is_held_back = has_delayed_batch_up_to(&shard.state(), start);
        if !is_held_back && applied >= Some(start) {
            self.searched_in_vain = Some(maybe_dead);
        }
        Ok(())
    }

    fn is_survey_due(&self, shard: &Shard, limit: LogIndex, while_full: Option<LogIndex>) -> bool {
        let start = shard.state().live_start();
        let log = shard.storage.log.view();
        let segment_bytes = shard.storage.log.segment_bytes();
        let may_make_room = while_full.is_some()
            && self.last_survey.as_ref().is_none_or(|last| {
                last.while_full != while_full
                    && last.ended.elapsed() >= SHORT_SURVEY_PAUSE_FACTOR * last.took
            });
        if goal(shard).is_some() || may_make_room {
            return true;
        } else if limit <= start || log.bytes_from(start) < segment_bytes {
            return false;
        }
        let Some(last) = &self.last_survey else { return true };
        let much_bytes = segment_bytes + segment_bytes.max(last.slack_bytes);
        let pause = if log.bytes_from(last.end) >= much_bytes {
            SHORT_SURVEY_PAUSE_FACTOR * last.took
        } else {
            MIN_SURVEY_PAUSE.max(SURVEY_PAUSE_FACTOR * last.took)
        };
        let has_new_entries = shard.applied() >= Some(last.end);
        has_new_entries && last.ended.elapsed() >= pause
    }

    /// Whether there is room for a move. Warns once each time that the room runs out.
    fn has_room(&mut self, shard: &Shard) -> bool {
        let room = check_room_for_a_move(shard);
        let had_warned = std::mem::replace(&mut self.has_warned_of_room, room.is_err());
        if !had_warned && let Err(error) = &room {
            tracing::warn!("the cleaner waits for room: {error}");
        }
        room.is_ok()
    }

    /// `None` if the keys of the compacted topics could not be sorted.
    async fn survey(
        &mut self,
        shard: &Shard,
        while_full: Option<LogIndex>,
        goal: Option<LogIndex>,
        uses_files: bool,
    ) -> Result<Option<Survey>, Unreadable> {
        let store = shard.store.clone();
        let began = Instant::now();
        let take = move || match (!uses_files).then(|| Survey::take(&store)) {
            // Freeing space must not wait for the room to sort keys in.
            Some(Err(SurveyError::Sort(error))) if error.is_disk_full() && goal.is_none() => {
                Ok(Survey::without_compaction(&store)?)
            }
            Some(taken) => taken,
            None => Ok(Survey::without_compaction(&store)?),
        };
        let survey = match shard.env().blocking(take).await {
            Ok(survey) => survey,
            Err(SurveyError::Unreadable(unreadable)) => return Err(unreadable),
            Err(SurveyError::Sort(error)) if error.is_disk_full() || error.is_damage() => {
                tracing::warn!(%error, "cannot sort the keys of compacted topics yet");
                sleep(MIN_SURVEY_PAUSE.max(SHORT_SURVEY_PAUSE_FACTOR * began.elapsed())).await;
                return Ok(None);
            }
            Err(SurveyError::Sort(error)) => {
                shard.storage.exit.fail_on_disk_error(&error);
                return Ok(None);
            }
        };
        let end = survey.end();
        let slack_bytes = survey.slack_bytes();
        self.last_survey = Some(LastSurvey {
            ended: Instant::now(),
            took: began.elapsed(),
            end,
            slack_bytes,
            while_full,
        });
        Ok(Some(survey))
    }
}

/// The entry after the last that has hidden anything.
fn hidden_before(state: &ShardState) -> LogIndex {
    let after_trim = state.retention.trimmed().map_or(LogIndex(0), LogIndex::next);
    after_trim.max(LogIndex(state.cleaning.hidden_before))
}

fn has_delayed_batch_up_to(state: &ShardState, entry: LogIndex) -> bool {
    state.schedule.by_entry().next().is_some_and(|(_, oldest)| oldest.entry <= entry)
}

/// How far the cleaner may copy because it pays.
///
/// With one retention for all topics, records die in the order of the log, so none is worth copying.
/// Only delayed batches then hold back what has expired, and the cleaner stays within that part. But
/// commits and leases count toward no limit, so they may take the log past `retention.max_size`. The
/// cleaner may then go anywhere.
fn copy_limit(shard: &Shard) -> LogIndex {
    let max_bytes = shard.agreed_settings().max_bytes;
    let state = shard.state().clone();
    let dies_in_order = state.topics.partitions_with_own_retention().next().is_none()
        && state.cleaning.start >= state.cleaning.hidden_before;
    let log = &shard.storage.log;
    let has_outgrown = max_bytes.is_some_and(|limit| {
        log.view().bytes_from(state.live_start()) > limit.saturating_add(2 * log.segment_bytes())
    });
    if dies_in_order && !has_outgrown { hidden_before(&state) } else { NO_LIMIT }
}

/// Deals with a log whose snapshot is past its live start: the moves that emptied the entries in
/// between are missing.
///
/// A leader has all that was committed. So it lacks moves only if `recover` made it a cluster of one
/// while it was catching up, and that command has named the offsets. Such a leader logs the loss.
/// Beside other voters, the fault is this node's alone, and must not cost them their copies.
async fn give_up_on_what_is_lost(shard: &Arc<Shard>) {
    let Some(guard) = shard.rewrite_guard().await else { return };
    let lost = shard.state().live_start()..shard.store.log_start();
    if lost.is_empty() {
        return;
    }
    if !shard.is_the_only_voter() {
        return shard.storage.exit.fail(anyhow!(
            "the snapshot hides entries {} to {}, which are still needed. If a majority of the \
             nodes is whole, move this data folder aside and start again",
            lost.start,
            lost.end
        ));
    }
    if commit_move(shard, &guard, Class::Control, MoveWriter::loss_of(lost.clone())).await {
        tracing::error!(start = %lost.start, end = %lost.end, "no member has these entries, so what lived in them is lost");
    }
}
