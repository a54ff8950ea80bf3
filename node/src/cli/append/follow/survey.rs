//! Works out what is left to ship of a log, from its files and the loads that the cluster has.
//!
//! One rule decides. A load names the time up to which rotated files have been dealt with, and each
//! file that was written since is either the file of a load, which is resumed, or is new.
//!
//! A load knows its file by its identity, under any name. Packing or copying gives the same lines a new
//! identity, and the load's checksum then finds them. Whatever is left uncertain becomes a *doubt*, which
//! the shipper prints. All of it blocks.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::Result;

use super::super::records::Recipe;
use super::content::{Fit, first_record, fit, is_copy};
use super::loads::{Beginning, Load};
use super::names::Kinship;
use super::rotation::{FileTime, Identity, Listed, Log, LogFile, Renamed};

/// One survey opens so many files that have been written since. The next survey goes on from there.
const MAX_OPEN_FILES: usize = 64;
/// The files of so many loads are watched for late lines, and may be packed under a new time.
pub const RECENT_LOADS: usize = 4;

/// What a survey goes by.
#[derive(Clone, Default)]
pub struct History {
    /// The newest first.
    pub loads: Vec<Load>,
    /// Rotated files that were last written at this time or before have been dealt with.
    pub after: FileTime,
    /// The newest load's file has been accounted for, and is not looked for again.
    pub is_settled: bool,
    /// That file, if this process has just read it to its end.
    pub finished: Option<LogFile>,
}

/// A file to ship, with its load if that has begun.
pub struct Step {
    pub file: LogFile,
    pub load: Option<Load>,
}

#[derive(Default)]
pub struct Plan {
    /// In the order in which to ship them.
    pub rotated: Vec<Step>,
    pub live: Option<Step>,
    /// Renamed files whose loads have ended, and to which a program may yet write.
    pub late: Vec<(LogFile, Load)>,
    /// The newest time of a rotated file that needs nothing more.
    pub dealt_with: FileTime,
    /// The oldest time of a file that is left for a later survey.
    pub left_from: Option<FileTime>,
    /// There were more rotated files than one survey opens.
    pub is_cut_short: bool,
    /// Whether a file was found for the newest load.
    pub has_found_last: bool,
    /// The log's files that are not empty.
    pub known: BTreeSet<Identity>,
    pub doubts: Vec<String>,
}

/// An open file that has at least one record.
#[derive(Clone)]
struct Candidate {
    file: LogFile,
    beginning: Beginning,
}

impl Candidate {
    fn listed(&self) -> &Listed {
        &self.file.listed
    }

    fn name(&self) -> std::path::Display<'_> {
        self.listed().path.display()
    }
}

struct Survey<'a> {
    log: &'a Log,
    recipe: &'a Recipe,
    history: &'a History,
    rotated: Vec<Listed>,
    live: Option<LogFile>,
    live_beginning: Option<Beginning>,
    /// The files written since, oldest first, that are not known to be a load's.
    candidates: Vec<Candidate>,
    plan: Plan,
}

/// Fails with [`Renamed`] if the log was rotated meanwhile. With `insists`, it does so only where it must.
pub fn survey(log: &Log, recipe: &Recipe, history: &History, insists: bool) -> Result<Plan> {
    let live = log.live()?;
    let identities = Vec::from_iter(history.loads.iter().map(|load| load.identity));
    let list = || log.rotated(live.as_ref().map(|live| live.identity), &identities);
    let mut survey = Survey {
        log,
        recipe,
        history,
        rotated: list()?,
        live: live.as_ref().map(Listed::open).transpose()?,
        live_beginning: None,
        candidates: Vec::new(),
        plan: Plan::default(),
    };
    let names = |files: &[Listed]| {
        let rotated = files.iter().filter(|file| file.kinship.is_rotated());
        BTreeSet::from_iter(rotated.map(|file| (file.identity, file.path.clone())))
    };
    let listed = names(&survey.rotated);
    survey.open_candidates()?;
    // A listing may miss a file that is renamed while it runs.
    if names(&list()?) != listed {
        return Err(Renamed.into());
    }
    survey.decide()?;
    if !insists && !survey.plan.doubts.is_empty() && names(&list()?) != listed {
        return Err(Renamed.into());
    }
    Ok(survey.plan)
}

impl<'a> Survey<'a> {
    fn open_candidates(&mut self) -> Result<()> {
        for listed in self.rotated.clone() {
            if listed.length == 0 {
                continue;
            }
            self.plan.known.insert(listed.identity);
            if listed.modified <= self.history.after {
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

    /// `None` if it has no record that can be read.
    fn open(&mut self, listed: &Listed) -> Result<Option<Candidate>> {
        let opened = listed.open().and_then(|file| {
            let first = first_record(&file, self.recipe)?;
            Ok(first.map(|first| Candidate { file, beginning: Beginning::of(&first) }))
        });
        match opened {
            Err(error) if error.is::<Renamed>() => Err(error),
            Err(error) => {
                if listed.kinship.is_rotated() && listed.modified > self.history.after {
                    self.plan.doubts.push(format!("{error:#}. Its lines have not been sent"));
                }
                Ok(None)
            }
            opened => opened,
        }
    }

    fn decide(&mut self) -> Result<()> {
        let history = self.history;
        // The live file is read first. If it has been emptied by then, its copy is whole.
        let first = self.live.as_ref().and_then(|live| first_record(live, self.recipe).ok()?);
        self.live_beginning = first.as_ref().map(Beginning::of);
        let last = history.loads.first().filter(|_| !history.is_settled);
        let live_matches = last.is_some_and(|last| self.live_begins_with(last));
        let is_live_the_same = live_matches && last.is_some_and(|last| self.is_live(last.identity));
        self.leave_out_copies_of_live(is_live_the_same);

        // A load with more records fits fewer files, so it chooses first.
        let mut unplaced = self.place_by_identity(last)?;
        unplaced.sort_by_key(|load| Reverse(load.records()));
        let mut is_last_live = false;
        for load in unplaced {
            match last.filter(|last| last.number == load.number) {
                Some(last) => is_last_live = self.place_last(last, live_matches)?,
                None => self.place_earlier(load),
            }
        }
        self.plan.rotated.sort_by_key(|step| step.load.as_ref().map(|load| load.number));
        if !is_last_live {
            self.add_new_files();
        }
        if is_last_live || !self.plan.is_cut_short {
            let load = last.filter(|_| is_last_live).cloned();
            self.plan.live = self.live.take().map(|file| Step { file, load });
        }
        let is_waiting = |file: &&Listed| {
            self.plan.left_from.is_some_and(|from| file.modified >= from)
                || self.plan.rotated.iter().any(|step| step.file.listed.identity == file.identity)
        };
        let done =
            self.rotated.iter().filter(|file| file.kinship.is_rotated() && !is_waiting(file));
        self.plan.dealt_with = done.map(|file| file.modified).fold(history.after, FileTime::max);
        Ok(())
    }

    fn is_live(&self, identity: Identity) -> bool {
        self.live.as_ref().is_some_and(|live| live.listed.identity == identity)
    }

    fn live_begins_with(&self, load: &Load) -> bool {
        let live = self.live.as_ref().filter(|_| self.live_beginning == Some(load.beginning));
        live.is_some_and(|live| fit(live, self.recipe, &load.stored).is_ok_and(Fit::is_match))
    }

    /// A file that is damaged before the end of the load's records counts as shorter.
    fn fit(&self, candidate: &Candidate, load: &Load) -> Fit {
        if candidate.beginning != load.beginning {
            return Fit::Other;
        }
        fit(&candidate.file, self.recipe, &load.stored).unwrap_or(Fit::Shorter)
    }

    /// A file that cannot be compared is no copy. Its load reports what is wrong with it.
    fn is_copy(&self, candidate: &Candidate, original: &LogFile) -> bool {
        is_copy(&candidate.file, original, self.recipe).unwrap_or(false)
    }

    /// The live file still has all of a copy's lines, until it is emptied, which may be never.
    fn leave_out_copies_of_live(&mut self, is_live_the_same: bool) {
        let Some(live) = self.live.clone() else { return };
        for candidate in std::mem::take(&mut self.candidates) {
            let listed = candidate.listed();
            let may_be_copy = Some(candidate.beginning) == self.live_beginning
                && (is_live_the_same
                    || !listed.is_packed() && listed.is_born_after(live.listed.born));
            if may_be_copy && self.is_copy(&candidate, &live) {
                let from = self.plan.left_from.get_or_insert(listed.modified);
                *from = listed.modified.min(*from);
            } else {
                self.candidates.push(candidate);
            }
        }
    }

    /// Returns the loads whose files may be among the candidates under another identity.
    fn place_by_identity(&mut self, last: Option<&Load>) -> Result<Vec<&'a Load>> {
        let History { loads, after, .. } = self.history;
        let (mut unplaced, mut seen) = (Vec::new(), BTreeSet::new());
        for (age, load) in loads.iter().enumerate() {
            let is_last = last.is_some_and(|last| last.number == load.number);
            let listed = self.rotated.iter().find(|file| file.identity == load.identity).cloned();
            let listed = listed.filter(|_| seen.insert(load.identity));
            let is_recent = age < RECENT_LOADS || load.after >= *after;
            let file = match listed {
                Some(listed) if is_recent || listed.modified > *after => self.open(&listed)?,
                Some(_) => continue,
                None => None,
            };
            match file.filter(|file| file.beginning == load.beginning) {
                Some(file) if !is_last => {
                    self.take(&file);
                    self.plan.late.insert(0, (file.file, load.clone()));
                }
                Some(file) if let fit @ (Fit::Same | Fit::Longer) = self.fit(&file, load) => {
                    self.resume_last(load, &file, fit);
                }
                _ if is_last => unplaced.push(load),
                _ => {
                    let next_after = age.checked_sub(1).map(|newer| loads[newer].after);
                    let next_after = next_after.filter(|&time| time > load.after);
                    let is_unchanged =
                        self.rotated.iter().any(|file| Some(file.modified) == next_after);
                    if !is_unchanged && (is_recent || self.is_only_load_to_begin_so(load)) {
                        unplaced.push(load);
                    }
                }
            }
        }
        Ok(unplaced)
    }

    fn is_only_load_to_begin_so(&self, load: &Load) -> bool {
        self.history.loads.iter().filter(|other| other.beginning == load.beginning).count() == 1
    }

    fn take(&mut self, file: &Candidate) {
        self.candidates.retain(|other| other.listed().identity != file.listed().identity);
    }

    fn resume(&mut self, load: &Load, file: &Candidate) {
        self.plan.rotated.push(Step { file: file.file.clone(), load: Some(load.clone()) });
    }

    fn place_earlier(&mut self, load: &Load) {
        let alike = self.candidates.iter().filter(|file| file.beginning == load.beginning);
        let mut fits = Vec::from_iter(alike.map(|file| (file.clone(), self.fit(file, load))));
        let is_distinct = fits.len() == 1 && self.live_beginning != Some(load.beginning);
        let matching = fits.iter().filter(|(_, fit)| fit.is_match()).count();
        fits.retain(|(_, fit)| match fit {
            Fit::Same => true,
            Fit::Longer => matching == 1 && !self.live_begins_with(load),
            Fit::Shorter => is_distinct && self.is_only_load_to_begin_so(load),
            Fit::Other => false,
        });
        let Some((file, fit)) = fits.first() else { return };
        self.take(file);
        match fit {
            Fit::Longer => self.resume(load, file),
            Fit::Shorter => self.plan.doubts.push(format!(
                "{} begins as a file that was sent before, and is shorter. It is taken for a copy \
                 of that file, and is not sent",
                file.name()
            )),
            _ => {}
        }
    }

    /// For the newest load, whose file has no rotated name. Returns whether that file is the live one.
    fn place_last(&mut self, last: &Load, live_matches: bool) -> Result<bool> {
        let log = self.log.path.display();
        let has_live_identity = self.is_live(last.identity);
        let live_born = self.live.as_ref().and_then(|live| live.listed.born);
        let may_be_its_copy = |file: &&Candidate| {
            !(has_live_identity && live_matches)
                || file.listed().is_born_after(
                    live_born.max(Some(last.after)).map(|time| time.saturating_sub(1)),
                )
        };
        let candidates = self.candidates.iter().filter(may_be_its_copy);
        let mut fits = candidates.map(|file| (file.clone(), self.fit(file, last))).peekable();
        let oldest = fits.peek().cloned();
        let mut found = fits.find(|(_, fit)| fit.is_match());
        if found.is_none() && live_matches {
            self.plan.has_found_last = true;
            if !has_live_identity {
                self.plan.doubts.push(format!(
                    "{log} is not the file that was being shipped, but begins with all that was \
                     sent of that. If it has replaced that file, the rest of that file is missing"
                ));
            }
            return Ok(true);
        }
        // A program may have written to the file after it was copied or packed.
        let finished = self.history.finished.as_ref();
        found = found.or(oldest.filter(|(file, fit)| {
            *fit == Fit::Shorter
                && (has_live_identity || finished.is_some_and(|own| self.is_copy(file, own)))
        }));
        if found.is_none() {
            found = self.find_among_older(last)?;
        }
        let doubt = match (&found, has_live_identity, finished) {
            (Some(_), true, _) => Some(format!(
                "{log} was copied and then emptied. Lines that were written between the two, if \
                 any, are in neither file"
            )),
            (None, true, _) => Some(format!(
                "{log} was emptied or rewritten, and no copy of it is beside it. If lines came \
                 after those that were shipped last, they are missing"
            )),
            (None, false, Some(_)) => Some(format!(
                "{log} was deleted or moved away, and has been sent to its end. If a program still \
                 writes to it, or if another file had its name and is gone too, those lines are missing"
            )),
            (None, false, None) => Some(format!(
                "no file beside {log} has the records that were shipped last. If more lines came \
                 after those, they are missing"
            )),
            (Some((file, _)), false, None) if live_matches && !self.has_predecessor(last) => {
                Some(format!(
                    "{} is taken for the file that was being shipped, but other files begin alike. If \
                 an older one has been deleted, its lines are missing",
                    file.name()
                ))
            }
            (Some(_), false, _) => None,
        };
        self.plan.doubts.extend(doubt);
        if let Some((file, fit)) = found {
            self.resume_last(last, &file, fit);
        }
        Ok(false)
    }

    /// Rotation deletes the oldest files first. So while an older file is there, no newer one is gone.
    fn has_predecessor(&self, load: &Load) -> bool {
        self.rotated.iter().any(|file| file.kinship.is_rotated() && file.modified <= load.after)
    }

    /// The file may have been packed under an older time than that of the file before it.
    fn find_among_older(&mut self, last: &Load) -> Result<Option<(Candidate, Fit)>> {
        let older = self.rotated.iter().rev().filter(|file| file.modified <= self.history.after);
        let mut found = Vec::new();
        for listed in Vec::from_iter(older.take(RECENT_LOADS).cloned()) {
            found.extend(self.open(&listed)?.map(|file| (self.fit(&file, last), file)));
        }
        found.retain(|(fit, _)| fit.is_match());
        let is_certain =
            found.len() == 1 && (last.records() > 1 || self.is_only_load_to_begin_so(last));
        Ok(found.pop().filter(|_| is_certain).map(|(fit, file)| (file, fit)))
    }

    fn resume_last(&mut self, last: &Load, file: &Candidate, fit: Fit) {
        self.plan.has_found_last = true;
        self.take(file);
        let own = file.listed();
        // Someone may have copied it while it was the live file.
        for other in self.candidates.clone() {
            let is_born_meanwhile = other.listed().born.is_some_and(|born| born < own.modified);
            if is_born_meanwhile
                && other.listed().is_born_after(own.born)
                && self.is_copy(&other, &file.file)
            {
                self.take(&other);
            }
        }
        self.check_numbers(own);
        let is_writable = own.identity == last.identity;
        match fit {
            _ if is_writable && self.history.finished.is_some() => {
                self.plan.late.push((file.file.clone(), last.clone()));
            }
            Fit::Longer => self.resume(last, file),
            Fit::Same if is_writable => self.resume(last, file),
            _ => {}
        }
    }

    /// Looks for signs that a file between the one that was being shipped and the live one is missing.
    fn check_numbers(&mut self, last: &Listed) {
        let after = self.history.after;
        let newer = self.rotated.iter().filter(|file| file.modified > after).chain([last]);
        let numbers = BTreeSet::from_iter(newer.filter_map(|file| file.kinship.number()));
        if let (Some(&lowest), Some(&highest)) = (numbers.first(), numbers.last()) {
            let is_there =
                |number| self.rotated.iter().any(|file| file.kinship.number() == Some(number));
            if let Some(number) = (lowest.max(2) - 1..highest).find(|&number| !is_there(number)) {
                self.plan.doubts.push(format!(
                    "the rotated files of {} lack number {number}. If it had lines that were not \
                     shipped, they are missing",
                    self.log.path.display()
                ));
            }
        }
        let is_backdated = |file: &&Listed| {
            file.kinship.is_rotated()
                && !file.is_packed()
                && file.length > 0
                && file.modified <= after
                && file.born > last.born.max(Some(after))
        };
        self.plan.doubts.extend(self.rotated.iter().filter(is_backdated).map(|file| {
            format!(
                "{} has been given an old time, and is taken to have been sent",
                file.path.display()
            )
        }));
    }

    fn add_new_files(&mut self) {
        for candidate in self.candidates.iter().filter(|file| file.listed().kinship.is_rotated()) {
            let listed = candidate.listed();
            if matches!(listed.kinship, Kinship::Infixed(_)) && self.was_there_before(listed) {
                self.plan.doubts.push(format!(
                    "{} was there before {} was rotated, so it is taken for another log, and is not sent",
                    candidate.name(),
                    self.log.path.display()
                ));
            } else {
                self.plan.rotated.push(Step { file: candidate.file.clone(), load: None });
            }
        }
    }

    fn was_there_before(&self, file: &Listed) -> bool {
        // The bound of a load in a backlog is only just below the next file's last write.
        let earliest = self.history.loads.iter().take(RECENT_LOADS).map(|load| load.after).min();
        !file.is_born_after(earliest.or(Some(self.history.after)))
    }
}
