//! `append --follow`: ships a log as it is written, through rotation and restarts.
//!
//! A log is not one file. `app.log` is renamed to `app.log.1`, packed into `app.log.2.gz`, or
//! copied and then emptied, and any of that may happen while the shipper is down. The shipper must
//! still send each line once, and it keeps no state on its machine.
//!
//! So each file of the log is a *load* with a producer of its own. The producer's name says which
//! file that was, and the cluster keeps a count and a checksum of the producer's records (`loads`).
//! The shipper then repeats two steps:
//!
//! 1. A *survey* compares the files in the log's folder with those loads, and plans what is left to send.
//! 2. Each planned file becomes a *shipment*, oldest first. The last is the *live* file, which has the
//!    log's name. Its *tail* waits for more lines, and ends when the log is rotated.
//!
//! Say that 40 lines of `app.log` were sent before the shipper stopped, and the log has been
//! rotated twice since. The survey finds that `app.log.2.gz` begins with those 40 lines, so that
//! load resumes at line 41. `app.log.1` was written later and belongs to no load, so it gets a new
//! load, and so does `app.log`.
//!
//! A rotation ends the tail and leads to a survey, just as a restart does. So there is one way to
//! recover, and it is used every day. Files cannot always show what became of them, as when a log
//! is emptied with no copy. The shipper then goes on with the likeliest reading, and prints a
//! *doubt* that says what may be missing.

mod content;
mod doubts;
mod late;
mod loads;
mod names;
mod rotation;
mod shipment;
mod survey;
mod tail;
mod unnamed;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use doubts::Doubt;
use late::LateLines;
use loads::{Beginning, Load, loads_of, stored_by};
use names::{NameKind, Relation, relation};
use raftlog_client::{Error, Record};
use raftlog_runtime::env::Env;
pub use rotation::Log;
use rotation::{FileTime, Identity, LogFile, Renamed, file_time};
use serde_json::{Map, Value};
use shipment::{Ending, Shipment};
use survey::{History, Plan, PlannedFile, Seen, survey};
use tail::{LiveEnd, POLL_INTERVAL, RotationWatch, Tail, Until};
use tokio_util::sync::CancellationToken;

use crate::append::formats::Format;
use crate::append::load::Target;
use crate::output::say;

/// A survey that has doubts is repeated if the log was rotated while it ran, up to so many attempts.
const SURVEYS_IN_DOUBT: u32 = 5;

/// Whether `path` is the log's name with a number or a date after it, such as `app.log.1`.
pub fn is_rotated_from(log: &Path, path: &Path) -> bool {
    matches!(relation(log, path, NameKind::Given), Relation::Rotated(_))
}

/// The producer for a load without `--follow`. That is `name`, unless only a shipper has used the name:
/// the load then goes on from the shipper's latest load.
pub async fn producer_to_resume(target: &Target, name: String) -> Result<String> {
    let latest = match loads_of(target, &name).await {
        // A server of cluster version 2 cannot list producers, and so has no such loads.
        Err(Error::NodeTooOld { .. }) => None,
        loads => loads?.into_iter().next(),
    };
    Ok(match latest {
        Some(load) if stored_by(target, &name).await?.is_none() => load.producer,
        _ => name,
    })
}

/// The newest load needs nothing more, so surveys no longer look for its file.
#[derive(Clone, Copy)]
struct Settled {
    /// That load's number, or 0 if there is no load.
    number: u32,
    /// What a survey is to take for [`History::cutoff`].
    cutoff: FileTime,
}

/// The shipper of one log.
pub struct Follower<'a> {
    target: &'a Target,
    log: Log,
    name: String,
    stopping: CancellationToken,
    /// The load that came before the first numbered load.
    unnamed: Option<Load>,
    settled: Option<Settled>,
    /// What became of the live file. It is kept from the end of that file's tail until the next survey.
    seen: Seen,
    /// The doubts of the latest survey, which the next survey does not repeat.
    doubts: Vec<Doubt>,
    /// The columns of the latest file, if the log is a table.
    columns: Vec<String>,
}

impl<'a> Follower<'a> {
    pub fn new(target: &'a Target, log: Log, name: String, stopping: CancellationToken) -> Self {
        Self {
            target,
            log,
            name,
            stopping,
            unnamed: None,
            settled: None,
            seen: Seen::Nothing,
            doubts: Vec::new(),
            columns: Vec::new(),
        }
    }

    /// Whether anything has been shipped under this name.
    pub async fn has_begun(&self) -> Result<bool> {
        Ok(!loads_of(self.target, &self.name).await?.is_empty()
            || stored_by(self.target, &self.name).await?.is_some())
    }

    /// Whether one of this log's files has been shipped under this name.
    pub async fn can_resume(mut self) -> Result<bool> {
        if !self.has_begun().await? {
            return Ok(false);
        }
        self.find_unnamed_load().await?;
        let history = self.history().await?;
        Ok(!history.loads.is_empty() && self.survey(history).await?.has_found_last)
    }

    /// Runs until it is stopped.
    pub async fn run(mut self) -> Result<()> {
        let late = LateLines::default();
        let target = self.target;
        let stopping = self.stopping.clone();
        self.begin().await?;
        let ship = async {
            while !stopping.is_cancelled() {
                self.ship_what_is_left(&late).await?;
            }
            Ok(())
        };
        tokio::try_join!(ship, late.run(target, &stopping)).map(drop)
    }

    /// Returns whether the name has only a load that does not name its file, even if no file fits that load.
    async fn find_unnamed_load(&mut self) -> Result<bool> {
        let is_needed = loads_of(self.target, &self.name).await?.is_empty()
            && stored_by(self.target, &self.name).await?.is_some();
        if is_needed {
            self.unnamed = unnamed::find(self.target, &self.log, &self.name).await?;
        }
        Ok(is_needed)
    }

    /// Checks that the log can be read. With no load to go on from, shipping begins with the live file.
    async fn begin(&mut self) -> Result<()> {
        let has_unnamed_load = self.find_unnamed_load().await?;
        let listing = self.log.clone();
        let (live, rotated) = Env::os()
            .blocking(move || {
                let live = listing.live()?;
                // A log that can never be read is a mistake to report at once.
                if let Some(live) = &live
                    && let Err(error) = live.open()
                    && !error.is::<Renamed>()
                {
                    return Err(error);
                }
                let rotated = listing.rotated(live.as_ref().map(|live| live.identity), &[])?;
                anyhow::Ok((live, rotated))
            })
            .await?;
        if live.is_none() {
            say!("waiting for {}, which does not exist yet", self.log.path.display());
        }
        if !self.history().await?.loads.is_empty() {
            return Ok(());
        }
        let newest = rotated.iter().rfind(|file| file.relation.is_rotated() && file.length > 0);
        if has_unnamed_load {
            self.report(vec![Doubt::LastFileNotFound]);
        } else if let Some(newest) = newest {
            self.report(vec![Doubt::NeverShipped { newest: newest.path.clone() }]);
        }
        let cutoff = newest.map_or(0, |file| file.modified).min(now());
        self.settled = Some(Settled { number: 0, cutoff });
        Ok(())
    }

    async fn history(&mut self) -> Result<History> {
        let mut loads = loads_of(self.target, &self.name).await?;
        if let Some(unnamed) = &self.unnamed {
            let stored = stored_by(self.target, &unnamed.producer).await?;
            loads.extend(stored.map(|stored| Load { stored, ..unnamed.clone() }));
        }
        let number = loads.first().map_or(0, |last| last.number);
        let cutoff = loads.first().map_or(0, |last| last.cutoff);
        let settled = self.settled.filter(|settled| settled.number == number);
        Ok(History {
            loads,
            cutoff: settled.map_or(cutoff, |settled| settled.cutoff),
            is_settled: settled.is_some(),
            seen: std::mem::take(&mut self.seen),
        })
    }

    /// Waits until the log's files can be listed, and hold still for long enough.
    async fn survey(&mut self, history: History) -> Result<Plan> {
        for attempt in 1.. {
            let log = self.log.clone();
            let spec = self.target.spec.clone();
            let history = history.clone();
            let accepts_doubts = attempt >= SURVEYS_IN_DOUBT;
            match Env::os().blocking(move || survey(&log, &spec, &history, accepts_doubts)).await {
                Ok(plan) => return Ok(plan),
                Err(_) if self.stopping.is_cancelled() => break,
                Err(error) if error.is::<Renamed>() => continue,
                // logrotate makes the new file before it gives it its owner.
                Err(error) => self.report(vec![Doubt::Waiting(format!("{error:#}"))]),
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(Plan::default())
    }

    fn report(&mut self, doubts: Vec<Doubt>) {
        for doubt in doubts.iter().filter(|doubt| !self.doubts.contains(doubt)) {
            say!("warning: {}", doubt.describe(&self.log.path));
        }
        self.doubts = doubts;
    }

    /// Makes one survey and ships its plan. Returns when it is time for the next survey.
    async fn ship_what_is_left(&mut self, late: &LateLines) -> Result<()> {
        let history = self.history().await?;
        let mut number = history.loads.first().map_or(0, |last| last.number);
        let earlier_cutoff = history.cutoff;
        let plan = self.survey(history).await?;
        self.report(plan.doubts);
        for (file, load) in plan.late {
            let shipped_bytes = 0;
            late.watch(file, load, shipped_bytes, &self.stopping);
        }

        let mut handled_until = plan.handled_until;
        let mut known = plan.known;
        let modified_times =
            Vec::from_iter(plan.rotated.iter().map(|planned| planned.file.listed.modified));
        // A cutoff must stay below every file that has yet to be shipped, and must not be in the future.
        let safe_cutoff = |handled_until: FileTime, waiting: &[FileTime]| {
            let waiting = waiting.iter().chain(&plan.left_from).map(|time| time.saturating_sub(1));
            waiting.fold(handled_until.min(now()), FileTime::min)
        };
        let live = plan.live.as_ref().map(|live| &live.file.listed).filter(|live| live.length > 0);
        let has_new_lines = plan.is_cut_short || live.is_some();
        // Packing may have given older files a later time than the live file, which is not shipped yet.
        let before_live =
            live.map_or(FileTime::MAX, |live| live.modified.saturating_sub(1).max(earlier_cutoff));
        for (index, planned) in plan.rotated.into_iter().enumerate() {
            // The program may go on with the newest rotated file until the live one has lines.
            let is_final = has_new_lines
                || index + 1 < modified_times.len()
                || planned.file.listed.is_packed();
            let until = if is_final { Until::End } else { self.until_rotation(&known) };
            let cutoff = safe_cutoff(handled_until, &modified_times[index..]).min(before_live);
            let (ending, load) = self.ship(&planned, until, &mut number, cutoff).await?;
            match (ending, load) {
                _ if self.stopping.is_cancelled() => return Ok(()),
                (Ending::Changed, _) => return self.pause().await,
                (Ending::Finished(bytes) | Ending::Left(bytes), Some(load))
                    if load.identity == planned.file.listed.identity
                        && !planned.file.listed.is_packed() =>
                {
                    late.watch(planned.file, load, bytes, &self.stopping);
                }
                _ => {}
            }
            handled_until = handled_until.max(modified_times[index]);
            if !is_final && ending != Ending::Unreadable {
                return Ok(());
            }
        }

        let cutoff = safe_cutoff(handled_until, &[]);
        if plan.live.as_ref().is_none_or(|live| live.load.is_none()) {
            self.settled = Some(Settled { number, cutoff });
        }
        match plan.live {
            Some(live) => {
                known.insert(live.file.listed.identity);
                self.ship_live(live, plan.live_end, &known, number, cutoff, late).await
            }
            None if modified_times.is_empty() && !plan.is_cut_short => {
                self.until_a_file_appears(known).await
            }
            None => self.pause().await,
        }
    }

    async fn ship_live(
        &mut self,
        live: PlannedFile,
        live_end: Option<LiveEnd>,
        known: &BTreeSet<Identity>,
        mut number: u32,
        cutoff: FileTime,
        late: &LateLines,
    ) -> Result<()> {
        let watch = RotationWatch::new(self.log.clone(), known.clone()).with_live_end(live_end);
        match self.ship(&live, Until::Rotation(watch), &mut number, cutoff).await? {
            (Ending::Finished(bytes), Some(load)) => {
                late.watch(live.file.clone(), load, bytes, &self.stopping);
                self.seen = Seen::Finished(live.file);
            }
            (Ending::Emptied, Some(_)) => self.seen = Seen::Emptied,
            (Ending::Changed, _) => self.pause().await?,
            (Ending::Unreadable, _) => {
                let until = self.until_rotation(known);
                let stopping = self.stopping.clone();
                // Nothing more can be sent before the next rotation, so the rest of the file is read and dropped.
                let skip =
                    move || io::copy(&mut Tail::new(&live.file, until, stopping)?, &mut io::sink());
                if Env::os().blocking(skip).await.is_err() {
                    self.pause().await?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Sends one file, and returns how that ended and the file's load. A new file's load gets the next
    /// `number`. A file with no record gets no load.
    async fn ship(
        &mut self,
        PlannedFile { file, load }: &PlannedFile,
        until: Until,
        number: &mut u32,
        cutoff: FileTime,
    ) -> Result<(Ending, Option<Load>)> {
        let sent = load.as_ref().map_or(0, Load::records);
        let mut shipment = Shipment::open(self.target, file, until, sent, &self.stopping).await?;
        let mut load = load.clone();
        if let Some(first) = shipment.first().await {
            self.check_columns(file, first);
            load.get_or_insert_with(|| {
                *number += 1;
                self.doubts.clear();
                let partitions = self.target.partitions.len();
                Load::new(
                    &self.name,
                    *number,
                    file.listed.identity,
                    Beginning::of(first),
                    cutoff,
                    partitions,
                )
            });
        }
        Ok((shipment.send(load.as_ref()).await?, load))
    }

    /// Warns if the columns have changed. A table that is emptied under its writer goes on with no
    /// header.
    fn check_columns(&mut self, file: &LogFile, first: &Record) {
        if self.target.spec.syntax.format != Format::Csv {
            return;
        }
        let row: Map<String, Value> = serde_json::from_slice(&first.value).unwrap_or_default();
        let columns = row.into_iter().map(|(name, _)| name).collect();
        let before = std::mem::replace(&mut self.columns, columns);
        if !before.is_empty() && before != self.columns {
            say!(
                "warning: {} has other columns than the file before it. If it has no header, its \
                 first row has been taken for one: {:?}",
                file.listed.path.display(),
                self.columns
            );
        }
    }

    fn until_rotation(&self, known: &BTreeSet<Identity>) -> Until {
        Until::Rotation(RotationWatch::new(self.log.clone(), known.clone()))
    }

    async fn until_a_file_appears(&self, known: BTreeSet<Identity>) -> Result<()> {
        let watch = RotationWatch::new(self.log.clone(), known);
        let stopping = self.stopping.clone();
        // The survey reports what is wrong with the folder.
        if Env::os().blocking(move || watch.wait_for_a_file(&stopping)).await.is_err() {
            self.pause().await?;
        }
        Ok(())
    }

    async fn pause(&self) -> Result<()> {
        tokio::time::sleep(POLL_INTERVAL).await;
        Ok(())
    }
}

fn now() -> FileTime {
    file_time(SystemTime::now())
}
