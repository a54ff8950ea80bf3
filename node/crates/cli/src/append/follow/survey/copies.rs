//! Leaves out the files whose lines another file of the log has too.

use std::io;

use crate::append::follow::content::is_copy;
use crate::append::follow::doubts::Doubt;
use crate::append::follow::names::is_temporary;
use crate::append::follow::rotation::LogFile;
use crate::append::follow::survey::{Candidate, Survey};
use crate::append::follow::tail::LiveEnd;

/// A log that has been emptied may get the same lines again, but not more than this of them.
const MAX_REPEATED_BYTES: u64 = 64 << 10;

impl Survey<'_> {
    /// A file that cannot be compared is no copy. Its load reports what is wrong with it.
    pub(super) fn is_copy(&self, candidate: &Candidate, original: &LogFile) -> bool {
        is_copy(&candidate.file, original, self.spec).unwrap_or(false)
    }

    /// The live file still has all of a copy's lines, until it is emptied, which may be never. Only the
    /// newest files can be such copies: any other file after them shows that the log has been emptied.
    pub(super) fn leave_out_copies_of_live(
        &mut self,
        has_last_identity: bool,
        matches_last: bool,
    ) -> io::Result<()> {
        let Some(live) = self.live.clone() else { return Ok(()) };
        let live_end = LiveEnd::of(&live.file)?;
        let is_live_the_same = has_last_identity && matches_last;
        // In a log that is emptied when it is copied, a short copy is that of an idle period.
        let is_emptied_log = has_last_identity && !matches_last;
        let is_rotated = |candidate: &Candidate| candidate.listed().relation.is_rotated();
        for candidate in self.candidates.clone().iter().rev() {
            let listed = candidate.listed();
            let is_short = listed.length <= MAX_REPEATED_BYTES;
            let may_be_copy = Some(candidate.beginning) == self.live_beginning
                && !(is_emptied_log && is_short && is_rotated(candidate))
                && (is_live_the_same
                    || !listed.is_packed() && listed.is_born_after(live.listed.born));
            if may_be_copy && self.is_copy(candidate, &live) {
                self.remove_candidate(candidate);
                if is_rotated(candidate) {
                    self.plan.left_from = Some(listed.modified);
                    self.plan.live_end = Some(live_end.clone());
                    if is_live_the_same && is_short {
                        self.plan.doubts.push(Doubt::CopiedAndSame(candidate.path()));
                    }
                }
            } else if is_rotated(candidate) {
                break;
            }
        }
        Ok(())
    }

    /// Removes the candidates that were copied from a load's file while that file was written, or are being
    /// made from it now.
    pub(super) fn leave_out_copies_of(&mut self, file: &Candidate) {
        let own = file.listed();
        for other in self.candidates.clone() {
            let listed = other.listed();
            let may_be_packing = is_temporary(&own.path) || !own.is_packed() && listed.is_packed();
            if (may_be_packing || listed.born.is_some_and(|born| born < own.modified))
                && !self.belongs_to_a_load(listed)
                && other.beginning == file.beginning
                && self.is_copy(&other, &file.file)
            {
                self.remove_candidate(&other);
                if !may_be_packing && listed.length <= MAX_REPEATED_BYTES {
                    self.plan.doubts.push(Doubt::ShorterCopy(other.path()));
                }
            }
        }
    }
}
