//! `raftlog clean`: returns once no running member's files hold anything that was hidden before.
//!
//! The goal is in the log, so the cluster goes on through a failover, and without this command too.
//! The command only watches.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use raftlog_client::{Client, DescribeCleaningResponse, Error, MemberCleaning};
use raftlog_runtime::format::listed;

use crate::output::{byte_progress, say};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// A member that has not answered for so long is down.
const DOWN_AFTER: Duration = Duration::from_secs(3);
/// A member that answers, but has got no further for so long, is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(30);
/// A cleaning that has had an obstacle for so long, and has got no further, is held up by it.
const HELD_UP_AFTER: Duration = Duration::from_secs(12);

pub async fn run(client: Client) -> Result<()> {
    let before = client.describe_cleaning(None).await?;
    let log = ByteSize(before.remaining_bytes);
    let live = ByteSize(before.live_bytes.unwrap_or(0));
    let files = match ByteSize(before.archive_bytes) {
        ByteSize(0) => String::new(),
        archive => format!(", and rewrites what holds removed records in {archive} of archive"),
    };
    say!("cleaning {log} of log, which copies at most {live}{files}");
    check_room(&before, "nothing was begun")?;
    let goal = client.start_cleaning().await?;
    let began = Instant::now();

    let bar = byte_progress(Some(before.remaining_bytes))?;
    let mut tracker = ProgressTracker::default();
    let mut obstruction = Obstruction::default();
    let mut reported_at = began;
    let mut had_room_at = began;
    let (members, after) = loop {
        let polled_at = Instant::now();
        tokio::time::sleep(POLL_INTERVAL).await;
        let now = match client.describe_cleaning(Some(goal)).await {
            Err(error @ Error::TimedOut { .. }) => {
                bar.suspend(|| say!("still waiting for the cluster: {error}"));
                continue;
            }
            now => now?,
        };
        bar.set_position(before.remaining_bytes.saturating_sub(now.remaining_bytes));
        if now.short_of_room.is_empty() || now.remaining_bytes == 0 {
            had_room_at = Instant::now();
        } else if had_room_at.elapsed() >= DOWN_AFTER {
            check_room(&now, "nothing is lost, and it goes on by itself once there is")?;
        }
        obstruction.check(&now, polled_at.elapsed())?;
        let members = tracker.classify(goal, &now);
        if now.remaining_bytes == 0 && members.working.is_empty() {
            break (members, now);
        } else if reported_at.elapsed() >= REPORT_INTERVAL
            && (bar.is_hidden() || now.remaining_bytes == 0 || now.only_files_remain)
        {
            reported_at = Instant::now();
            bar.suspend(|| match now.remaining_bytes {
                0 => say!("waiting for {} to delete the old files", listed(&members.working)),
                _ if now.only_files_remain => {
                    say!("the log is done, and files of the archive are being rewritten")
                }
                bytes => say!("{} of log to go", ByteSize(bytes)),
            });
        }
    };
    bar.finish_and_clear();

    if !members.down.is_empty() {
        say!("warning: down, and so not clean until back and caught up: {}", listed(&members.down));
    }
    for obstacle in &after.obstacles {
        say!("warning: old files may outlast this command, because {obstacle}");
    }
    for id in &after.unreleased_clusters {
        say!(
            "warning: the objects of the former cluster {id} are not cleaned: see `raftlog bucket release`"
        );
    }
    if !members.stuck.is_empty() {
        bail!(
            "stuck, and still holding the old files: {}. See `raftlog status`",
            listed(&members.stuck)
        );
    }
    say!("cleaned {} in {:.1} s", listed(&members.clean), began.elapsed().as_secs_f64());
    Ok(())
}

fn check_room(cleaning: &DescribeCleaningResponse, consequence: &str) -> Result<()> {
    ensure!(
        cleaning.short_of_room.is_empty(),
        "there is too little room to clean on {}, which takes a free segment: {consequence}",
        listed(&cleaning.short_of_room)
    );
    Ok(())
}

/// Tells when trouble with the archive holds the cleaning up. Such trouble alone is no reason to
/// fail, since the cleaning may need neither the bucket nor the lost file.
#[derive(Default)]
struct Obstruction {
    remaining_bytes: u64,
    /// For how long there have been obstacles since `remaining_bytes` last fell.
    lasted: Duration,
}

impl Obstruction {
    /// `interval` is the time since the previous report.
    fn check(&mut self, cleaning: &DescribeCleaningResponse, interval: Duration) -> Result<()> {
        if cleaning.remaining_bytes < self.remaining_bytes || cleaning.remaining_bytes == 0 {
            self.lasted = Duration::ZERO;
        } else if !cleaning.obstacles.is_empty() {
            self.lasted += interval;
        }
        self.remaining_bytes = cleaning.remaining_bytes;
        ensure!(
            self.lasted < HELD_UP_AFTER,
            "the cleaning is not finished, and {}. It goes on by itself once that is cured",
            cleaning.obstacles.join("; ")
        );
        Ok(())
    }
}

#[derive(Default)]
struct ProgressTracker {
    /// By member: its latest report, and when it last got further.
    heard: BTreeMap<String, (MemberCleaning, Instant)>,
    /// Roughly the index of the last entry in which the cleaner has moved records.
    copied_up_to: Option<u64>,
}

#[derive(Default)]
struct MemberStates {
    clean: Vec<String>,
    working: Vec<String>,
    down: Vec<String>,
    stuck: Vec<String>,
}

impl ProgressTracker {
    fn classify(&mut self, goal: u64, cleaning: &DescribeCleaningResponse) -> MemberStates {
        if cleaning.remaining_bytes > 0 || self.copied_up_to.is_none() {
            self.copied_up_to =
                cleaning.members.iter().filter_map(|member| member.applied_index).max();
        }
        let mut states = MemberStates::default();
        for member in &cleaning.members {
            let (last, since) =
                self.heard.entry(member.name.clone()).or_insert((member.clone(), Instant::now()));
            // Applying is progress only for a member that lacks moves, since every member applies new
            // appends all the time.
            let is_catching_up =
                member.applied_index > last.applied_index && last.applied_index < self.copied_up_to;
            let is_copying = cleaning.remaining_bytes > 0 && member.deleted_before.is_some();
            if member.deleted_before != last.deleted_before || is_catching_up || is_copying {
                *since = Instant::now();
            }
            last.clone_from(member);
            let list = match member.deleted_before {
                Some(entry) if entry >= goal => &mut states.clean,
                Some(_) if since.elapsed() >= STUCK_AFTER => &mut states.stuck,
                None if since.elapsed() >= DOWN_AFTER => &mut states.down,
                _ => &mut states.working,
            };
            list.push(member.name.clone());
        }
        states
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether reports with these figures, each half of the limit after the last, end the command.
    fn is_held_up(remaining_bytes: &[u64], obstacles: &[&str]) -> bool {
        let mut obstruction = Obstruction::default();
        remaining_bytes.iter().any(|&remaining_bytes| {
            let obstacles = obstacles.iter().map(ToString::to_string).collect();
            let report =
                DescribeCleaningResponse { remaining_bytes, obstacles, ..Default::default() };
            obstruction.check(&report, HELD_UP_AFTER / 2).is_err()
        })
    }

    #[test]
    fn only_an_obstacle_together_with_no_progress_ends_the_command() {
        assert!(is_held_up(&[9, 1, 1, 1], &["the bucket is down"]));
        assert!(!is_held_up(&[9, 8, 8, 7, 0, 0, 0], &["the bucket is down"]));
        assert!(!is_held_up(&[9, 1, 1, 1], &[]));
    }
}
