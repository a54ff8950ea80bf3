//! The cleaner frees the start of the log. This file decides when it works, and how far it goes.
//!
//! All topics share one log, and only its start can be deleted. So the cleaner appends what still lives
//! there again, in entries called *moves*, and each node then deletes its own files (`raft/purge.rs`).
//! The store's `cleaner/` builds the moves. Entries at the start in which nothing lives cost one empty
//! move, and are passed as soon as they are hidden. Going further means copying, which needs a reason.
//!
//! # How far it cleans
//!
//! A *survey* measures the live and the dead bytes in each part of the log. A *pass* then moves
//! everything before one end, which is chosen for one of three reasons.
//!
//! - **It pays.** The dead bytes before the end are at least as many as the live ones, and at least a
//!   segment. Of such ends, the cleaner takes the one where the dead exceed the live by most. That keeps
//!   the log to about twice what lives.
//! - **The disk is full.** If appends are refused for space and no end pays, the cleaner takes the
//!   nearest end with half a segment of dead bytes before it, whatever must be copied.
//! - **There is a goal.** The cleaner then goes at least that far, whatever must be copied.
//!
//! Say that the topics have different retentions, that a segment takes 100 MB, and that the first four
//! segments have 90, 10, 20 and 100 MB of live records:
//!
//! | End after segment | Live, to copy | Dead, to free | Does it pay? |
//! | --- | --- | --- | --- |
//! | 1 | 90 | 10 | No |
//! | 2 | 100 | 100 | Yes, by 0 |
//! | 3 | 120 | 180 | Yes, by 60 |
//! | 4 | 220 | 180 | No |
//!
//! The cleaner copies 120 MB, and three segments go. If instead every segment had 80 MB of live records,
//! no end would pay, and the cleaner would copy nothing. But on a full disk it would clean three
//! segments, because their 60 dead MB are the first to reach half a segment.
//!
//! # Boundaries and goals
//!
//! A *boundary* is an entry at which every node begins a new segment. Once the cleaner has reached it, no
//! file need hold anything that was hidden before it. A boundary that must be reached is a *goal*.
//! `raftlog clean` sets a boundary that is a goal at once. After an erasure the cleaner sets a boundary
//! itself, which becomes a goal when half of `cleaner.erase_within` has passed, or when the table of
//! erasures is half full.
//!
//! # When it surveys
//!
//! A survey reads the whole index, and every record of the compacted topics, so the cleaner is sparing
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

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use raftlog_core::LogIndex;
use raftlog_runtime::env::Instant;
use raftlog_runtime::error::Error;
use raftlog_state::entry::moves::MoveWriter;
use raftlog_state::limits::MAX_ERASURES;
use raftlog_state::{Applied, ShardState};
use raftlog_store::cleaner::{Pass, Step, Survey, SurveyError, first_live_entry, usual_move_bytes};
use raftlog_store::read::locate::Unreadable;
use tokio::time::sleep;

use crate::Shard;
use crate::leader::delays::append_again;
use crate::leader::{LeaderJob, repair};
use crate::propose::Class;
use crate::rewrite_lock::RewriteGuard;

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// The pause between two surveys is this many times what one takes, unless the log grows quickly.
const SURVEY_PAUSE_FACTOR: u32 = 100;
const MIN_SURVEY_PAUSE: Duration = Duration::from_secs(1);
/// Beside appends, the cleaner pauses this many times as long as it has worked.
const BUSY_PAUSE_FACTOR: u32 = 3;
const MAX_BUSY_PAUSE: Duration = Duration::from_secs(1);
/// A pass waits while more cleaned segments than this are still on the disk.
const MAX_UNPURGED_SEGMENTS: u64 = 2;
/// The longest wait for each further segment.
const MAX_PURGE_WAIT: Duration = Duration::from_secs(1);
const PURGE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A move that has no room waits this long for the purge to make some.
const MAX_ROOM_WAIT: Duration = Duration::from_secs(5);
/// On a full disk, a segment's size divided by this is worth freeing at any cost.
const WORTHWHILE_DIVISOR: u64 = 2;
/// The copy limit that allows any end.
const NO_LIMIT: LogIndex = LogIndex(u64::MAX);

#[derive(Default)]
pub(super) struct Cleaner {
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
    async fn clean(&mut self, shard: &Arc<Shard>) -> Result<(), Unreadable> {
        if !shard.store.is_complete() {
            give_up_on_what_is_lost(shard).await;
            return Ok(());
        }
        self.pass_dead_entries(shard).await?;
        set_boundary_after_erasure(shard).await;

        let while_full = shard.is_out_of_space().then(|| hidden_before(&shard.state()));
        let limit = if while_full.is_some() { NO_LIMIT } else { copy_limit(shard) };
        if !self.is_survey_due(shard, limit, while_full) || !self.has_room(shard) {
            return Ok(());
        }
        let Some(term) = shard.rewrite_guard().await.map(|guard| guard.term) else {
            return Ok(());
        };
        // The goal is read first, so that the survey sees all that was superseded before the goal.
        let goal = goal(shard);
        let boundary = shard.state().cleaning.last_boundary;
        let Some(survey) = self.survey(shard, while_full, goal).await? else { return Ok(()) };

        let segment_bytes = shard.storage.log.segment_bytes();
        let paying = survey.best_end(limit, segment_bytes);
        let best = match paying {
            None if while_full.is_some() => {
                survey.end_that_frees(segment_bytes / WORTHWHILE_DIVISOR)
            }
            _ => paying,
        };
        let Some(end) = goal.max(best).filter(|&end| end <= survey.end()) else { return Ok(()) };
        let is_goal = goal.is_some();
        let is_at_any_cost = best > paying;
        tracing::debug!(start = %survey.start, %end, is_goal, is_at_any_cost, "cleaning the log");
        self.last_survey = None;
        run_pass(shard, Pass::new(survey, end), term, boundary).await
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
                    && last.ended.elapsed() >= BUSY_PAUSE_FACTOR * last.took
            });
        if goal(shard).is_some() || may_make_room {
            return true;
        } else if limit <= start || log.bytes_from(start) < segment_bytes {
            return false;
        }
        let Some(last) = &self.last_survey else { return true };
        let much_bytes = segment_bytes + segment_bytes.max(last.slack_bytes);
        let pause = if log.bytes_from(last.end) >= much_bytes {
            BUSY_PAUSE_FACTOR * last.took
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
    ) -> Result<Option<Survey>, Unreadable> {
        let store = shard.store.clone();
        let began = Instant::now();
        let take = move || match Survey::take(&store) {
            // Freeing space must not wait for the room to sort keys in.
            Err(SurveyError::Sort(error)) if error.is_disk_full() && goal.is_none() => {
                Ok(Survey::without_compaction(&store)?)
            }
            taken => taken,
        };
        let survey = match shard.env().blocking(take).await {
            Ok(survey) => survey,
            Err(SurveyError::Unreadable(unreadable)) => return Err(unreadable),
            Err(SurveyError::Sort(error)) if error.is_disk_full() || error.is_damage() => {
                tracing::warn!(%error, "cannot sort the keys of compacted topics yet");
                sleep(MIN_SURVEY_PAUSE.max(BUSY_PAUSE_FACTOR * began.elapsed())).await;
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

/// Gives the erasures since the last boundary a boundary of their own, once the last has been reached.
async fn set_boundary_after_erasure(shard: &Arc<Shard>) {
    let cleaning = shard.state().cleaning;
    if cleaning.last_erasure > cleaning.last_boundary && cleaning.start >= cleaning.last_boundary {
        let is_goal = false;
        shard.set_boundary(is_goal).await.ok();
    }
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

/// The boundary that the cleaner must reach, whatever that costs.
///
/// An erasure may come just after a boundary, and gets its own only when that boundary has been reached.
/// So each boundary has half of the time that an erasure may take.
fn goal(shard: &Shard) -> Option<LogIndex> {
    let clock_ms = shard.store.clock_ms();
    let within_ms = shard.agreed_settings().erase_within_ms;
    let state = shard.state();
    let waited_ms = clock_ms.saturating_sub(state.cleaning.last_boundary_clock_ms);
    let is_overdue = waited_ms >= within_ms / 2 || 2 * state.erasures.len() >= MAX_ERASURES.get();
    let goal =
        LogIndex(if is_overdue { state.cleaning.last_boundary } else { state.cleaning.goal });
    (goal > state.live_start()).then_some(goal)
}

/// Commits the moves of a pass, one at a time.
///
/// `term` and `boundary`, which was the last boundary, are from the time of the survey. The pass ends
/// early in another term, or if a later boundary becomes a goal, since either calls for a new survey.
async fn run_pass(
    shard: &Arc<Shard>,
    mut pass: Pass,
    term: u64,
    boundary: u64,
) -> Result<(), Unreadable> {
    let mut overdue_bytes = 0;
    while pass.next < pass.end && wait_for_room(shard).await {
        let Some(guard) = shard.rewrite_guard().await.filter(|guard| guard.term == term) else {
            break;
        };
        if shard.state().cleaning.goal > boundary {
            break;
        }
        let store = shard.store.clone();
        let began = Instant::now();
        let newest_before = shard.state().retention.newest();
        let build_move = move || (pass.step(&store), pass);
        let (step, advanced) = shard.env().blocking(build_move).await;
        pass = advanced;
        let Step { delayed, body, is_empty } = step?;
        let copied_bytes = if is_empty { 0 } else { body.len() as u64 };
        let has_relocated =
            delayed.is_empty() || append_again(shard, &guard, delayed, Class::Relocation).await?;
        if !has_relocated || !commit_move(shard, &guard, Class::Relocation, body).await {
            break;
        }
        drop(guard);
        shard.storage.metrics.counters.copied_bytes.inc_by(copied_bytes);
        let are_clients_writing = shard.state().retention.newest() != newest_before;
        if are_clients_writing {
            sleep(MAX_BUSY_PAUSE.min(BUSY_PAUSE_FACTOR * began.elapsed())).await;
        }
        overdue_bytes = wait_for_the_purge(shard, overdue_bytes).await;
    }
    Ok(())
}

fn check_room_for_a_move(shard: &Shard) -> Result<(), Error> {
    shard.check_space(Class::Relocation, usual_move_bytes(&shard.store), &shard.log_progress())
}

/// Returns whether there is room for another move. The last moves may be about to free a segment.
async fn wait_for_room(shard: &Shard) -> bool {
    let began = Instant::now();
    while check_room_for_a_move(shard).is_err() {
        if began.elapsed() >= MAX_ROOM_WAIT {
            return false;
        }
        sleep(CHECK_INTERVAL).await;
    }
    true
}

/// Waits until few cleaned segments are left on the disk.
///
/// The wait has a limit, because a purge may be waiting for the cleaner itself, or for a replay that
/// cannot be made. `overdue_bytes` is how much the pass has already given up waiting
/// for, and the result is its new value. The pass waits again only after one more segment.
async fn wait_for_the_purge(shard: &Shard, overdue_bytes: u64) -> u64 {
    let log = &shard.storage.log;
    let began = Instant::now();
    loop {
        let bytes = unpurged_bytes(shard);
        if bytes <= MAX_UNPURGED_SEGMENTS * log.segment_bytes() {
            return 0;
        } else if bytes <= overdue_bytes + log.segment_bytes() {
            return overdue_bytes;
        } else if began.elapsed() >= MAX_PURGE_WAIT {
            return bytes;
        }
        sleep(PURGE_POLL_INTERVAL).await;
    }
}

/// How much of the log is cleaned, but still on this node's disk.
fn unpurged_bytes(shard: &Shard) -> u64 {
    let log = shard.storage.log.view();
    let start = shard.state().live_start();
    log.bytes_from(LogIndex(0)) - log.bytes_from(start)
}

/// Returns whether the move is known to have taken effect.
async fn commit_move(shard: &Arc<Shard>, guard: &RewriteGuard, class: Class, body: Bytes) -> bool {
    let committed = async { guard.propose(shard, class, body)?.committed().await };
    committed.await.is_ok_and(|committed| committed.applied == Some(Applied::Moved))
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
