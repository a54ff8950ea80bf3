//! Looks for signs that a file is missing between the file that was being shipped and the live file.

use std::collections::BTreeSet;

use crate::append::follow::doubts::Doubt;
use crate::append::follow::names::is_temporary;
use crate::append::follow::rotation::ListedFile;
use crate::append::follow::survey::{Seen, Survey};

impl Survey<'_> {
    pub(super) fn look_for_gaps(&mut self, last: &ListedFile) {
        let cutoff = self.history.cutoff;
        if !last.relation.is_rotated() && !is_temporary(&last.path) {
            self.plan.doubts.push(Doubt::LastFileOddlyNamed(last.path.clone()));
        }

        let newer = self.rotated.iter().filter(|file| file.modified > cutoff).chain([last]);
        let numbers = BTreeSet::from_iter(newer.filter_map(|file| file.relation.number()));
        if let Some((&lowest, &highest)) = numbers.first().zip(numbers.last()) {
            // Numbers need not begin at 1. So a lower number is missed only if the rotation was not seen.
            let is_seen = !matches!(self.history.seen, Seen::Nothing);
            let expected = if is_seen { lowest } else { lowest.max(2) - 1 }..highest;
            let listed =
                BTreeSet::from_iter(self.rotated.iter().filter_map(|file| file.relation.number()));
            let missing = expected.into_iter().find(|number| !listed.contains(number));
            self.plan.doubts.extend(missing.map(Doubt::MissingNumber));
        }

        let is_backdated = |file: &&ListedFile| {
            file.relation.is_rotated()
                && !file.is_packed()
                && file.length > 0
                && file.modified <= cutoff
                && file.born > last.born.max(Some(cutoff))
        };
        let backdated = self.rotated.iter().filter(is_backdated);
        self.plan.doubts.extend(backdated.map(|file| Doubt::Backdated(file.path.clone())));
    }
}
