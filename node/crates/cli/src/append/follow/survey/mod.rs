//! Works out what is left to ship of a log, from its files and the loads that the cluster has.
//!
//! One rule decides. The newest load names a *cutoff*: the time up to which rotated files need
//! nothing more. Each file that was written since is a *candidate*. A candidate is the file of a
//! load, which is resumed, or a copy of another file, which is left out, or else new. So a survey
//! removes the candidates that it can explain, and plans a new load for each of the rest.
//!
//! A load knows its file by its identity, under any name. Packing or copying gives the same lines a
//! new identity, and the load's checksum then finds them. Whatever is left uncertain becomes a
//! *doubt*, which the shipper prints.
//!
//! Everything here blocks. "The last load" is the newest load, unless that is settled.

mod copies;
mod gaps;
mod locating;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;

use crate::append::follow::content::{Fit, first_record, fit};
use crate::append::follow::doubts::Doubt;
use crate::append::follow::loads::{Beginning, Load};
use crate::append::follow::names::{Relation, Stamp, unpacked_name};
use crate::append::follow::rotation::{FileTime, Identity, ListedFile, Log, LogFile, Renamed};
use crate::append::follow::tail::LiveEnd;
use crate::append::records::RecordSpec;

/// The most candidates that one survey opens. The next survey goes on from there.
const MAX_OPEN_FILES: usize = 64;
/// How many of the latest loads may have their files written to, or packed under a new time.
pub const RECENT_LOADS: usize = 4;

/// What a survey goes by.
#[derive(Clone, Default)]
pub struct History {
    /// The newest first.
    pub loads: Vec<Load>,
    /// Rotated files that were last written at this time or before need nothing more.
    pub cutoff: FileTime,
    /// The newest load's file has been accounted for, and is not looked for again.
    pub is_settled: bool,
    pub seen: Seen,
}

/// What this process has just seen become of the newest load's file.
#[derive(Clone, Default)]
pub enum Seen {
    #[default]
    Nothing,
    /// The file has been read to its final end.
    Finished(LogFile),
    Emptied,
}

/// A file to ship, with its load if that has begun.
pub struct PlannedFile {
    pub file: LogFile,
    pub load: Option<Load>,
}

/// What a survey has found.
#[derive(Default)]
pub struct Plan {
    /// In the order in which to ship them.
    pub rotated: Vec<PlannedFile>,
    pub live: Option<PlannedFile>,
    /// Renamed files whose loads have ended, and to which a program may yet write.
    pub late: Vec<(LogFile, Load)>,
    /// The newest time of a rotated file that needs nothing more.
    pub handled_until: FileTime,
    /// The oldest time of a file that is left for a later survey.
    pub left_from: Option<FileTime>,
    /// There were more rotated files than one survey opens.
    pub is_cut_short: bool,
    /// Whether a file was found for the newest load.
    pub has_found_last: bool,
    /// The log's files that are not empty.
    pub known: BTreeSet<Identity>,
    /// Set if a rotated file was left out as a copy of the live one.
    pub live_end: Option<LiveEnd>,
    pub doubts: Vec<Doubt>,
}

/// An open file that has at least one record.
#[derive(Clone)]
struct Candidate {
    file: LogFile,
    beginning: Beginning,
}

impl Candidate {
    fn listed(&self) -> &ListedFile {
        &self.file.listed
    }

    fn path(&self) -> PathBuf {
        self.listed().path.clone()
    }
}

struct Survey<'a> {
    spec: &'a RecordSpec,
    history: &'a History,
    rotated: Vec<ListedFile>,
    live: Option<LogFile>,
    live_beginning: Option<Beginning>,
    /// The files written since the cutoff that have not been explained yet, oldest first.
    candidates: Vec<Candidate>,
    /// The last write to the newest load's file, if that has only been renamed.
    last_written: Option<FileTime>,
    plan: Plan,
}

/// Fails with [`Renamed`] if the log was rotated while its files were listed and opened. Without
/// `accepts_doubts`, it also fails if there are doubts and a later rotation may have caused them.
pub fn survey(
    log: &Log,
    spec: &RecordSpec,
    history: &History,
    accepts_doubts: bool,
) -> Result<Plan> {
    let live = log.live()?;
    let identities = Vec::from_iter(history.loads.iter().map(|load| load.identity));
    let list = || log.rotated(live.as_ref().map(|live| live.identity), &identities);
    let mut survey = Survey {
        spec,
        history,
        rotated: list()?,
        live: live.as_ref().map(ListedFile::open).transpose()?,
        live_beginning: None,
        candidates: Vec::new(),
        last_written: None,
        plan: Plan::default(),
    };
    let names = |files: &[ListedFile]| {
        let rotated = files.iter().filter(|file| file.relation.is_rotated());
        BTreeSet::from_iter(rotated.map(|file| (file.identity, file.path.clone())))
    };
    let listed = names(&survey.rotated);
    survey.open_candidates()?;
    // A listing may miss a file that is renamed while it runs.
    if names(&list()?) != listed {
        return Err(Renamed.into());
    }
    survey.decide()?;
    if !accepts_doubts && !survey.plan.doubts.is_empty() && names(&list()?) != listed {
        return Err(Renamed.into());
    }
    Ok(survey.plan)
}

impl Survey<'_> {
    fn open_candidates(&mut self) -> Result<()> {
        for listed in self.rotated.clone() {
            if listed.length == 0 {
                continue;
            }
            self.plan.known.insert(listed.identity);
            if listed.modified <= self.history.cutoff {
                continue;
            }
            let is_later = |newest: &Candidate| newest.listed().modified < listed.modified;
            if self.candidates.len() >= MAX_OPEN_FILES
                && self.candidates.last().is_some_and(is_later)
            {
                self.plan.left_from.get_or_insert(listed.modified);
                self.plan.is_cut_short = true;
            } else if let Some(candidate) = self.open(&listed)? {
                self.candidates.push(candidate);
            }
        }
        Ok(())
    }

    /// `None` if the file has no record that can be read.
    fn open(&mut self, listed: &ListedFile) -> Result<Option<Candidate>> {
        let opened = listed.open().and_then(|file| {
            let first = first_record(&file, self.spec)?;
            Ok(first.map(|first| Candidate { file, beginning: Beginning::of(&first) }))
        });
        match opened {
            Err(error) if error.is::<Renamed>() => Err(error),
            Err(error) => {
                if listed.relation.is_rotated() && listed.modified > self.history.cutoff {
                    self.plan.doubts.push(Doubt::Unreadable(format!("{error:#}")));
                }
                Ok(None)
            }
            opened => opened,
        }
    }

    fn decide(&mut self) -> Result<()> {
        let history = self.history;
        // The live file is read first. If it has been emptied by then, its copy is whole.
        let first = self.live.as_ref().and_then(|live| first_record(live, self.spec).ok()?);
        self.live_beginning = first.as_ref().map(Beginning::of);
        let last = history.loads.first().filter(|_| !history.is_settled);
        let was_emptied = matches!(history.seen, Seen::Emptied);
        let live_matches = !was_emptied && last.is_some_and(|last| self.live_begins_with(last));
        if !was_emptied && !self.plan.is_cut_short {
            let has_identity = last.is_some_and(|last| self.is_live(last.identity));
            self.leave_out_copies_of_live(has_identity, live_matches)?;
        }

        // A load with more records fits fewer files, so it chooses first.
        let mut unlocated = self.locate_by_identity(last)?;
        unlocated.sort_by_key(|load| Reverse(load.records()));
        let mut is_last_live = false;
        for load in unlocated {
            match last.filter(|last| last.number == load.number) {
                Some(last) => is_last_live = self.locate_last(last, live_matches)?,
                None => self.locate_earlier(load),
            }
        }
        self.plan.rotated.sort_by_key(|planned| planned.load.as_ref().map(|load| load.number));
        if !is_last_live {
            self.add_new_files();
        }
        if is_last_live || !self.plan.is_cut_short {
            let load = last.filter(|_| is_last_live).cloned();
            self.plan.live = self.live.take().map(|file| PlannedFile { file, load });
        }
        self.plan.handled_until = self.handled_until();
        Ok(())
    }

    fn handled_until(&self) -> FileTime {
        let is_waiting = |file: &&ListedFile| {
            self.plan.left_from.is_some_and(|from| file.modified >= from)
                || self
                    .plan
                    .rotated
                    .iter()
                    .any(|planned| planned.file.listed.identity == file.identity)
        };
        let done =
            self.rotated.iter().filter(|file| file.relation.is_rotated() && !is_waiting(file));
        done.map(|file| file.modified).fold(self.history.cutoff, FileTime::max)
    }

    fn is_live(&self, identity: Identity) -> bool {
        self.live.as_ref().is_some_and(|live| live.listed.identity == identity)
    }

    fn belongs_to_a_load(&self, file: &ListedFile) -> bool {
        self.history.loads.iter().any(|load| load.identity == file.identity)
    }

    fn live_begins_with(&self, load: &Load) -> bool {
        let live = self.live.as_ref().filter(|_| self.live_beginning == Some(load.beginning));
        live.is_some_and(|live| fit(live, self.spec, &load.stored).is_ok_and(Fit::is_match))
    }

    fn remove_candidate(&mut self, file: &Candidate) {
        self.candidates.retain(|other| other.listed().identity != file.listed().identity);
    }

    /// Plans a new load for each rotated file that is still a candidate.
    fn add_new_files(&mut self) {
        let mut new = std::mem::take(&mut self.candidates);
        new.retain(|file| file.listed().relation.is_rotated());
        // A name with a date says more than a time, which packing may have changed.
        let name_length = |file: &Candidate| unpacked_name(&file.listed().path).len();
        let is_dated = |file: &Candidate| {
            file.listed().relation.stamp() == Some(Stamp::Date)
                && name_length(file) == name_length(&new[0])
        };
        if new.iter().all(is_dated) {
            new.sort_by_key(Candidate::path);
        }
        for file in new {
            if matches!(file.listed().relation, Relation::Likely(_))
                && self.was_there_before(file.listed())
            {
                self.plan.doubts.push(Doubt::OtherLog(file.path()));
            } else {
                self.plan.rotated.push(PlannedFile { file: file.file, load: None });
            }
        }
    }

    /// Whether a file is too old to have been this log's. A file that has had the log's name was born when
    /// the file before it was rotated.
    fn was_there_before(&self, file: &ListedFile) -> bool {
        // The cutoff of a load in a backlog is only just below the next file's last write.
        let earliest = self.history.loads.iter().take(RECENT_LOADS).map(|load| load.cutoff).min();
        let before_rotation = self.last_written.map(|time| time.saturating_sub(1));
        !file.is_born_after(earliest.or(Some(self.history.cutoff)).max(before_rotation))
    }
}
