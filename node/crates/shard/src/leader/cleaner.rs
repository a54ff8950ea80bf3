//! The cleaner frees the start of the log.
//!
//! Entries in which nothing lives cost one small move. It copies what lives only if that frees at
//! least as much, or to reach a *goal*: one that `raftlog clean` has set, or an erasure's deadline. While
//! appends are refused for space, it copies whatever lies before enough dead entries, a segment at a time.
//! `store/cleaner` builds the moves, and each node then deletes its own files (`raft/purge.rs`).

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
/// Between two surveys lies so many times what one takes, unless the log grows quickly.
const SURVEY_PAUSE_FACTOR: u32 = 100;
const MIN_SURVEY_PAUSE: Duration = Duration::from_secs(1);
/// Beside appends, it pauses so many times as long as it has worked.
const BUSY_PAUSE_FACTOR: u32 = 3;
const MAX_BUSY_PAUSE: Duration = Duration::from_secs(1);
/// It waits while so many cleaned segments are still on the disk, but only for so long at each further one.
const MAX_UNPURGED_SEGMENTS: u64 = 2;
const MAX_PURGE_WAIT: Duration = Duration::from_secs(1);
/// A move that has no room waits so long for the purge to make some.
const MAX_ROOM_WAIT: Duration = Duration::from_secs(5);
/// On a full disk, one part in so many of a segment is worth freeing at any cost.
const WORTHWHILE_SHARE: u64 = 2;

#[derive(Default)]
pub(super) struct Cleaner {
    /// The start and the last hiding for which it has looked for dead entries.
    looked_at: Option<(LogIndex, LogIndex)>,
    last_survey: Option<LastSurvey>,
    has_warned_of_room: bool,
}

struct LastSurvey {
    ended: Instant,
    took: Duration,
    end: LogIndex,
    slack_bytes: u64,
    /// Where hiding had got to, if appends were being refused for space.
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
        let cleaning = shard.state().cleaning;
        if cleaning.last_erasure > cleaning.last_boundary
            && cleaning.start >= cleaning.last_boundary
        {
            shard.set_boundary(false).await.ok();
        }
        let while_full = shard.is_out_of_space().then(|| hidden_before(&shard.state()));
        let limit = if while_full.is_some() { LogIndex(u64::MAX) } else { copy_limit(shard) };
        if !self.is_survey_due(shard, limit, while_full) || !self.has_room(shard) {
            return Ok(());
        }
        let Some(term) = shard.rewrite_guard().await.map(|guard| guard.term) else {
            return Ok(());
        };
        // In this order, the survey sees all that was superseded before the goal.
        let (goal, boundary) = (goal(shard), shard.state().cleaning.last_boundary);
        let Some(survey) = self.survey(shard, while_full, goal).await? else { return Ok(()) };
        let segment_bytes = shard.storage.log.segment_bytes();
        let at_any_cost =
            || while_full.and_then(|_| survey.end_that_frees(segment_bytes / WORTHWHILE_SHARE));
        let paying = survey.best_end(limit, segment_bytes);
        let best = paying.or_else(at_any_cost);
        if let Some(end) = goal.max(best).filter(|&end| end <= survey.end()) {
            tracing::debug!(start = %survey.start, %end, is_goal = goal.is_some(), is_at_any_cost = best > paying, "cleaning the log");
            self.last_survey = None;
            run_pass(shard, Pass::new(survey, end), term, boundary).await?;
        }
        Ok(())
    }

    async fn pass_dead_entries(&mut self, shard: &Arc<Shard>) -> Result<(), Unreadable> {
        let (start, hidden_before) = {
            let state = shard.state();
            (state.live_start(), hidden_before(&state))
        };
        if start >= hidden_before || self.looked_at == Some((start, hidden_before)) {
            return Ok(());
        }
        let Some(guard) = shard.rewrite_guard().await else { return Ok(()) };
        let store = shard.store.clone();
        let (applied, end) =
            (shard.applied(), shard.env().blocking(move || first_live_entry(&store)).await?);
        if end > start {
            commit_move(shard, &guard, Class::Control, MoveWriter::default().finish(start..end))
                .await;
        } else if shard
            .state()
            .schedule
            .by_entry()
            .next()
            .is_none_or(|(_, held)| held.entry > start)
            && applied >= Some(start)
        {
            // A delivery frees its entry with no sign of that, so behind one it keeps looking.
            self.looked_at = Some((start, hidden_before));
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
        self.last_survey.as_ref().is_none_or(
            |LastSurvey { ended, took, end, slack_bytes, .. }| {
                let has_grown =
                    log.bytes_from(*end) >= segment_bytes + segment_bytes.max(*slack_bytes);
                let pause = if has_grown {
                    BUSY_PAUSE_FACTOR * *took
                } else {
                    MIN_SURVEY_PAUSE.max(SURVEY_PAUSE_FACTOR * *took)
                };
                shard.applied() >= Some(*end) && ended.elapsed() >= pause
            },
        )
    }

    fn has_room(&mut self, shard: &Shard) -> bool {
        let room = check_room_for_a_move(shard);
        if let (false, Err(error)) =
            (std::mem::replace(&mut self.has_warned_of_room, room.is_err()), &room)
        {
            tracing::warn!("the cleaner waits for room: {error}");
        }
        room.is_ok()
    }

    async fn survey(
        &mut self,
        shard: &Shard,
        while_full: Option<LogIndex>,
        goal: Option<LogIndex>,
    ) -> Result<Option<Survey>, Unreadable> {
        let (store, began) = (shard.store.clone(), Instant::now());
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
        let (end, slack_bytes) = (survey.end(), survey.slack_bytes());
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

/// How far it may copy unasked. With one retention for all topics, records die in the order of the
/// log, so none is worth copying. Only delayed batches then hold back what has expired, unless commits
/// and leases, which count toward no limit, have taken the log past `retention.max_size`.
fn copy_limit(shard: &Shard) -> LogIndex {
    let max_bytes = shard.agreed_settings().max_bytes;
    let state = shard.state().clone();
    let has_one_retention = state.topics.partitions_with_own_retention().next().is_none()
        && state.cleaning.start >= state.cleaning.hidden_before;
    let log = &shard.storage.log;
    let has_outgrown = max_bytes.is_some_and(|limit| {
        log.view().bytes_from(state.live_start()) > limit.saturating_add(2 * log.segment_bytes())
    });
    if has_one_retention && !has_outgrown { hidden_before(&state) } else { LogIndex(u64::MAX) }
}

/// The boundary that it must reach, whatever that costs.
///
/// An erasure may come just after a boundary, and gets its own only when that one has been reached. So
/// each boundary has half of the time that an erasure may take.
fn goal(shard: &Shard) -> Option<LogIndex> {
    let (clock_ms, within_ms) = (shard.store.clock_ms(), shard.agreed_settings().erase_within_ms);
    let state = shard.state();
    let waited_ms = clock_ms.saturating_sub(state.cleaning.last_boundary_clock_ms);
    let is_overdue = waited_ms >= within_ms / 2 || 2 * state.erasures.len() >= MAX_ERASURES.get();
    let goal =
        LogIndex(if is_overdue { state.cleaning.last_boundary } else { state.cleaning.goal });
    (goal > state.live_start()).then_some(goal)
}

/// It ends early if a boundary later than `boundary` becomes a goal, since that calls for a new survey.
async fn run_pass(
    shard: &Arc<Shard>,
    mut pass: Pass,
    term: u64,
    boundary: u64,
) -> Result<(), Unreadable> {
    let mut overdue_bytes = 0;
    while pass.next < pass.end && wait_for_room(shard).await {
        let Some(guard) = shard.rewrite_guard().await.filter(|it| it.term == term) else { break };
        if shard.state().cleaning.goal > boundary {
            break;
        }
        let (store, began, newest) =
            (shard.store.clone(), Instant::now(), shard.state().retention.newest());
        let step;
        (step, pass) = shard.env().blocking(move || (pass.step(&store), pass)).await;
        let Step { delayed, body, is_empty } = step?;
        let bytes = if is_empty { 0 } else { body.len() as u64 };
        let has_relocated =
            delayed.is_empty() || append_again(shard, &guard, delayed, Class::Relocation).await?;
        if !has_relocated || !commit_move(shard, &guard, Class::Relocation, body).await {
            break;
        }
        drop(guard);
        shard.storage.metrics.counters.copied_bytes.inc_by(bytes);
        if shard.state().retention.newest() != newest {
            sleep(MAX_BUSY_PAUSE.min(BUSY_PAUSE_FACTOR * began.elapsed())).await;
        }
        overdue_bytes = wait_for_the_purge(shard, overdue_bytes).await;
    }
    Ok(())
}

fn check_room_for_a_move(shard: &Shard) -> Result<(), Error> {
    shard.check_space(Class::Relocation, usual_move_bytes(&shard.store), &shard.log_progress())
}

/// Returns whether there is room for another move. The last ones may be about to free a segment.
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

/// So that cleaning needs little room. `overdue_bytes`, and the result, are what it has given up waiting for.
///
/// A purge may have to wait for the cleaner itself, since it goes by checkpoints and these can be segments apart.
async fn wait_for_the_purge(shard: &Shard, overdue_bytes: u64) -> u64 {
    let (log, began) = (&shard.storage.log, Instant::now());
    loop {
        let (view, start) = (log.view(), shard.state().live_start());
        let bytes = view.bytes_from(LogIndex(0)) - view.bytes_from(start);
        drop(view);
        if bytes <= MAX_UNPURGED_SEGMENTS * log.segment_bytes() {
            return 0;
        } else if bytes <= overdue_bytes + log.segment_bytes() {
            return overdue_bytes;
        } else if began.elapsed() >= MAX_PURGE_WAIT {
            return bytes;
        }
        sleep(MAX_PURGE_WAIT / 50).await;
    }
}

/// Returns whether it is known to have taken effect.
async fn commit_move(shard: &Arc<Shard>, guard: &RewriteGuard, class: Class, body: Bytes) -> bool {
    let committed = async { guard.propose(shard, class, body).await?.committed().await };
    committed.await.is_ok_and(|it| it.applied == Some(Applied::Moved))
}

/// A leader has all that was committed. So it lacks moves only if `recover` made it a cluster of one
/// while it was catching up, and that command has named the offsets. Beside other voters, the fault
/// is this node's alone, and must not cost them their copies.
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
