//! Finds the file of each load: by its identity, or else by its checksum.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::append::follow::content::{Fit, fit};
use crate::append::follow::doubts::Doubt;
use crate::append::follow::loads::Load;
use crate::append::follow::names::is_temporary;
use crate::append::follow::survey::{Candidate, History, PlannedFile, RECENT_LOADS, Seen, Survey};

impl<'a> Survey<'a> {
    /// Deals with each load whose file still has its identity. Returns the other loads whose files may be
    /// among the candidates under another identity.
    pub(super) fn locate_by_identity(&mut self, last: Option<&Load>) -> Result<Vec<&'a Load>> {
        let History { loads, cutoff, .. } = self.history;
        let mut unlocated = Vec::new();
        let mut identities = BTreeSet::new();
        for (age, load) in loads.iter().enumerate() {
            let is_last = last.is_some_and(|last| last.number == load.number);
            let listed = self.rotated.iter().find(|file| file.identity == load.identity).cloned();
            let listed = listed.filter(|_| identities.insert(load.identity));
            let is_recent = age < RECENT_LOADS || load.cutoff >= *cutoff;
            let file = match listed {
                Some(listed) if is_recent || listed.modified > *cutoff => self.open(&listed)?,
                Some(_) => continue,
                None => None,
            };
            match file.filter(|file| file.beginning == load.beginning) {
                Some(file) if !is_last => {
                    self.remove_candidate(&file);
                    if is_temporary(&file.listed().path) {
                        self.leave_out_copies_of(&file);
                    }
                    self.plan.late.insert(0, (file.file, load.clone()));
                }
                Some(file) if let fit @ (Fit::Same | Fit::Longer) = self.fit(&file, load) => {
                    self.resume_last(load, &file, fit);
                }
                _ if is_last => unlocated.push(load),
                _ => {
                    let next_cutoff = age.checked_sub(1).map(|newer| loads[newer].cutoff);
                    let next_cutoff = next_cutoff.filter(|&time| time > load.cutoff);
                    // Times are coarse, so the next load's own file may have that time too.
                    let is_unchanged = self.rotated.iter().any(|file| {
                        Some(file.modified) == next_cutoff && !self.belongs_to_a_load(file)
                    });
                    if !is_unchanged && (is_recent || self.has_unique_beginning(load)) {
                        unlocated.push(load);
                    }
                }
            }
        }
        Ok(unlocated)
    }

    /// Looks among the candidates for the file of a load that is not the last, by its checksum.
    pub(super) fn locate_earlier(&mut self, load: &Load) {
        let alike = self.candidates.iter().filter(|file| file.beginning == load.beginning);
        let mut fits = Vec::from_iter(alike.map(|file| (file.clone(), self.fit(file, load))));
        let is_distinct = fits.len() == 1 && self.live_beginning != Some(load.beginning);
        let matching = fits.iter().filter(|(_, fit)| fit.is_match()).count();
        fits.retain(|(_, fit)| match fit {
            Fit::Same => true,
            Fit::Longer => matching == 1 && !self.live_begins_with(load),
            Fit::Shorter => is_distinct && self.has_unique_beginning(load),
            Fit::Other => false,
        });
        let Some((file, fit)) = fits.first() else { return };
        self.remove_candidate(file);
        match fit {
            Fit::Longer => self.resume(load, file),
            Fit::Shorter => self.plan.doubts.push(Doubt::ShorterCopy(file.path())),
            _ => {}
        }
    }

    /// Looks for the last load's file, which no rotated file is by its identity. Returns whether it is the
    /// live file.
    pub(super) fn locate_last(&mut self, last: &Load, live_matches: bool) -> Result<bool> {
        let has_live_identity = self.is_live(last.identity);
        let live_born = self.live.as_ref().and_then(|live| live.listed.born);
        let earliest_birth = live_born.max(Some(last.cutoff)).map(|time| time.saturating_sub(1));
        let may_be_copy = |file: &&Candidate| {
            !(has_live_identity && live_matches) || file.listed().is_born_after(earliest_birth)
        };
        let candidates = self.candidates.iter().filter(may_be_copy);
        let mut fits = candidates.map(|file| (file.clone(), self.fit(file, last))).peekable();
        let oldest = fits.peek().cloned();
        let mut found = fits.find(|(_, fit)| fit.is_match());
        if found.is_none() && live_matches {
            self.plan.has_found_last = true;
            self.plan.doubts.extend((!has_live_identity).then_some(Doubt::LastFileReplaced));
            return Ok(true);
        }
        // A program may have written to the file after it was copied or packed.
        let finished =
            if let Seen::Finished(file) = &self.history.seen { Some(file) } else { None };
        found = found.or(oldest.filter(|(file, fit)| {
            *fit == Fit::Shorter
                && (has_live_identity || finished.is_some_and(|own| self.is_copy(file, own)))
        }));
        if found.is_none() {
            found = self.find_among_older(last)?;
        }
        self.plan.doubts.extend(match (&found, has_live_identity, finished) {
            (Some(_), true, _) => Some(Doubt::CopiedAndEmptied),
            (Some(_), false, _) => None,
            (None, true, _) => Some(Doubt::EmptiedWithNoCopy),
            (None, false, Some(_)) => Some(Doubt::LastFileGone),
            (None, false, None) => Some(Doubt::LastFileNotFound),
        });
        if let Some((file, fit)) = found {
            if live_matches && finished.is_none() && !self.has_predecessor(last) {
                self.plan.doubts.push(Doubt::LastFileUncertain(file.path()));
            }
            self.resume_last(last, &file, fit);
        }
        Ok(false)
    }

    /// Looks below the cutoff, since the file may have been packed under an older time than that of
    /// the file before it.
    fn find_among_older(&mut self, last: &Load) -> Result<Option<(Candidate, Fit)>> {
        let older = self.rotated.iter().rev().filter(|file| file.modified <= self.history.cutoff);
        let mut found = Vec::new();
        for listed in Vec::from_iter(older.take(RECENT_LOADS).cloned()) {
            found.extend(self.open(&listed)?.map(|file| (self.fit(&file, last), file)));
        }
        found.retain(|(fit, _)| fit.is_match());
        let is_certain =
            found.len() == 1 && (last.records() > 1 || self.has_unique_beginning(last));
        Ok(found.pop().filter(|_| is_certain).map(|(fit, file)| (file, fit)))
    }

    /// Plans what is left of the last load, now that its file has been found.
    fn resume_last(&mut self, last: &Load, file: &Candidate, fit: Fit) {
        self.plan.has_found_last = true;
        self.remove_candidate(file);
        let own = file.listed();
        self.leave_out_copies_of(file);
        self.look_for_gaps(own);
        let is_writable = own.identity == last.identity;
        self.last_written = is_writable.then_some(own.modified);
        match fit {
            _ if is_writable && matches!(self.history.seen, Seen::Finished(_)) => {
                self.plan.late.push((file.file.clone(), last.clone()));
            }
            Fit::Longer => self.resume(last, file),
            Fit::Same if is_writable => self.resume(last, file),
            _ => {}
        }
    }

    fn resume(&mut self, load: &Load, file: &Candidate) {
        self.plan.rotated.push(PlannedFile { file: file.file.clone(), load: Some(load.clone()) });
    }

    /// A file that is damaged before the end of the load's records counts as shorter.
    fn fit(&self, candidate: &Candidate, load: &Load) -> Fit {
        if candidate.beginning != load.beginning {
            return Fit::Other;
        }
        fit(&candidate.file, self.spec, &load.stored).unwrap_or(Fit::Shorter)
    }

    /// Whether a file from before this load is still there. Rotation deletes the oldest files first, so no
    /// newer file is then gone.
    fn has_predecessor(&self, load: &Load) -> bool {
        self.rotated.iter().any(|file| file.relation.is_rotated() && file.modified <= load.cutoff)
    }

    /// Whether no other load's file begins with the same record.
    fn has_unique_beginning(&self, load: &Load) -> bool {
        self.history.loads.iter().filter(|other| other.beginning == load.beginning).count() == 1
    }
}
